"""A formula as a list of steps, and its value and envelope on given operands."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from . import _bounds as bounds
from ._bounds import Bounds
from ._bounds_dot import dot, exactly, total
from ._codec import encode
from ._envelope import TINY, Accumulator, Envelope
from ._formats import BF16, F16, F32, F64, Format
from ._rounding import bits, round_to
from ._scales import free_ends, with_floor

WIDE = {"bf16": BF16, "f16": F16, "f32": F32}
_MOVES = ("index", "reshape", "transpose", "concatenate")


@dataclass(frozen=True)
class Step:
    op: str
    inputs: tuple[int, ...]  # earlier steps
    shape: tuple[int, ...]
    dtype: str | None  # bf16, f16, f32 or fp8, if it is an operand or has been rounded
    detail: Any = None
    text: str = field(default="", repr=False)  # as the formula has it


@dataclass(frozen=True)
class Tape:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    fmt: Format
    amax_floor: float = 0.0

    @cached_property
    def casts(self) -> list[int]:
        """The roundings to FP8."""
        return [i for i, step in enumerate(self.steps) if step.op == "round" and step.dtype == "fp8"]

    @cached_property
    def amaxes(self) -> list[int]:
        """The maxima of magnitudes on which a rounding to FP8 depends. Of nested ones, the outermost."""
        feeding = set().union(*map(self.sources, self.casts))
        found = [
            index
            for index in sorted(feeding)
            if self.steps[index].op == "max"
            and self.steps[self.origin(index, "max", "round")].op in ("absolute", "maximum")
        ]
        inner = {self.origin(self.steps[index].inputs[0]) for index in found}
        return [index for index in found if index not in inner]

    @cached_property
    def scales(self) -> dict[int, int]:
        """The results that are computed from an amax, one element from each, with that amax."""
        found = {}
        for index in map(self.origin, self.outputs):
            step, size = self.steps[index], math.prod(self.steps[index].shape)
            for amax in self.sources(index).intersection(self.amaxes):
                computed = step.dtype in WIDE and self.origin(index, "round") != amax
                if computed and size == math.prod(self.steps[amax].shape):
                    found[index] = amax
        return found

    def origin(self, index: int, *through: str) -> int:
        """The step whose elements this one only moves, or passes through steps of these further kinds."""
        while self.steps[index].op in (*_MOVES, *through) and len(self.steps[index].inputs) == 1:
            index = self.steps[index].inputs[0]
        return index

    def readers(self, index: int) -> list[Step]:
        """The steps that compute with this one's elements, wherever those are moved in between."""
        found = []
        for later, step in enumerate(self.steps):
            if index in step.inputs:
                found += self.readers(later) if step.op in _MOVES else [step]
        return found

    def has_signed_zero(self, index: int) -> bool:
        """Whether the step only scales one tensor, and so must keep the sign of its zeros.

        A divisor is never zero. In a product of tensors, a kernel may have added a bias of zero to a factor.
        """
        factors: list[float] = []  # how many tensors decide the sign of each step
        for step in self.steps[: index + 1]:
            inputs = step.inputs[:1] if step.op in ("divide", "quotient") else step.inputs
            counts = [factors[each] for each in inputs] or [step.op == "operand" and bool(step.shape)]
            loses = step.op in ("add", "dot", "sum", "maximum", "max", "tanh", "erf")
            factors.append(math.inf if loses else sum(counts) if step.op == "multiply" else max(counts))
        return factors[index] <= 1

    def sources(self, index: int) -> set[int]:
        found = {index}
        for earlier in range(index, -1, -1):
            if earlier in found:
                found.update(self.steps[earlier].inputs)
        return found


@dataclass(frozen=True)
class Output:
    envelope: Envelope
    unfair: np.ndarray  # where some sound choice overflows or divides by zero


def evaluate(
    tape: Tape,
    operands: Sequence[Any],
    accumulator: Accumulator,
    given: Mapping[int, np.ndarray] | None = None,
) -> list[Output]:
    """`given` has a kernel's own values of some outputs. Later steps take those that are sound."""
    with np.errstate(all="ignore"):
        outputs = {
            index: _output(result, tape.steps[index], tape.fmt)
            for index, result in enumerate(walk(tape, operands, accumulator, given))
            if index in tape.outputs
        }
    return [outputs[index] for index in tape.outputs]


def walk(
    tape: Tape,
    operands: Sequence[Any],
    accumulator: Accumulator,
    given: Mapping[int, np.ndarray] | None = None,
) -> Iterator[Bounds]:
    """The range of each step in turn."""
    known: dict[int, Bounds] = {}
    amaxes: dict[int, Bounds] = {}
    dots: dict[int, Callable[..., np.ndarray]] = {}
    last_use = {each: index for index, step in enumerate(tape.steps) for each in step.inputs}
    # FP8 units align a product as if a subnormal factor were the least normal one, which costs them bits.
    with_subnormals = replace(accumulator, bits=accumulator.bits - tape.fmt.mantissa_bits)
    least_normal = tape.fmt.magnitudes[1 << tape.fmt.mantissa_bits]
    for index, step in enumerate(tape.steps):
        inputs = [known[each] for each in step.inputs]
        with np.errstate(all="ignore"):
            if step.op == "operand":
                result = _operand(operands[step.detail], step, tape.fmt)
            elif step.op == "dot":
                result = dot(inputs[0], inputs[1], accumulator)
                dots[index] = partial(exactly, inputs[0].value, inputs[1].value, result)
            elif step.op == "sum":
                result = total(inputs[0], accumulator)
            elif step.op == "round":
                result = _round(bounds.settle(inputs[0]), step, tape.fmt, dots.pop(step.inputs[0], None))
            elif step.op == "divide":
                result = _round(bounds.true_quotient(*inputs), step, tape.fmt, None)
            else:
                result = _arithmetic(step, inputs)
        if step.dtype == "fp8" and accumulator.bits < 24:
            subnormal = (result.magnitude > 0) & (result.magnitude < least_normal)
            accumulator = with_subnormals if subnormal.any() else accumulator
        if index in tape.amaxes:
            amaxes[index] = result
            result = _raised_amax(result, tape)
        free = np.array(False)
        if index in tape.scales:
            result, free = _free_scale(result, amaxes[tape.scales[index]], step)
            free |= tape.amax_floor > 0
        if given and index in given:
            theirs = widen(given[index], tape.fmt)
            sound = (result.low <= theirs) & (theirs <= result.high)
            chosen = np.where(sound, theirs, result.value)
            yield replace(result, value=np.where(free, chosen, result.value))
            # A kernel that returns a subnormal scale has not flushed it.
            result = (
                Bounds.point(chosen) if index in tape.scales else bounds.in_float32(chosen, chosen, chosen)
            )
        else:
            yield result
        known[index] = result
        for each in step.inputs:
            if last_use[each] == index:
                known.pop(each, None)


def vanishes_in_amax(tape: Tape, operands: Sequence[Any], accumulator: Accumulator) -> bool:
    """Whether an amax is tiny or zero somewhere, while no step that owes nothing to an amax overflows."""
    tiny = False
    for index, result in enumerate(walk(tape, operands, accumulator) if tape.amaxes else ()):
        if not (tape.sources(index) - {index}).intersection(tape.amaxes):
            with np.errstate(all="ignore"):
                settled = bounds.settle(result)
            if np.isnan(settled.low).any() or np.isnan(settled.high).any():
                return False
            tiny |= index in tape.amaxes and bool((settled.low < 2.0**-100).any())
    return tiny


def why_unfair(tape: Tape, operands: Sequence[Any], accumulator: Accumulator) -> str:
    """The step at which the elements that cannot be judged begin, and what befalls it."""
    with np.errstate(all="ignore"):
        ranges = [bounds.settle(each) for each in walk(tape, operands, accumulator)]
    unfair = [(np.isnan(each.low) | np.isnan(each.high)).any() for each in ranges]
    earlier = tape.outputs
    while found := [each for each in earlier if unfair[each]]:
        step = tape.steps[found[0]]
        earlier = step.inputs
    if step.op == "operand":
        return f"`{step.text}` is not finite"
    last = ranges[step.inputs[-1]]
    root, divides = step.op in ("sqrt", "rsqrt"), step.op in ("rsqrt", "quotient", "divide")
    causes = {
        "takes the root of a negative number": root & (last.value < 0),
        "divides by zero": divides & (last.value == 0),
        "may take the root of a negative number": root & (last.low < 0),
        "may divide by zero": divides & (last.low <= 0) & (last.high >= 0),
    }
    return f"`{step.text}` " + next((words for words, where in causes.items() if where.any()), "may overflow")


def widen(array: np.ndarray, fmt: Format) -> np.ndarray:
    return fmt.values[bits(array)] if array.itemsize == 1 else array.astype(F64)


def narrow(values: np.ndarray, dtype: str | None, fmt: Format) -> np.ndarray:
    """From float64, with one rounding. FP8 saturates."""
    return encode(values, fmt.name).view(fmt.dtype) if dtype == "fp8" else round_to(values, WIDE[dtype or ""])


def spread(scale: np.ndarray, shape: tuple[int, ...], block: tuple[int | None, ...]) -> np.ndarray:
    """Scales, made to broadcast against the tensor whose blocks they have."""
    scale = scale.reshape([-(-size // (each or size)) for size, each in zip(shape, block, strict=True)])
    for axis, (size, each) in enumerate(zip(shape, block, strict=True)):
        if each and each > 1:
            scale = scale.take(np.arange(size) // each, axis)
    return scale


def moved(step: Step, *inputs: np.ndarray) -> np.ndarray | None:
    """The result of a step that only moves or repeats elements, and None for any other."""
    return _EXACT[step.op](step, *inputs) if step.op in (*_MOVES, "spread") else None


def _operand(operand: Any, step: Step, fmt: Format) -> Bounds:
    value = widen(operand if isinstance(operand, np.ndarray) else np.array(operand, F32), fmt)
    return Bounds.point(value) if step.dtype == "fp8" else bounds.in_float32(value, value, value)


def _round(a: Bounds, step: Step, fmt: Format, redo: Callable[..., np.ndarray] | None) -> Bounds:
    def rounded(x: np.ndarray) -> np.ndarray:
        x = np.asarray(np.clip(x, -step.detail, step.detail) if step.dtype == "fp8" else x)
        return widen(narrow(x, step.dtype, fmt), fmt)

    value = rounded(redo(rounded) if redo else a.value)
    low, high = (value, value) if a.is_point else (rounded(a.low), rounded(a.high))
    return Bounds(value, low, high) if step.dtype == "fp8" else bounds.in_float32(value, low, high)


def _raised_amax(amax: Bounds, tape: Tape) -> Bounds:
    """The amax under a contract's floor. One that gives a subnormal scale may be raised to give 1."""
    tiny = (amax.value > 0) & (amax.low < tape.fmt.max * TINY)
    if not (tape.amax_floor or tiny.any()):
        return amax
    high = with_floor(amax.high, tape.amax_floor) if tape.amax_floor else amax.high
    return Bounds(amax.value, amax.low, np.where(tiny, np.maximum(high, tape.fmt.max), high))


def _free_scale(scale: Bounds, amax: Bounds, step: Step) -> tuple[Bounds, np.ndarray]:
    """A quantizer's scales with the freedom that zeros and tiny values give, and which groups have it."""
    free, low, high = free_ends(amax.low.reshape(step.shape), scale.value, WIDE[step.dtype or ""])
    if not free.any():
        return scale, free
    # A scale that only underflows is raised. One that the formula makes zero for a group of zeros stays.
    value = np.where((scale.value == 0) & (amax.value.reshape(step.shape) > 0), low, scale.value)
    return Bounds(
        value, np.where(free, np.fmin(low, value), scale.low), np.where(free, high, scale.high)
    ), free


def _arithmetic(step: Step, inputs: list[Bounds]) -> Bounds:
    if step.op == "constant":
        single = np.array(step.detail, F32).astype(F64)
        ends = (np.minimum(single, step.detail), np.maximum(single, step.detail))
        return Bounds.point(single) if single == step.detail else Bounds(single, *ends)
    if step.op in bounds.FUNCTIONS:
        return bounds.approximate(step.op, *inputs)
    if step.op in _EXACT:
        return bounds.monotone(partial(_EXACT[step.op], step), *inputs)
    return getattr(bounds, step.op)(*inputs)


_EXACT: dict[str, Any] = {
    "index": lambda step, x: x[step.detail],
    "reshape": lambda step, x: x.reshape(step.shape),
    "transpose": lambda step, x: x.swapaxes(*step.detail),
    "concatenate": lambda step, *parts: np.concatenate(parts, axis=step.detail),
    "spread": lambda step, scale: spread(scale, *step.detail),
    "maximum": lambda step, a, b: np.maximum(a, b),
    "max": lambda step, x: x.max(axis=-1),
}


def _output(a: Bounds, step: Step, fmt: Format) -> Output:
    value, low, high = (np.broadcast_to(each, step.shape) for each in (a.value, a.low, a.high))
    unfair = np.isnan(low) | np.isnan(high)
    ends = (value, np.fmin(low, value), np.fmax(high, value))
    return Output(Envelope(*(narrow(np.ascontiguousarray(each), step.dtype, fmt) for each in ends)), unfair)
