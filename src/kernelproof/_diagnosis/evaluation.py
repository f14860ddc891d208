"""A tape in float32 torch, evaluated again and again with a few steps changed."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kernelproof._execution.buffers import to_torch
from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.oracles._tape.model import Step, Tape

StepFunction = Callable[..., torch.Tensor]  # takes a step and its inputs, as `compute` does
OnTensors = Callable[..., torch.Tensor]
Changes = Mapping[int, StepFunction]  # by the step's index
Outputs = list[torch.Tensor] | None  # None where they cannot be computed
_WORK_OF_A_CALL = 6000  # in elements, as is all work
_TERMS_TO_AN_ELEMENT = 24


class Evaluation:
    """Keeps the value of every step, so that a change computes only what follows from it."""

    def __init__(self, tape: Tape, operands: Sequence[Any]) -> None:
        self.tape, self.values = tape, list[torch.Tensor]()
        self.latest = self.values  # while changes are evaluated: the values with those, as far as they go
        self.work = work_of(tape)  # of all that it has computed
        self._work = {index: _work_of_step(tape, index) for index in sorted(tape.live)}
        for step in tape.steps:
            inputs = [self.values[each] for each in step.inputs]
            if step.op in ("operand", "constant"):
                given = operands[step.detail] if step.op == "operand" else step.detail
                is_array = step.op == "operand" and isinstance(given, np.ndarray)
                inputs = [to_torch(given) if is_array else torch.tensor(np.float32(given))]
            self.values.append(_as_value(_plainly(step, *inputs), step))

    def outputs(self, changes: Changes) -> Outputs:
        values = self.changed(changes)
        return values and [values[each] for each in self.tape.outputs]

    def changed(self, changes: Changes) -> list[torch.Tensor] | None:
        """Gives every step's value, or None if one cannot be computed. An operand's input is itself."""
        self.latest, stale = (values := list(self.values)), set[int]()
        self.work += 8 * _WORK_OF_A_CALL  # for comparing the result with the kernel's
        for index, work in self._work.items():
            step = self.tape.steps[index]
            if index in changes or not stale.isdisjoint(step.inputs):
                stale.add(index)
                self.work += work
                inputs = [values[each] for each in step.inputs] or [values[index]]
                try:
                    values[index] = _as_value(changes.get(index, _plainly)(step, *inputs), step)
                except (RuntimeError, IndexError, ValueError):  # such as an index that is now out of range
                    return None
        return values


def after(function: OnTensors) -> StepFunction:
    """Gives the step that applies the function to the right value."""
    return lambda step, *inputs: function(_plainly(step, *inputs) if step.inputs else inputs[0])


def instead(function: OnTensors) -> StepFunction:
    """Gives the step that applies the function to its inputs."""
    return lambda step, *inputs: function(*inputs)


def wrapped(x: torch.Tensor, bits: int, is_signed: bool) -> torch.Tensor:
    """Gives whole numbers as an integer type of this width holds them."""
    least = -(2 ** (bits - 1)) if is_signed else 0
    return (x - least) % 2**bits + least


def first_queries(attention: Step) -> np.ndarray:
    """Gives the first query of each request, which shares no key with the query before it."""
    first, stop = attention.detail.first, attention.detail.stop
    return np.flatnonzero(np.append(True, first[1:] >= stop[:-1]))


def work_of(tape: Tape) -> int:
    """Estimates one evaluation by the shapes alone, so that every machine makes the same search."""
    return sum(_work_of_step(tape, index) for index in range(len(tape.steps)))


def _plainly(step: Step, *inputs: torch.Tensor) -> torch.Tensor:
    """Computes a step soundly. A change before a cast may lead out of the integer's range, which wraps."""
    if step.op == "cast" and step.dtype is not None and step.dtype.itemsize <= 2:
        return wrapped(inputs[0].trunc(), 8 * step.dtype.itemsize, step.dtype.kind == "i")
    return compute(step, *inputs)


def _as_value(x: torch.Tensor, step: Step) -> torch.Tensor:
    x = x if x.dtype is torch.float32 else x.float()
    return x if x.shape == step.shape else x.expand(step.shape)


def _work_of_step(tape: Tape, index: int) -> int:
    step = tape.steps[index]
    inputs = [tape.steps[each].shape for each in step.inputs]
    size = max(map(math.prod, [step.shape, *inputs]))
    if step.op == "dot":
        size += math.prod(step.shape) * inputs[0][-1] // _TERMS_TO_AN_ELEMENT
    elif step.op == "attention":
        logits = int((step.detail.stop - step.detail.first).clip(0).sum()) * step.shape[1]
        size += logits * (8 + step.shape[-1] // 4) + 40 * _WORK_OF_A_CALL * len(first_queries(step))
    return _WORK_OF_A_CALL + (0 if step.op in ("reshape", "transpose", "may_round", "may_store") else size)
