"""Calling a function with a recorded call's nested arguments, given only that call's tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from .reading import Dtype


@dataclass(frozen=True)
class _Slot:
    """The place of a tensor."""

    index: int


@dataclass(frozen=True)
class Form:
    """A call's arguments, with a slot for each tensor."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Gives a function that takes the tensors, and returns one, a flat tuple of them, or None."""

        def on_tensors(*tensors: Any) -> Any:
            import torch

            def filled(value: Any, path: str) -> Any:
                if isinstance(value, Dtype):
                    return getattr(torch, value.name)
                return tensors[value.index] if isinstance(value, _Slot) else value

            args, kwargs = _mapped(filled, (self.args, self.kwargs), "")
            if args and isinstance(args[0], SimpleNamespace):
                args = (_as_self(args[0], function), *args[1:])
            results = tuple(_leaves(function(*args, **kwargs)))
            return results if len(results) > 1 else next(iter(results), None)

        return on_tensors


def take_apart(bound: inspect.BoundArguments) -> tuple[Form, dict[str, np.ndarray]]:
    """Gives the form of a call and its tensors by name. A tensor that was passed twice is one tensor."""
    tensors: dict[str, np.ndarray] = {}
    slots: dict[int, _Slot] = {}

    def emptied(value: Any, path: str) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if id(value) not in slots:
            slots[id(value)], tensors[path] = _Slot(len(tensors)), value
        return slots[id(value)]

    arguments = {name: _mapped(emptied, value, name) for name, value in bound.arguments.items()}
    empty = inspect.BoundArguments(bound.signature, arguments)
    return Form(empty.args, empty.kwargs), tensors


def _mapped(change: Callable[[Any, str], Any], value: Any, path: str) -> Any:
    """Gives a copy of a nest with each leaf changed."""
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**_mapped(change, vars(value), path))
    if type(value) is dict:
        return {key: _mapped(change, each, f"{path}.{key}") for key, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(change, each, f"{path}.{index}") for index, each in enumerate(value))
    return change(value, path)


def _leaves(returned: Any) -> Iterator[Any]:
    if isinstance(returned, tuple | list | Mapping):
        for each in returned.values() if isinstance(returned, Mapping) else returned:
            yield from _leaves(each)
    elif returned is not None:
        yield returned


def _as_self(attributes: SimpleNamespace, function: Callable[..., Any]) -> Any:
    """Gives a method an instance of its own class with these attributes, so that it can call its siblings."""
    method = inspect.unwrap(function)
    name = getattr(method, "__qualname__", "").rpartition(".")[0]
    if not isinstance(owner := getattr(method, "__globals__", {}).get(name), type):
        return attributes
    instance: Any = object.__new__(owner)
    vars(instance).update(vars(attributes))
    return instance
