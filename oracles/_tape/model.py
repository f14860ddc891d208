"""Steps and tapes as plain data, and what can be told from the steps alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .._formats import Format
from .dtypes import is_fp8, is_integer, is_wide
from .kinds import KINDS, Kind


@dataclass(frozen=True, eq=False)
class Step:
    op: str  # the name of its kind
    inputs: tuple[int, ...]  # earlier steps
    shape: tuple[int, ...]
    dtype: np.dtype | None  # one that holds its values exactly, if it is an operand or has been rounded
    detail: Any = None  # the parameters of its kind, such as an index
    text: str = field(default="", repr=False)  # its expression in the formula's source

    @property
    def kind(self) -> Kind:
        return KINDS[self.op]

    @property
    def is_fp8(self) -> bool:
        return is_fp8(self.dtype)


@dataclass(frozen=True, eq=False)
class Tape:
    steps: tuple[Step, ...]  # one for each operand first
    outputs: tuple[int, ...]  # the results, and then what each operand in `in_place` becomes
    fmt: Format
    amax_floor: float = 0.0  # a quantizer may add this to an amax, or take it as the least one
    in_place: tuple[int, ...] = ()  # the positions of the operands that are written
    ieee: bool = False  # a kernel must overflow and give NaN where the formula does; else that is not judged
    bounded: bool = True  # else only its values are wanted, and a costly step may leave out its range
    integers: Mapping[int, np.ndarray] = field(
        default_factory=dict
    )  # it holds for these integer operands only

    @cached_property
    def live(self) -> set[int]:
        """Gives the steps on which an output depends."""
        return self.sources(*self.outputs)

    @cached_property
    def last_use(self) -> dict[int, int]:
        """Gives for each step that is an input the last step that reads it."""
        return {each: index for index, step in enumerate(self.steps) for each in step.inputs}

    @cached_property
    def casts(self) -> list[int]:
        """Gives the roundings to FP8."""
        return [i for i, step in enumerate(self.steps) if step.op == "round" and step.is_fp8]

    @cached_property
    def amaxes(self) -> list[int]:
        """Gives the outermost maxima of magnitudes on which a quantizer's codes depend."""
        codes = self.casts + [i for i, step in enumerate(self.steps) if step.op == "nearest"]
        found = [
            index
            for index in sorted(self.sources(*codes))
            if self.steps[index].op == "max"
            and self.steps[self.origin(index, "max", "round", "may_round")].op in ("absolute", "maximum")
        ]
        inner = {self.origin(self.steps[index].inputs[0]) for index in found}
        return [index for index in found if index not in inner]

    @cached_property
    def scales(self) -> dict[int, int]:
        """Gives the results that are a quantizer's scales, with the amax from which each is computed."""
        found = {}
        for index in map(self.origin, self.outputs):
            step, size = self.steps[index], math.prod(self.steps[index].shape)
            for amax in self.sources(index).intersection(self.amaxes):
                computed = is_wide(step.dtype) and self.origin(index, "round") != amax
                if computed and size == math.prod(self.steps[amax].shape):
                    found[index] = amax
        return found

    @cached_property
    def block_scales(self) -> dict[int, int]:
        """Gives the shared exponents of MX blocks, with the amax of each."""
        return {i: step.inputs[0] for i, step in enumerate(self.steps) if step.op == "mx_scale"}

    def is_scale(self, index: int) -> bool:
        return index in self.scales or index in self.block_scales

    @cached_property
    def choices(self) -> dict[int, int]:
        """Gives the results that only pass on the indices of a top-k, with that top-k."""
        found = {}
        for output in (each for each in self.outputs if is_integer(self.steps[each].dtype)):
            index = self.origin(output, "largest", "gather", "cast")
            if self.steps[index].op == "topk":
                found[output] = index
        return found

    def chosen_at(self, position: int) -> int:
        """Gives the step whose value a kernel's output shows: the scale that it reshapes, or else its own."""
        index = self.outputs[position]
        while self.steps[index].op == "reshape":
            index = self.steps[index].inputs[0]
        return index if self.is_scale(index) else self.outputs[position]

    def origin(self, index: int, *through: str) -> int:
        """Gives the step whose elements this one only moves, or passes through steps of these kinds."""
        while (step := self.steps[index]).op in through or (step.kind.move and len(step.inputs) == 1):
            index = step.inputs[0]
        return index

    def readers(self, index: int) -> list[Step]:
        """Gives the steps that compute with this one's elements, wherever those are moved in between."""
        holding, found = {index}, []
        for later, step in enumerate(self.steps[index:], index):
            if holding.intersection(step.inputs):
                if step.kind.move:
                    holding.add(later)
                else:
                    found.append(step)
        return found

    def sources(self, *indices: int) -> set[int]:
        """Gives these steps and all that they depend on."""
        found = set(indices)
        for earlier in range(max(indices, default=0), -1, -1):
            if earlier in found:
                found.update(self.steps[earlier].inputs)
        return found

    def has_signed_zero(self, index: int) -> bool:
        """Says whether the step only scales one tensor, and so must keep the sign of its zeros.

        A divisor is never zero. In a product of tensors, a kernel may have added a bias of zero to a factor.
        """
        factors: list[float] = []  # how many tensors decide the sign of each step
        for step in self.steps[: index + 1]:
            inputs = step.inputs[:1] if step.op in ("divide", "quotient") else step.inputs
            counts = [factors[each] for each in inputs] or [step.op == "operand" and bool(step.shape)]
            count = sum(counts) if step.op == "multiply" else max(counts)
            factors.append(math.inf if step.kind.loses_zero_sign else count)
        return factors[index] <= 1

    def written(self, index: int) -> np.ndarray | None:
        """Gives a mask of the written elements if the step is an operand after its writes, and else None."""
        is_written = self.steps[index].op == "put" or index in self.in_place
        mask = np.zeros(self.steps[index].shape, bool) if is_written else None
        while mask is not None and (step := self.steps[index]).op == "put":
            mask[step.detail], index = True, step.inputs[0]
        return mask if self.steps[index].op == "operand" else None
