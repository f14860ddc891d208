"""Redoing in rational arithmetic the few elements that follow a root and lie too near a rounding boundary."""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from .._rounding import undecided
from .model import Step, Tape

_DOUBT = 2.0**-45  # well past the relative error of NumPy's pairwise sum of squares, and of a few steps more
_ROOT_BITS = 1024  # more than a sum of float32 squares needs to be told from a tie
_MOST_STEPS = 64


def _root(x: Fraction) -> Fraction:
    return Fraction(math.isqrt(x.numerator * x.denominator << 2 * _ROOT_BITS), x.denominator << _ROOT_BITS)


_ARITHMETIC: dict[str, Callable[..., Fraction]] = {
    "add": operator.add,
    "negate": operator.neg,
    "may_store": operator.pos,
    "multiply": operator.mul,
    "quotient": operator.truediv,
    "sqrt": _root,
    "rsqrt": lambda x: 1 / _root(x),
}


def exactly(
    tape: Tape,
    index: int,
    value: np.ndarray,
    values_of: Callable[[int], np.ndarray],
    rounded: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Gives the step's values so that they round as the exact ones do. `values_of` evaluates another step."""
    steps, values_of = _algebraic_steps(tape, index), cache(values_of)
    if not any(tape.steps[each].op in ("sqrt", "rsqrt") for each in steps):
        return value

    @cache
    def sources(at: int) -> np.ndarray:
        """Gives the flat index in its input from which a move takes each element."""
        step, shape = tape.steps[at], tape.steps[tape.steps[at].inputs[0]].shape
        assert step.kind.move
        return step.kind.move(step, np.arange(math.prod(shape)).reshape(shape))

    @cache
    def element(at: int, place: tuple[Any, ...]) -> Fraction:
        step = tape.steps[at]
        if at not in steps:
            return Fraction(float(values_of(at)[place]))
        first, shape = step.inputs[0], tape.steps[step.inputs[0]].shape
        if step.op == "sum":
            return sum((element(first, (*place, i)) for i in range(shape[-1])), Fraction(0))
        if step.kind.move:
            return element(first, np.unravel_index(sources(at)[place], shape))
        return _ARITHMETIC[step.op](
            *(element(each, _broadcast_source(place, tape.steps[each])) for each in step.inputs)
        )

    redone = np.array(value)
    for place in map(
        tuple, np.argwhere(undecided(rounded(value * (1 - _DOUBT)), rounded(value * (1 + _DOUBT))))
    ):
        with suppress(ArithmeticError, ValueError):  # an infinity or a NaN is no fraction
            redone[place] = _rounded_to_odd(element(index, place))
    return redone


def _algebraic_steps(tape: Tape, index: int) -> set[int]:
    """Gives the steps just before this one that are rational arithmetic or roots, with no rounding point."""
    found, waiting = set[int](), [index]
    while waiting and len(found) < _MOST_STEPS:
        step = tape.steps[at := waiting.pop(0)]
        only_moves = step.kind.move and len(step.inputs) == 1 and step.dtype is None
        if at not in found and (step.op in _ARITHMETIC or step.op == "sum" or only_moves):
            found.add(at)
            waiting += step.inputs
    return found


def _broadcast_source(place: tuple[Any, ...], step: Step) -> tuple[Any, ...]:
    """Gives the element of an input that broadcasting brings to this place."""
    return tuple(i % size for i, size in zip(place[len(place) - len(step.shape) :], step.shape, strict=True))


def _rounded_to_odd(exact: Fraction) -> float:
    near = float(exact)
    if near != exact and (near / math.ulp(near)) % 2 == 0:
        return math.nextafter(near, math.inf if exact > near else -math.inf)
    return near
