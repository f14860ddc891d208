"""An example call as operands, and a function of those operands for each function of that call."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kernelproof._errors import InputError
from kernelproof._execution.buffers import to_numpy
from kernelproof.operations._operation import Arguments

NUMBERS = "Python floats"  # the name of the one operand that holds them all


@dataclass(frozen=True)
class _Slot:
    """Stands in a call for a tensor by its name, or for a float by its position."""

    key: str | int


@dataclass
class Example:
    arguments: Arguments = field(default_factory=dict)
    _form: Any = None  # the positional and keyword arguments, with slots
    _names: dict[int, str] = field(default_factory=dict)  # by a tensor's identity

    @classmethod
    def of(cls, reference: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Example":
        """Copies the tensors, with their strides, and names them after the reference's parameters."""
        example, numbers = cls(), list[float]()

        def slot(value: Any, name: str) -> Any:
            if isinstance(value, torch.Tensor):
                return example._tensor(value, name)
            if isinstance(value, float):
                numbers.append(value)
                return _Slot(len(numbers) - 1)
            return value

        names = [*_positional_names(reference), *(f"args[{i}]" for i in range(len(args)))]
        names = [name if i < len(names) - len(args) else f"args[{i}]" for i, name in enumerate(names)]
        example._form = (
            [_mapped(slot, value, name) for value, name in zip(args, names, strict=False)],
            {name: _mapped(slot, value, name) for name, value in kwargs.items()},
        )
        if not any(each.size for each in example.arguments.values()):
            raise InputError("the example call has no tensor with any elements")
        example.arguments |= {NUMBERS: tuple(numbers)} if numbers else {}
        return example

    def call(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Calls the function as in the example, with these operands in the place of the example's."""
        given = dict(zip(self.arguments, operands, strict=True))

        def filled(value: Any, name: str) -> Any:
            if not isinstance(value, _Slot):
                return value
            return given[value.key] if isinstance(value.key, str) else given[NUMBERS][value.key]

        args, kwargs = _mapped(filled, self._form, "")
        return function(*args, **kwargs)

    def _tensor(self, tensor: torch.Tensor, name: str) -> _Slot:
        if id(tensor) not in self._names:
            try:
                array = to_numpy(tensor)
            except (TypeError, RuntimeError, NotImplementedError) as error:
                raise InputError(f"the values of `{name}` cannot be read: {error}") from None
            self._names[id(tensor)] = name
            self.arguments[name] = laid_out(array, tensor.stride())
        return _Slot(self._names[id(tensor)])


def laid_out(array: np.ndarray, strides: Sequence[int]) -> np.ndarray:
    """Gives a copy with these strides, which are counted in elements."""
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(array.shape, strides, strict=True))
    in_bytes = [each * array.itemsize for each in strides]
    result = np.ndarray(array.shape, array.dtype, np.zeros(span * array.itemsize, np.uint8), 0, in_bytes)
    result[...] = array
    return result


def _mapped(function: Callable[[Any, str], Any], value: Any, name: str) -> Any:
    """Rebuilds containers, with the function applied to each other thing in them and to its name."""
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [_mapped(function, each, f"{name}[{i}]") for i, each in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:
        return {key: _mapped(function, each, f"{name}[{key!r}]") for key, each in value.items()}
    is_record = is_dataclass(value) and not isinstance(value, type | _Slot)
    if (is_record or isinstance(value, SimpleNamespace)) and hasattr(value, "__dict__"):
        value = copy.copy(value)
        vars(value).update(
            {key: _mapped(function, each, f"{name}.{key}") for key, each in vars(value).items()}
        )
        return value
    return function(value, name)


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):  # a compiled function may have no signature
        return []
    return [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
