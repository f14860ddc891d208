"""The probes that solve a formula for operands which put its rounding points on and beside ties."""

import math
from dataclasses import dataclass

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles._formats import F32, F64
from kernelproof.oracles._tape.dtypes import WIDE, name_of, narrow, widen
from kernelproof.oracles._tape.evaluate import exact_value
from kernelproof.oracles._tape.model import Step, Tape

from .._operation import Arguments, Numerics, Rng
from .operands import Operand, Signature, Sizes
from .probes import Ordinary

_BITS = {"fp8": 4, "bf16": 8, "f16": 11, "f32": 24}
_SECANT_STEPS = 4


@dataclass(frozen=True)
class Ties:
    """A probe that puts the values at a formula's roundings on and beside ties.

    With `odd`, every step is exact: numbers are `odd` times a power of two, and tensors have few bits.
    """

    odd: int | None = None

    def __call__(
        self, tape: Tape, signature: Signature, sizes: Sizes, numerics: Numerics, rng: Rng
    ) -> Arguments:
        arguments = Ordinary(_several_binades)(signature, sizes, numerics, rng)
        declared = list(signature.operands.values())
        real = [widen(each) if np.ndim(each) else np.array(each) for each in arguments.values()]
        if self.odd:
            real = [_short(x, each, self.odd) for x, each in zip(real, declared, strict=True)]
        # The largest and finest operand is adjusted last. With exact steps, no other is adjusted at all.
        adjustable = [i for i, each in enumerate(declared) if each.dtype in WIDE and real[i].ndim]
        adjustable.sort(key=lambda i: (real[i].size, _BITS[declared[i].dtype]))
        reached = {adjusted: _points_reached(tape, adjusted) for adjusted in adjustable}
        last = {point: adjusted for adjusted in adjustable for point in reached[adjusted]}
        with np.errstate(all="ignore"):
            if not self.odd:
                _choose_divisors(tape, real, declared)
            for adjusted in adjustable:
                points = [each for each in reached[adjusted] if not self.odd or last[each] == adjusted]
                for turn, point in enumerate(points):  # they share the operand's elements
                    places, at = np.unique(reached[adjusted][point], return_index=True)
                    own = (places >= 0) & (places % len(points) == turn)
                    beside = not self.odd and declared[adjusted].dtype == "f32"
                    offsets = _offsets(int(own.sum()), rng) * beside
                    _aim(tape, real, adjusted, places[own], point, at[own], offsets)
        return signature.arguments(dict(zip(arguments, real, strict=True)), tape.fmt)


def tie_probes(signature: Signature) -> dict[str, Ties]:
    """Gives the probes of ties. A power of two keeps a quotient exact, and a product may need a 7."""
    numbers = any(each.role == "number" for each in signature.operands.values())
    return {"ties": Ties(1), "near-ties": Ties()} | ({"ties-of-sevens": Ties(7)} if numbers else {})


def _several_binades(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    if operand.role == "activations":
        rows *= np.ldexp(1.0, rng.integers(-7, 3, rows.shape))


def _short(x: np.ndarray, operand: Operand, odd: int) -> np.ndarray:
    """Cuts a tensor to four significant bits, and makes a number `odd` times a power of two if that fits."""
    if operand.role != "number":
        fraction, exponent = np.frexp(x)
        return np.ldexp(np.round(fraction * 16) / 16, exponent)
    below = math.ldexp(odd, math.frexp(x / odd)[1] - 1)
    least, most = operand.ends
    return np.array(next((each for each in (below, 2 * below) if least <= each <= most), x))


def _offsets(count: int, rng: Rng) -> np.ndarray:
    """Draws offsets from a tie: none for half, and else from an ulp of float32 to half one of float16."""
    return np.ldexp(values.signs((count,), rng), rng.integers(-23, -11, count)) * rng.integers(2, size=count)


def _is_point(step: Step) -> bool:
    """Says whether a step is a rounding to aim at. Ordinary values meet float32's ties already."""
    return step.op == "round" and step.dtype != F32


def _points_reached(tape: Tape, operand: int) -> dict[int, np.ndarray]:
    """Gives for each rounding point the operand's elements that reach it with no sum between, or -1."""
    shape = tape.steps[operand].shape
    places = {operand: np.arange(math.prod(shape)).reshape(shape)}
    for index, step in enumerate(tape.steps):
        reached = [each for each in step.inputs if each in places]
        if reached and (step.kind.move or (step.kind.elementwise and step.op != "greater")):
            inputs = [places.get(each, np.broadcast_to(-1, tape.steps[each].shape)) for each in step.inputs]
            move = step.kind.move
            places[index] = move(step, *inputs) if move else np.broadcast_to(places[reached[-1]], step.shape)
    return {index: each for index, each in places.items() if _is_point(tape.steps[index])}


def value_of(tape: Tape, real: list[np.ndarray], index: int) -> np.ndarray:
    """Gives the exact value of a step, flattened."""
    return exact_value(tape, real, index).ravel()


def _nearest_ties(x: np.ndarray, point: Step, tape: Tape) -> np.ndarray:
    """Gives each value's nearest tie, or NaN from the largest FP8 value up, where a row's amax lies."""
    assert point.dtype is not None
    name = name_of(point.dtype)
    least = {"fp8": tape.fmt.magnitudes[1], "f16": 2.0**-24}.get(name, 2.0**-133)
    ulp = np.maximum(np.ldexp(1.0, np.frexp(x)[1] - _BITS[name]), least)
    ties = np.copysign((np.floor(np.abs(x) / ulp) + 0.5) * ulp, x)
    return np.where(np.abs(x) < 0.99 * (point.detail or np.inf), ties, np.nan)


def _aim(
    tape: Tape,
    real: list[np.ndarray],
    adjusted: int,
    places: np.ndarray,
    point: int,
    at: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Moves some elements of an operand by up to a factor of two, until the point's elements `at` tie."""
    step, dtype = tape.steps[point], tape.steps[adjusted].dtype
    assert dtype is not None
    x, y = real[adjusted].flat[places], value_of(tape, real, step.inputs[0])[at]
    target = _nearest_ties(y, step, tape) * (1 + offsets)
    best, miss, slope, ends = x, np.abs(y - target), y / x, np.sort([x / 2, 2 * x], axis=0)
    for _ in range(_SECANT_STEPS):
        new = widen(narrow(np.clip(x + (target - y) / slope, *ends), dtype))
        real[adjusted].flat[places] = new = np.where(np.isfinite(new), new, x)
        got = value_of(tape, real, step.inputs[0])[at]
        x, y, slope = new, got, (got - y) / (new - x)
        best, miss = np.where(np.abs(y - target) < miss, x, best), np.fmin(np.abs(y - target), miss)
    real[adjusted].flat[places] = best


def _choose_divisors(tape: Tape, real: list[np.ndarray], declared: list[Operand]) -> None:
    """Changes each number that `divide` divides by, so that its reciprocal takes a quotient across a tie."""
    for point in filter(_is_point, tape.steps):
        step = tape.steps[point.inputs[0]]
        if step.op != "divide" or (number := step.inputs[1]) >= len(real) or real[number].ndim:
            continue
        a, (least, most) = value_of(tape, real, step.inputs[0]).astype(F32), declared[number].ends
        b = (a / _nearest_ties(a / real[number], point, tape)).astype(F32)
        true, by_reciprocal = (narrow(y.astype(F64), point.dtype or F32) for y in (a / b, a * (1 / b)))
        if (exposing := (true != by_reciprocal) & (least <= b) & (b <= most)).any():
            real[number] = np.array(b[exposing][0], F64)
