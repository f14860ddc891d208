"""The value and the envelope of a tape on given operands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._envelope import EXACT, Accumulator, Envelope
from .._formats import F32, F64
from .._rounding import bits
from . import bounds, rational, stored
from .bands import bands
from .block_formats import unpacked
from .bounds import Bounds
from .dtypes import is_fp8, is_integer, is_wide, narrow, widen
from .kinds import StepContext
from .model import Step, Tape
from .moves import move_bounds, move_stored
from .packed import Packed
from .packing import with_packed_weights
from .quantizers import free_scale, raised_amax
from .row_factors import in_pieces, sharing_a_factor

# A step's result. An operand stays in its own dtype while it is only moved, so a cache is never widened.
StepResult = Bounds | Envelope | Packed
# A kernel's own values of some outputs, by their steps. None stands for the oracle's.
KernelOutputs = Mapping[int, np.ndarray | None]


@dataclass(frozen=True)
class Output:
    """One result of a tape, or what an operand that is written in place becomes."""

    envelope: Envelope  # if its three arrays are one object, a kernel must match it bit for bit
    unjudged: np.ndarray  # where some sound choice overflows, divides by zero, or goes another way
    written: np.ndarray | None = None  # the elements that are written, of an operand that is changed in place


def evaluate(
    tape: Tape, operands: Sequence[Any], accumulator: Accumulator, given: KernelOutputs | None = None
) -> list[Output]:
    """Gives each output with its envelope. Later steps take those of the `given` values that are sound."""
    wholes = [_BandedOutput(tape.steps[index].shape) for index in tape.outputs]
    with np.errstate(all="ignore"):
        for rows, band, results in _by_bands(tape, operands, accumulator, given or {}):
            outputs = [_output(each, band, index) for each, index in zip(results, band.outputs, strict=True)]
            if rows == slice(None):
                return outputs
            for whole, output in zip(wholes, outputs, strict=True):
                whole.add(rows, output)
    return [whole.output() for whole in wholes]


def exact_results(tape: Tape, operands: Sequence[Any]) -> list[np.ndarray]:
    """Gives the oracle's values alone, which is quicker. An output with no dtype comes as float64."""
    steps = [tape.steps[index] for index in tape.outputs]
    wholes = [np.empty(step.shape, F64 if step.dtype is None else step.dtype) for step in steps]
    with np.errstate(all="ignore"):
        for rows, _, results in _by_bands(replace(tape, bounded=False), operands, EXACT, {}):
            for whole, held in zip(wholes, results, strict=True):
                assert not isinstance(held, Packed)
                value = np.asarray(held.value)
                if value.dtype != whole.dtype:
                    value = widen(value) if whole.dtype == F64 else narrow(widen(value), whole.dtype)
                whole[rows if whole.ndim else ...] = value
    return wholes


def exact_value(tape: Tape, operands: Sequence[Any], index: int) -> np.ndarray:
    """Gives the oracle's value of any step, as float64. The operands may be finer than their dtypes."""
    steps = (*tape.steps[: index + 1], Step("reshape", (index,), tape.steps[index].shape, None))
    return exact_results(replace(tape, steps=steps, outputs=(index + 1,), in_place=()), operands)[0]


def ranges(tape: Tape, operands: Sequence[Any], accumulator: Accumulator) -> Iterator[Bounds]:
    """Yields the range of each step in turn."""
    return map(_widened, _walk(tape, unpacked(tape, operands), accumulator, {}), tape.steps)


def _by_bands(
    tape: Tape, operands: Sequence[Any], accumulator: Accumulator, given: KernelOutputs
) -> Iterator[tuple[slice, Tape, list[StepResult]]]:
    """Yields each band's rows, its tape and the results of its outputs."""
    operands = unpacked(tape, operands)
    for rows, band, cut in bands(with_packed_weights(tape)):
        own = [x[rows] if i in cut and band.steps[i].op == "operand" else x for i, x in enumerate(operands)]
        theirs = {index: each[rows] if cut and each is not None else each for index, each in given.items()}
        found = {i: each for i, each in enumerate(_walk(band, own, accumulator, theirs)) if i in band.outputs}
        yield rows, band, [found[index] for index in band.outputs]


def _walk(
    tape: Tape, operands: Sequence[Any], usual: Accumulator, given: KernelOutputs
) -> Iterator[StepResult]:
    """Yields the result of each step in turn, and keeps each only until its last use.

    A step in `given` yields its own range. Later steps then take the kernel's value, where that is sound.
    """
    known: dict[int, StepResult] = {}
    amaxes: dict[int, Bounds] = {}
    pieces: dict[int, Bounds] = {}
    chosen = {tape.choices[index]: theirs for index, theirs in given.items() if index in tape.choices}
    last_use = tape.last_use
    sharing = sharing_a_factor(tape) if tape.bounded else {}
    narrow_sums, lost_bits = any(_accumulator_of(step, usual, 0).bits < 24 for step in tape.steps), 0
    for index, step in enumerate(tape.steps):
        accumulator, first = _accumulator_of(step, usual, lost_bits), step.inputs[0] if step.inputs else -1
        at = StepContext(
            step, accumulator, tape.ieee, chosen.get(index), tape.bounded, pieces.get(first), tape.amax_floor
        )
        with np.errstate(all="ignore"):
            result = _result(at, tape, operands, known)
            if sharing.get(index) == index:
                pieces[index] = in_pieces(_widened(result, step))
            elif index in sharing and step.kind.rule:
                inputs = (pieces.get(each) or _widened(known[each], tape.steps[each]) for each in step.inputs)
                pieces[index] = step.kind.rule(at, *inputs)
        if not tape.bounded and isinstance(result, Bounds):
            result = _value_alone(result, tape, operands, index)
        if narrow_sums and step.is_fp8 and step.op in ("operand", "round"):
            lost_bits = tape.fmt.mantissa_bits if _has_subnormals(result, step, tape) else lost_bits
        if index in tape.amaxes:
            amaxes[index] = _widened(result, step)
            result = raised_amax(amaxes[index], tape)
        free = np.array(index in tape.block_scales)
        if index in tape.scales:
            result, free = free_scale(_widened(result, step), amaxes[tape.scales[index]], step)
            free |= tape.amax_floor > 0
        if index in given and index not in tape.choices:
            result, returned = _widened(result, step), given[index]
            theirs = result.value if returned is None else widen(returned)
            taken = np.where((result.low <= theirs) & (theirs <= result.high), theirs, result.value)
            yield replace(result, value=np.where(free, taken, result.value))
            # A kernel that returns a subnormal scale has not flushed it.
            kept = Bounds.point(taken) if tape.is_scale(index) else bounds.in_float32(taken, taken, taken)
            result = kept.unjudged(np.isnan(result.high)) if index in tape.block_scales else kept
        else:
            yield result
        if index in last_use:
            known[index] = result
        for each in step.inputs:
            if last_use[each] == index:
                known.pop(each, None)
                pieces.pop(each, None)


def _value_alone(result: Bounds, tape: Tape, operands: Sequence[Any], index: int) -> Bounds:
    """Drops a range's ends. They would have covered float64's error, so a later rounding is made exact."""
    after_roots = partial(rational.exactly, tape, index, result.value, partial(exact_value, tape, operands))
    return replace(Bounds.point(result.value), exactly=result.exactly or after_roots)


def _result(at: StepContext, tape: Tape, operands: Sequence[Any], known: dict[int, StepResult]) -> StepResult:
    """Evaluates one step from the results that are `known`."""
    step = at.step
    if step.op == "constant" and not isinstance(step.detail, np.ndarray):
        single = np.array(step.detail, F32).astype(F64)
        ends = (np.minimum(single, step.detail), np.maximum(single, step.detail))
        return Bounds.point(single) if single == step.detail else Bounds(single, *ends)
    if not step.inputs:
        source = operands[step.detail] if step.op == "operand" else step.detail
        array = source if isinstance(source, np.ndarray) else np.array(source, F32)
        return Envelope(array, array, array)
    if 0 in step.shape:
        return Bounds.point(np.zeros(step.shape))
    if step.op == "packed":
        codes, scale = (_stored(known[each], tape.steps[each].dtype).value for each in step.inputs)
        return Packed.in_blocks(codes, scale, *step.detail)
    inputs = [known[each] for each in step.inputs]
    widened = (_widened(known[each], tape.steps[each]) for each in step.inputs)
    if step.kind.move:
        dtype = first.value.dtype if isinstance(first := inputs[0], Envelope) else None
        if dtype is not None and (
            len(inputs) == 1 or (step.dtype is not None and step.dtype == dtype and not is_integer(dtype))
        ):
            return move_stored(partial(step.kind.move, step), *(_stored(each, dtype) for each in inputs))
        return move_bounds(partial(step.kind.move, step), *widened)
    if step.kind.stored and (own := _as_stored(inputs[0])) is not None:
        others = (_widened(known[each], tape.steps[each]) for each in step.inputs[1:])
        if (found := step.kind.stored(at, own, *others)) is not None:
            return Envelope(found, found, found)
    assert step.kind.rule
    if step.op == "dot" and (weights := _as_packed(inputs[1])):
        return step.kind.rule(at, next(widened), weights)
    # Each input is widened only once. So x * x gets the same object twice, by which it is known for a square.
    known.update(zip(step.inputs, widened, strict=True))
    return step.kind.rule(at, *(known[each] for each in step.inputs))


def _as_stored(held: StepResult) -> np.ndarray | None:
    """Gives the floats of a result that is certain and still in its own dtype, and None for any other."""
    if (
        not isinstance(held, Envelope)
        or held.low is not held.high
        or not held.value.ndim
        or not held.value.size
    ):
        return None
    return held.value if is_wide(held.value.dtype) or is_fp8(held.value.dtype) else None


def _as_packed(held: StepResult) -> Packed | None:
    if (array := _as_stored(held)) is not None and array.ndim == 2:
        return Packed(array)
    return held if isinstance(held, Packed) else None


def _widened(held: StepResult, step: Step) -> Bounds:
    """Gives a step's result as a range in float64."""
    if isinstance(held, Bounds):
        return held
    assert isinstance(held, Envelope)
    with np.errstate(all="ignore"):
        value = widen(held.value)
        low, high = (value, value) if held.low is held.high else (widen(held.low), widen(held.high))
        is_exact = is_fp8(step.dtype) or is_integer(step.dtype)
        return Bounds(value, low, high) if is_exact else bounds.in_float32(value, low, high)


def _stored(held: StepResult, dtype: Any) -> Envelope:
    """Gives a step's result in its own dtype."""
    if isinstance(held, Envelope):
        return held
    assert isinstance(held, Bounds)
    value = narrow(np.asarray(held.value), dtype)
    if held.is_point:
        return Envelope(value, value, value)
    return Envelope(value, narrow(np.asarray(held.low), dtype), narrow(np.asarray(held.high), dtype))


def _accumulator_of(step: Step, usual: Accumulator, lost_bits: int) -> Accumulator:
    """Gives the step's own accumulator or else the usual one. A narrow one is `lost_bits` narrower."""
    accumulator = (step.op == "dot" and step.detail and step.detail.accumulator) or usual
    return replace(accumulator, bits=accumulator.bits - lost_bits) if accumulator.bits < 24 else accumulator


def _has_subnormals(held: StepResult, step: Step, tape: Tape) -> bool:
    """Says whether FP8 codes have subnormals, which matrix units align as normal and so lose bits."""
    if (array := _as_stored(held)) is not None and is_fp8(array.dtype):
        return stored.has_subnormals(array)
    magnitude = _widened(held, step).magnitude
    return bool(((magnitude > 0) & (magnitude < tape.fmt.magnitudes[1 << tape.fmt.mantissa_bits])).any())


def _output(held: StepResult, tape: Tape, index: int) -> Output:
    """Turns a step's result into an envelope in the step's dtype."""
    step, written = tape.steps[index], tape.written(index)
    assert step.dtype is not None
    if isinstance(held, Envelope) and (written is not None or tape.ieee or not is_wide(held.value.dtype)):
        unjudged = np.array(False)
        if not (is_integer(step.dtype) or (tape.ieee and held.low is held.high)):
            at, unjudged = ... if written is None else written, np.zeros(step.shape, bool)
            value = np.isnan(held.value[at])
            ends = value if held.low is held.high else np.isnan(held.low[at]) | np.isnan(held.high[at])
            unjudged[at] = ends & ~(tape.ieee & value)
        if written is None and _is_computed(tape, index):
            held = Envelope(held.value, held.low.view(), held.high.view())
        return Output(held, unjudged, written)
    a = bounds.settle(_widened(held, step))
    value, low, high = (np.broadcast_to(each, step.shape) for each in (a.value, a.low, a.high))
    unjudged = (np.isnan(low) | np.isnan(high)) & ~(tape.ieee & np.isnan(value))
    ends = (value, np.fmin(low, value), np.fmax(high, value))
    return Output(
        Envelope(*(narrow(np.array(each, order="C"), step.dtype) for each in ends)), unjudged, written
    )


def _is_computed(tape: Tape, index: int) -> bool:
    """Says whether a result in its own dtype comes from arithmetic, and so gets an envelope.

    A mere conversion under IEEE's rules gets none, and must match bit for bit.
    """
    steps = (tape.steps[each] for each in tape.sources(index))
    return any(step.kind.stored and not (tape.ieee and step.op == "round") for step in steps)


class _BandedOutput:
    """An output that is put together from bands. Its ends take no memory until they differ from its value."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._arrays: list[np.ndarray] = []
        self._unjudged, self._shape, self._is_exact = np.array(False), shape, True

    def add(self, rows: slice, band: Output) -> None:
        value, low, high = map(bits, (band.envelope.value, band.envelope.low, band.envelope.high))
        self._is_exact &= band.envelope.low is band.envelope.high
        self._arrays = self._arrays or [np.empty(self._shape, band.envelope.value.dtype)]
        agree = self._is_exact or (np.array_equal(low, value) and np.array_equal(high, value))
        if len(self._arrays) == 1 and not agree:
            self._arrays += [self._arrays[0].copy(), self._arrays[0].copy()]
        for whole, part in zip(self._arrays, (value, low, high), strict=False):
            bits(whole)[rows] = part
        if band.unjudged.any():
            self._unjudged = self._unjudged if self._unjudged.ndim else np.zeros(self._shape, bool)
            self._unjudged[rows] = band.unjudged

    def output(self) -> Output:
        value, *ends = self._arrays
        low, high = ends or (value if self._is_exact else value.view() for _ in range(2))
        return Output(Envelope(value, low, high), np.broadcast_to(self._unjudged, self._shape))
