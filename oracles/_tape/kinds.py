"""Every kind of step. A new kind is a row of this table."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from .._envelope import UNIT, Accumulator
from . import bit_patterns, block_scales, bounds, choices, functions, moves, roundings, softmax, stored
from .atomic_sum import atomic_sum
from .attention import attention
from .bounds import Bounds
from .dot import dot, exact_dot, running_totals, total
from .packed import Packed

if TYPE_CHECKING:
    from .model import Step


@dataclass(frozen=True)
class StepContext:
    """What a rule is told besides its inputs' ranges. `ieee`, `bounded` and `amax_floor` are the tape's."""

    step: "Step"
    accumulator: Accumulator
    ieee: bool = False
    chosen: np.ndarray | None = None  # the indices that a kernel returned for this step
    bounded: bool = True
    pieces: Bounds | None = None  # narrower ranges of the first input, of which a kernel keeps to one
    amax_floor: float = 0.0


@dataclass(frozen=True)
class Kind:
    """How one kind of step is evaluated, and what the other passes over a tape need to know of it."""

    rule: Callable[..., Bounds] | None = None  # gives the range, from a `StepContext` and the inputs' ranges
    torch: str = ""  # the torch function that does the same to the same inputs, for tracing and for mutants
    move: Callable[..., np.ndarray] | None = None  # in place of a rule: moves arrays, given the step first
    stored: Callable[..., np.ndarray | None] | None = None  # a shortcut in the input's dtype; see stored.py
    elementwise: bool = False
    along_last_axis: bool = False  # it takes each run along the last axis of its inputs by itself
    inexact: bool = False  # float32 may round it
    approximate: bool = False  # it is a function that hardware only approximates
    loses_zero_sign: bool = False  # a result of zero may have either sign


def _elementwise(rule: Callable[..., Bounds], torch: str = "", **traits: Any) -> Kind:
    return Kind(lambda at, *inputs: rule(*inputs), torch, elementwise=True, **traits)


def _exact(function: Callable[..., np.ndarray], torch: str, **traits: Any) -> Kind:
    return _elementwise(partial(bounds.monotone, function), torch, **traits)


def _function(rule: Callable[[Bounds], Bounds], torch: str, **traits: Any) -> Kind:
    return _elementwise(rule, torch, inexact=True, approximate=True, **traits)


def _dot(at: StepContext, x: Bounds, w: Bounds | Packed) -> Bounds:
    freedoms = at.step.detail
    if not at.bounded:
        return exact_dot(x, w)
    if freedoms and freedoms.rounds is not None:
        if freedoms.prescale:
            x = roundings.rounded_under_a_scale(x, freedoms.prescale, freedoms.rounds)
        else:
            x = roundings.perhaps_rounded(x, freedoms.rounds)
        w = roundings.perhaps_rounded(w.columns() if isinstance(w, Packed) else w, freedoms.rounds)
    if freedoms and freedoms.weights is not None:
        return softmax.weighted_sum(x, w, at.accumulator, freedoms.weights)
    return dot(x, w, at.accumulator, bool(freedoms and freedoms.scattered), at.pieces)


def _sum(at: StepContext, x: Bounds) -> Bounds:
    if not at.bounded:
        return Bounds.point(np.asarray(x.value.copy("C").sum(-1)))
    return total(x, at.accumulator, scattered=bool(at.step.detail))


def _max(at: StepContext, x: Bounds) -> Bounds:
    return bounds.monotone(lambda values: values.max(axis=-1), x)


def _divide(at: StepContext, a: Bounds, b: Bounds) -> Bounds:
    """Gives a quotient that is rounded correctly, widened by the freedoms that `values.divide` names."""
    or_reciprocal, ulps = at.step.detail or (False, 0)
    rounded = partial(roundings.rounded, dtype=at.step.dtype, largest=None, ieee=at.ieee)
    result = rounded(bounds.true_quotient(a, b))
    if or_reciprocal and at.bounded:
        inverse = rounded(bounds.true_quotient(Bounds.point(np.ones(())), b))
        other = rounded(bounds.multiply(bounds.settle(a), inverse))
        result = Bounds(result.value, np.minimum(result.low, other.low), np.maximum(result.high, other.high))
    if not ulps:
        return result
    low, high = (
        end * (1 + side * np.sign(end) * 2 * ulps * UNIT)
        for side, end in ((-1, result.low), (1, result.high))
    )
    return Bounds(result.value, low, high)


def _round(at: StepContext, x: Bounds) -> Bounds:
    return roundings.rounded(x, at.step.dtype, at.step.detail, at.ieee)


KINDS: dict[str, Kind] = {
    # The evaluation itself supplies these three.
    "packed": Kind(),
    "operand": Kind(),
    "constant": Kind(),
    # These only move or repeat elements.
    "index": Kind(move=lambda step, x: x[step.detail]),
    "reshape": Kind(move=lambda step, x: x.reshape(step.shape)),
    "transpose": Kind(move=lambda step, x: x.swapaxes(*step.detail)),
    "concatenate": Kind(move=lambda step, *parts: np.concatenate(parts, axis=step.detail)),
    "spread": Kind(move=lambda step, scale: moves.spread(scale, *step.detail)),
    "strided": Kind(move=lambda step, x: moves.strided(x, step.shape, *step.detail)),
    "put": Kind(move=lambda step, target, source: moves.put(target, step.detail, source)),
    # These choose elements by values that are computed.
    "where": _elementwise(bounds.where),
    "provided": _elementwise(choices.provided),
    "free_unless": Kind(
        lambda at, x, holds: choices.free_unless(x, holds, *at.step.detail), elementwise=True
    ),
    "gather": Kind(lambda at, x, index: choices.gather(x, index)),
    "scatter": Kind(lambda at, target, index, source: choices.scatter(target, index, source)),
    "topk": Kind(lambda at, x: choices.topk(x, at.step.detail, at.chosen)),
    "largest": Kind(lambda at, x: choices.largest(x, at.step.shape[-1]), loses_zero_sign=True),
    # Rounding points. The detail of `round` is where FP8 saturates, and that of `may_round` is its dtype.
    "round": Kind(_round, stored=stored.rounded, elementwise=True),
    "may_round": Kind(lambda at, x: roundings.perhaps_rounded(x, at.step.detail), elementwise=True),
    "may_store": Kind(
        lambda at, x: roundings.perhaps_rounded(bounds.settle(x), at.step.detail), elementwise=True
    ),
    "cast": Kind(lambda at, x: roundings.as_integer(x, at.step.dtype), elementwise=True),
    # Block formats: a scale from an amax, the codes of values under a scale, and those times that scale.
    "mx_scale": Kind(
        lambda at, amax: block_scales.block_scale(amax, at.step.detail, at.amax_floor), elementwise=True
    ),
    "e8m0": _elementwise(block_scales.nearest_power),
    "quantize": Kind(
        lambda at, x, scale: block_scales.codes(x, scale, at.step.detail),
        elementwise=True,
        loses_zero_sign=True,
    ),
    "requantize": Kind(
        lambda at, x, scale: block_scales.requantized(x, scale, at.step.detail),
        elementwise=True,
        loses_zero_sign=True,
    ),
    # A number that a kernel may compute for itself, and so miss by the share in the detail.
    "about": Kind(lambda at, x: roundings.about(x, at.step.detail), elementwise=True),
    # Bit patterns. The first input is the result that a reference has computed.
    "reinterpret": Kind(
        lambda at, usual, x: bit_patterns.reinterpreted(usual, x, *at.step.detail), elementwise=True
    ),
    "integer": Kind(lambda at, usual, a, b: bit_patterns.combined(a, b, *at.step.detail), elementwise=True),
    # Arithmetic.
    "add": _elementwise(bounds.add, "add", inexact=True, loses_zero_sign=True),
    "multiply": _elementwise(bounds.multiply, "mul", inexact=True),
    "quotient": _elementwise(bounds.quotient, "div", inexact=True),
    "divide": Kind(_divide, "true_divide", stored=stored.divide, elementwise=True, inexact=True),
    "negate": _elementwise(bounds.negate, "neg"),
    "absolute": _elementwise(bounds.absolute, "abs", stored=stored.absolute),
    "maximum": _exact(np.maximum, "maximum", loses_zero_sign=True),
    "floor": _exact(np.floor, "floor"),
    "ceil": _exact(np.ceil, "ceil"),
    "trunc": _exact(np.trunc, "trunc"),
    "nearest": _exact(np.rint, "round"),
    "greater": _elementwise(partial(bounds.comparison, np.greater), "gt"),
    "at_least": _elementwise(partial(bounds.comparison, np.greater_equal), "ge"),
    "equal": _elementwise(bounds.equal, "eq"),
    # Functions.
    "exp": _function(functions.exp, "exp"),
    "exp2": _function(functions.exp2, "exp2"),
    "log": _function(functions.log, "log", loses_zero_sign=True),
    "log2": _function(functions.log2, "log2", loses_zero_sign=True),
    "sigmoid": _function(functions.sigmoid, "sigmoid"),
    "tanh": _function(functions.tanh, "tanh", loses_zero_sign=True),
    "erf": _function(functions.erf, "erf", loses_zero_sign=True),
    "sqrt": _function(functions.sqrt, "sqrt"),
    "rsqrt": _function(functions.rsqrt, "rsqrt"),
    "sin": _function(partial(functions.sinusoid, np.sin), "sin", loses_zero_sign=True),
    "cos": _function(partial(functions.sinusoid, np.cos), "cos"),
    # These work along the last axis.
    "dot": Kind(_dot, inexact=True, loses_zero_sign=True),
    "sum": Kind(_sum, along_last_axis=True, inexact=True, loses_zero_sign=True),
    "atomic_sum": Kind(
        lambda at, x: atomic_sum(x, at.step.detail), along_last_axis=True, inexact=True, loses_zero_sign=True
    ),
    "cumsum": Kind(
        lambda at, x: running_totals(x, at.accumulator),
        along_last_axis=True,
        inexact=True,
        loses_zero_sign=True,
    ),
    "max": Kind(_max, stored=stored.largest, along_last_axis=True, loses_zero_sign=True),
    "softmax": Kind(
        lambda at, x: softmax.softmax(x, at.step.detail), along_last_axis=True, inexact=True, approximate=True
    ),
    "attention": Kind(attention, loses_zero_sign=True),
}
