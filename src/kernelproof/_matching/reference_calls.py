"""Recorded calls as the cases of a torch reference, which is traced anew for each."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._recording.binding import bind, kernel_adapter
from kernelproof._recording.reading import Call, Dtype, call_files, read_call
from kernelproof._running.recorded import case_of, fitting, provenance_of
from kernelproof.operations._operation import Adapter, Operands

from .contract import contract_for
from .example import Example, mapped


def reference_cases(source: str, reference: Callable[..., Any], place: str) -> tuple[Contract, list[Case]]:
    """Gives a case for each call, and the smallest call's contract, which stands for them all."""
    name = source.rpartition(":")[2]

    @lru_cache(2)  # the case that runs, and the next
    def traced(path: Path) -> tuple[Contract, Operands]:
        with fitting(call := read_call(path), name):
            example, adapter = _example(call, reference)
            contract = contract_for(name, partial(example.call, reference), example.arguments)
        provenance = provenance_of(example.arguments)
        through = partial(_composed, example.adapter(contract), adapter)
        return replace(contract, source=source), Operands(example.arguments, provenance, through=through)

    def case_at(path: Path) -> Case:
        with fitting(call := read_call(path), name):
            case = case_of(path, _example(call, reference)[0].arguments, None, lambda: traced(path)[1])
        return replace(case, contract=lambda: traced(path)[0])

    cases = sorted(map(case_at, call_files(Path(place))), key=lambda case: case.shape.elements())
    if not (first := next((case.contract for case in cases if case.shape.elements()), None)):
        raise InputError(f"the first tensor of each call in {place} is empty, so there is nothing to judge")
    return first(), cases


def _example(call: Call, reference: Callable[..., Any]) -> tuple[Example, Adapter]:
    """Gives the call as the reference takes it, and a wrapper that makes a kernel take it too.

    A tensor that was passed twice is one operand.
    """
    tensors: dict[int, torch.Tensor] = {}

    def in_torch(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray) and id(value) not in tensors:
            tensors[id(value)] = _strided(value)
        return getattr(torch, value) if isinstance(value, Dtype) else tensors.get(id(value), value)

    bound = bind(call, _signature(reference))
    args, kwargs = mapped(in_torch, (bound.args, bound.kwargs), "")
    return Example.of(reference, args, kwargs), kernel_adapter(bound)


def _composed(outer: Adapter, inner: Adapter, kernel: Callable[..., Any]) -> Callable[..., Any]:
    return outer(inner(kernel))


def _signature(reference: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(reference.forward if isinstance(reference, torch.nn.Module) else reference)
    except ValueError:  # a function in C has none, and gets what the program passed
        return inspect.signature(lambda *args, **kwargs: None)


def _strided(array: np.ndarray) -> torch.Tensor:
    """Gives a tensor that shares the array's memory and has its strides."""
    integers = array.view("u1" if array.itemsize == 1 else f"i{array.itemsize}")
    return torch.from_numpy(integers).view(getattr(torch, array.dtype.name))
