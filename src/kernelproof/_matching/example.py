"""Turning an example call into operands, and calling a function as the example does on other operands."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from kernelproof._errors import InputError
from kernelproof._execution.buffers import to_numpy
from kernelproof._model.contract import Contract
from kernelproof._tracing.results import tensors_in
from kernelproof.operations._operation import Arguments

NUMBERS = "Python floats"  # the name of the one operand that holds them all
_INDICES = (torch.int16, torch.int32, torch.int64)


@dataclass(frozen=True)
class _Slot:
    """Stands in a call for a tensor by its name, or for a float by its position."""

    key: str | int


@dataclass
class Example:
    """One call, taken apart into named operands and the structure of arguments that holds them."""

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
            [mapped(slot, value, name) for value, name in zip(args, names, strict=False)],
            {name: mapped(slot, value, name) for name, value in kwargs.items()},
        )
        if not example.arguments:
            raise InputError("the call has no tensor")
        example.arguments |= {NUMBERS: tuple(numbers)} if numbers else {}
        return example

    def call(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Calls the function as in the example, with these operands in the place of the example's."""
        given = dict(zip(self.arguments, operands, strict=True))

        def filled(value: Any, name: str) -> Any:
            if not isinstance(value, _Slot):
                return value
            return given[value.key] if isinstance(value.key, str) else given[NUMBERS][value.key]

        args, kwargs = mapped(filled, self._form, "")
        if args and isinstance(args[0], SimpleNamespace):
            args[0] = _as_self(args[0], function)
        return function(*args, **kwargs)

    def adapter(self, contract: Contract) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Gives a picklable wrapper that makes a kernel of this call take the contract's operands."""
        tape = contract.operation.formula.at(contract.shapes[0], contract.numerics)
        dtypes = [getattr(torch, str(tape.steps[each].dtype)) for each in tape.outputs]
        form = replace(self, arguments=dict.fromkeys(self.arguments))
        return partial(partial, _call, form, dtypes if contract.operation.also_returns else None)

    def _tensor(self, tensor: torch.Tensor, name: str) -> _Slot:
        if id(tensor) not in self._names:
            try:
                array = to_numpy(tensor)
            except (TypeError, RuntimeError, NotImplementedError) as error:
                raise InputError(f"the values of `{name}` cannot be read: {error}") from None
            self._names[id(tensor)] = name
            self.arguments[name] = laid_out(array, tensor.stride())
        return _Slot(self._names[id(tensor)])


def _call(
    example: Example, dtypes: list[torch.dtype] | None, kernel: Callable[..., Any], *operands: Any
) -> Any:
    """Calls a kernel, and gives its tensors as the run loop takes them. Indices may be of any width."""
    returned = example.call(kernel, *operands)
    if dtypes is None:
        return None
    try:
        results = tensors_in(returned)
    except TypeError:
        return returned
    for i, (result, dtype) in enumerate(zip(results, dtypes, strict=False)):
        if result.dtype != dtype and {result.dtype, dtype}.issubset(_INDICES):
            results[i] = result.to(dtype) if (result.to(dtype) == result).all() else result
    return results[0] if len(results) == 1 else tuple(results) or None


def _as_self(attributes: SimpleNamespace, function: Callable[..., Any]) -> Any:
    """Gives a method an instance of its own class with these attributes, so that it can call its siblings."""
    method = inspect.unwrap(function)
    name = getattr(method, "__qualname__", "").rpartition(".")[0]
    owner = getattr(method, "__globals__", {}).get(name)
    if not isinstance(owner, type) or _positional_names(function)[:1] != ["self"]:
        return attributes
    instance: Any = object.__new__(owner)
    vars(instance).update(vars(attributes))
    return instance


def laid_out(array: np.ndarray, strides: Sequence[int]) -> np.ndarray:
    """Gives a copy with these strides, which are counted in elements."""
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(array.shape, strides, strict=True))
    in_bytes = [each * array.itemsize for each in strides]
    result = np.ndarray(array.shape, array.dtype, np.zeros(span * array.itemsize, np.uint8), 0, in_bytes)
    result[...] = array
    return result


def mapped(function: Callable[[Any, str], Any], value: Any, name: str) -> Any:
    """Rebuilds nested containers, with each leaf replaced by the function of that leaf and its name."""
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [mapped(function, each, f"{name}[{i}]") for i, each in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:
        return {key: mapped(function, each, f"{name}[{key!r}]") for key, each in value.items()}
    is_record = is_dataclass(value) and not isinstance(value, type | _Slot)
    if (is_record or isinstance(value, SimpleNamespace)) and hasattr(value, "__dict__"):
        value = copy.copy(value)
        vars(value).update(
            {key: mapped(function, each, f"{name}.{key}") for key, each in vars(value).items()}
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
