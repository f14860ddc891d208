"""Recording the steps of a torch reference, each with the freedom that a sound kernel has in it."""

import math
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any

import numpy as np
import torch

from kernelproof._execution.buffers import numpy_dtype, to_numpy
from kernelproof.oracles._envelope import ACCUMULATORS, UNIT
from kernelproof.oracles._formats import BF16, E8M0, F16, F32, F64
from kernelproof.oracles._tape.dot import DotFreedoms
from kernelproof.oracles._tape.dtypes import is_fp8, is_integer, is_wide, widen
from kernelproof.oracles._tape.model import Step
from kernelproof.oracles._tape.values import Recorder, Value

BOOL = np.dtype(bool)
MASKS_FROM = -1e4  # a constant of at most this stands for minus infinity among logits
_SCALING = ("may_round", "round", "multiply", "quotient", "where", "provided")


class CannotFollow(Exception):
    """Says that the reference does something for which the tape has no sound range."""


class Trait(Flag):
    """What lies among the steps that a value comes from."""

    BF16 = auto()
    F16 = auto()
    OPTIONAL_ROUNDING = auto()
    TOP_K = auto()
    COUNT = auto()  # of what a top-k chose
    BITS = auto()  # of a float
    # These last only while the value is moved, scaled, masked or rounded.
    FP8 = auto()
    SOFTMAX = auto()


@dataclass
class TorchRecorder(Recorder):
    """Collects the steps of a torch reference, and tracks the traits that decide their freedoms."""

    strict: bool = False
    checks_axes: bool = False
    depth: int = 0  # of nested decompositions, whose inner roundings are not the reference's own
    slack: float = 2 * UNIT  # of a Python number that a kernel may compute for itself
    guards: list[Value] = field(default_factory=list)  # conditions on which the whole tape rests
    _traits: list[Trait] = field(default_factory=list)
    _masks: list[float] = field(default_factory=list)  # the largest masking constant behind each step

    @property
    def is_lenient(self) -> bool:
        """Says whether a kernel may skip the roundings that are recorded now."""
        return not self.strict or self.depth > 0

    def step(self, op: str, *inputs: Value, dtype: np.dtype | None = None, detail: Any = None) -> Value:
        """Records an elementwise step."""
        return self.add(op, inputs, np.broadcast_shapes(*(each.shape for each in inputs)), dtype, detail)

    def number(self, number: float) -> Value:
        """Records a Python number. One with many bits may be a little off, as a kernel may compute it."""
        if isinstance(number, int) and float(np.float32(number)) != number:
            return self.constant(np.array(number))
        constant = self.constant(number)
        is_short = not math.isfinite(number) or (math.frexp(number)[0] * 2**12).is_integer()
        if is_short or not self.is_lenient:
            return constant
        return self.add("about", [constant], (), None, self.slack, constant._step.text)

    def stored(self, value: Value, dtype: torch.dtype) -> Value:
        """Gives the value as a tensor of this dtype holds it. A kernel may be more precise."""
        own, target = value._step.dtype, numpy_dtype(dtype)
        if not (self.is_lenient and is_wide(target)) or (own is not None and own == target):
            return self.rounded(value, dtype)
        is_finer = own is not None and own != F32 and own.itemsize >= 4  # float64, or long integers
        if target == F32 and not is_finer:  # the steps that compute allow for float32's roundings already
            return value
        return self.step("may_round", value, detail=target)

    def rounded(self, value: Value, dtype: torch.dtype) -> Value:
        """Gives the value after a cast that every kernel must make."""
        own, target = value._step.dtype, numpy_dtype(dtype)
        if target == F64 or (own is not None and own == target):
            return value
        if target == BOOL:
            return self.step("greater", abs(value), self.constant(0), dtype=BOOL)
        if target == E8M0.dtype:
            return self.step("e8m0", value, dtype=target)
        if not (is_integer(target) or is_wide(target) or is_fp8(target)):
            raise CannotFollow(f"a cast to {dtype}")
        return self.step("cast" if is_integer(target) else "round", value, dtype=target)

    def put(self, target: Value, key: tuple[Any, ...], source: Value) -> Value:
        return self.add("put", [target, source], target.shape, common_dtype(target, source), key)

    def is_as_traced(self, value: Value, tensor: torch.Tensor) -> Value:
        """Gives the condition that the value is what torch has computed for it."""
        return self.step("equal", value, self.constant(to_numpy(tensor)), dtype=BOOL)

    def provided(self, value: Value, condition: Value) -> Value:
        return self.step("provided", value, condition, dtype=value._step.dtype)

    def all(self, condition: Value) -> Value:
        """Gives the condition that this one holds all along the last axis."""
        return -self.add("max", [-condition], condition.shape[:-1])

    def require(self, condition: Value) -> None:
        """Leaves a whole case unjudged unless this holds everywhere."""
        holds = self.all(reshaped(condition, (-1,)))
        self.guards.append(self.provided(self.constant(1), holds))

    def softmax(self, logits: Value) -> Value:
        self.traits(logits)
        mask = self._masks[logits._index]
        return self.add("softmax", [logits], logits.shape, None, mask if math.isfinite(mask) else None)

    def dot(self, x: Value, w: Value) -> Value:
        """Records x · wᵀ. FP8 factors may meet in FP8 matrix units, and a softmax may round its weights."""
        left, right = self.traits(x), self.traits(w)
        if Trait.SOFTMAX in right and Trait.SOFTMAX not in left:
            return self.dot(w, x).transpose(-1, -2)
        both = left | right
        narrow = BF16 if Trait.BF16 in both else F16 if Trait.F16 in both else None
        freedoms = DotFreedoms(
            ACCUMULATORS["fp8"] if Trait.FP8 in left & right else None, Trait.OPTIONAL_ROUNDING in both
        )
        if Trait.SOFTMAX in left and narrow is not None and self.is_lenient:
            freedoms = replace(freedoms, weights=narrow, rounds=narrow)
            self._let_logits_round(x, narrow)
        shape = (*np.broadcast_shapes(x.shape[:-2], w.shape[:-2]), x.shape[-2], w.shape[-2])
        return self.add("dot", [x, w], shape, None, freedoms)

    def traits(self, value: Value) -> Trait:
        """Gives a value's traits, after working out those of all steps that are new since the last call."""
        for step in self.steps[len(self._traits) :]:
            traits = _own_traits(step, self.steps)
            for position, earlier in enumerate(step.inputs):
                carries = step.kind.move or (step.op in _SCALING and (step.op, position) != ("quotient", 1))
                traits |= self._traits[earlier] & ~(Trait(0) if carries else Trait.FP8 | Trait.SOFTMAX)
            self._traits.append(traits)
            self._masks.append(max([_mask_of(step), *(self._masks[each] for each in step.inputs)]))
        return self._traits[value._index]

    def mark(self, value: Value, trait: Trait) -> None:
        self._traits[value._index] = self.traits(value) | trait

    def _let_logits_round(self, weights: Value, dtype: np.dtype) -> None:
        """Lets the queries and keys be rounded to 16 bits, as flash attention does for its matrix units."""
        waiting, seen = [weights._index], set()
        while waiting:
            step = self.steps[index := waiting.pop()]
            if step.op == "dot":
                self.steps[index] = replace(step, detail=replace(step.detail, rounds=dtype, scattered=True))
            elif index not in seen:
                seen.add(index)
                waiting += step.inputs


def common_dtype(*values: Value) -> np.dtype | None:
    dtypes = {each._step.dtype for each in values}
    return dtypes.pop() if len(dtypes) == 1 else None


def reshaped(value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == tuple(shape) else value.reshape(shape)  # type: ignore[arg-type]


def expanded(value: Value, shape: tuple[int, ...]) -> Value:
    """Broadcasts the value to a shape."""
    if math.prod(shape) == math.prod(value.shape):
        return reshaped(value, shape)
    strides = np.broadcast_to(np.empty(value.shape, np.uint8), shape).strides
    return value._recorder.add("strided", [value], shape, value._step.dtype, (strides, 0))


def _own_traits(step: Step, steps: list[Step]) -> Trait:
    dtype = step.detail if step.op == "may_round" else step.dtype
    is_weight = step.op in ("exp", "exp2") and _follows_a_difference(step, steps)
    found = {
        Trait.BF16: dtype is not None and dtype == BF16,
        Trait.F16: dtype is not None and dtype == F16,
        Trait.OPTIONAL_ROUNDING: step.op == "may_round",
        Trait.TOP_K: step.op == "topk",
        Trait.BITS: step.op == "reinterpret",
        Trait.FP8: step.is_fp8,
        Trait.SOFTMAX: step.op == "softmax" or is_weight,
    }
    return Trait(sum(trait.value for trait, holds in found.items() if holds))


def _follows_a_difference(step: Step, steps: list[Step]) -> bool:
    """Says whether an exponential is that of a logit less a maximum, as in a softmax that is written out."""
    step = steps[step.inputs[0]]
    while step.op in _SCALING or step.kind.move:
        step = steps[step.inputs[0]]
    return step.op == "add"


def _mask_of(step: Step) -> float:
    """Gives the largest of a constant's values that stand for minus infinity, or -∞ if it has none."""
    if step.op != "constant" or is_integer(step.dtype):
        return -math.inf
    values = widen(np.asarray(step.detail))
    return float(values[values <= MASKS_FROM].max(initial=-math.inf))
