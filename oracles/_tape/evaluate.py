"""The value and the envelope of a tape on given operands."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._envelope import Accumulator, Envelope
from .._formats import F32, F64
from . import bounds
from .bounds import Bounds
from .dtypes import is_fp8, is_integer, is_wide, narrow, widen
from .kinds import At
from .model import Step, Tape
from .moves import move_bounds, move_stored
from .quantizers import free_scale, raised_amax
from .roundings import converted

# An operand stays in its own dtype while it is only moved, so that a vast cache is never widened.
Held = Bounds | Envelope
Given = Mapping[int, np.ndarray]  # a kernel's own values of some outputs, by their steps


@dataclass(frozen=True)
class Output:
    envelope: Envelope  # where all three are one object, it must match bit for bit
    unfair: np.ndarray  # where some sound choice overflows, divides by zero, or goes another way
    written: np.ndarray | None = None  # of an operand that is changed in place


def evaluate(
    tape: Tape, operands: Sequence[Any], accumulator: Accumulator, given: Given | None = None
) -> list[Output]:
    """Later steps take those of the `given` values that are sound."""
    with np.errstate(all="ignore"):
        outputs = {
            index: _output(result, tape, index)
            for index, result in enumerate(_walk(tape, operands, accumulator, given or {}))
            if index in tape.outputs
        }
    return [outputs[index] for index in tape.outputs]


def ranges(tape: Tape, operands: Sequence[Any], accumulator: Accumulator) -> Iterator[Bounds]:
    """Yields the range of each step in turn."""
    return map(_widened, _walk(tape, operands, accumulator, {}), tape.steps)


def _walk(tape: Tape, operands: Sequence[Any], accumulator: Accumulator, given: Given) -> Iterator[Held]:
    known: dict[int, Held] = {}
    amaxes: dict[int, Bounds] = {}
    chosen = {tape.choices[index]: theirs for index, theirs in given.items() if index in tape.choices}
    last_use = {each: index for index, step in enumerate(tape.steps) for each in step.inputs}
    lost_bits = 0
    for index, step in enumerate(tape.steps):
        at = At(
            step, _accumulator_of(step, accumulator, lost_bits), tape.ieee, chosen.get(index), tape.bounded
        )
        with np.errstate(all="ignore"):
            result = _result(at, tape, operands, known)
        if step.is_fp8 and step.op in ("operand", "round") and _has_narrow_sums(tape, accumulator):
            lost_bits = tape.fmt.mantissa_bits if _has_subnormals(result, step, tape) else lost_bits
        if index in tape.amaxes:
            amaxes[index] = _widened(result, step)
            result = raised_amax(amaxes[index], tape)
        free = np.array(False)
        if index in tape.scales:
            result, free = free_scale(_widened(result, step), amaxes[tape.scales[index]], step)
            free |= tape.amax_floor > 0
        if index in given and index not in tape.choices:
            result, theirs = _widened(result, step), widen(given[index])
            taken = np.where((result.low <= theirs) & (theirs <= result.high), theirs, result.value)
            yield replace(result, value=np.where(free, taken, result.value))
            # A kernel that returns a subnormal scale has not flushed it.
            result = Bounds.point(taken) if index in tape.scales else bounds.in_float32(taken, taken, taken)
        else:
            yield result
        if index in last_use:
            known[index] = result
        for each in step.inputs:
            if last_use[each] == index:
                known.pop(each, None)


def _result(at: At, tape: Tape, operands: Sequence[Any], known: dict[int, Held]) -> Held:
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
    inputs = [known[each] for each in step.inputs]
    if step.op == "round" and tape.ieee and (stored := converted(inputs[0], step.dtype, step.detail)):
        return stored
    if step.kind.move and isinstance(first := inputs[0], Envelope):
        dtype = first.value.dtype
        if len(inputs) == 1 or (step.dtype is not None and step.dtype == dtype and not is_integer(dtype)):
            return move_stored(partial(step.kind.move, step), *(_stored(each, dtype) for each in inputs))
    for each in step.inputs:  # so that it is widened once, and a square is known for one
        if not step.kind.move:
            known[each] = _widened(known[each], tape.steps[each])
    widened = [_widened(known[each], tape.steps[each]) for each in step.inputs]
    if step.kind.move:
        return move_bounds(partial(step.kind.move, step), *widened)
    assert step.kind.rule
    return step.kind.rule(at, *widened)


def _widened(held: Held, step: Step) -> Bounds:
    if isinstance(held, Bounds):
        return held
    with np.errstate(all="ignore"):
        value = widen(held.value)
        low, high = (value, value) if held.low is held.high else (widen(held.low), widen(held.high))
        is_exact = is_fp8(step.dtype) or is_integer(step.dtype)
        return Bounds(value, low, high) if is_exact else bounds.in_float32(value, low, high)


def _stored(held: Held, dtype: np.dtype) -> Envelope:
    if isinstance(held, Envelope):
        return held
    value = narrow(np.asarray(held.value), dtype)
    if held.is_point:
        return Envelope(value, value, value)
    return Envelope(value, narrow(np.asarray(held.low), dtype), narrow(np.asarray(held.high), dtype))


def _accumulator_of(step: Step, usual: Accumulator, lost_bits: int) -> Accumulator:
    accumulator = (step.op == "dot" and step.detail and step.detail.accumulator) or usual
    return replace(accumulator, bits=accumulator.bits - lost_bits) if accumulator.bits < 24 else accumulator


def _has_narrow_sums(tape: Tape, usual: Accumulator) -> bool:
    return any(_accumulator_of(step, usual, 0).bits < 24 for step in tape.steps)


def _has_subnormals(held: Held, step: Step, tape: Tape) -> bool:
    """FP8 units align a product as if a subnormal factor were the least normal one, which costs them bits."""
    magnitude = _widened(held, step).magnitude
    return bool(((magnitude > 0) & (magnitude < tape.fmt.magnitudes[1 << tape.fmt.mantissa_bits])).any())


def _output(held: Held, tape: Tape, index: int) -> Output:
    step, written = tape.steps[index], tape.written(index)
    assert step.dtype is not None
    if isinstance(held, Envelope) and (written is not None or tape.ieee or not is_wide(held.value.dtype)):
        unfair = np.zeros(step.shape, bool)
        if not (is_integer(step.dtype) or (tape.ieee and held.low is held.high)):
            at = ... if written is None else written
            value, low, high = (np.isnan(each[at]) for each in (held.value, held.low, held.high))
            unfair[at] = (low | high) & ~(tape.ieee & value)
        return Output(held, unfair, written)
    a = bounds.settle(_widened(held, step))
    value, low, high = (np.broadcast_to(each, step.shape) for each in (a.value, a.low, a.high))
    unfair = (np.isnan(low) | np.isnan(high)) & ~(tape.ieee & np.isnan(value))
    ends = (value, np.fmin(low, value), np.fmax(high, value))
    return Output(
        Envelope(*(narrow(np.array(each, order="C"), step.dtype) for each in ends)), unfair, written
    )
