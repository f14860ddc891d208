"""The functions that hardware approximates. Each has a bound on its float32 error at x, where it gives y.

An exponential may go by way of exp2, and tanh and erf by way of a difference from 1.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from .._envelope import FEW_ULPS, UNIT
from .._formats import F64
from .bounds import Bounds, in_float32, monotone, settle

_Error = Callable[[np.ndarray, np.ndarray], np.ndarray | float]


def _approximate(function: Callable[[np.ndarray], np.ndarray], error: _Error, a: Bounds) -> Bounds:
    """Applies an approximate function that only rises or only falls."""
    a = settle(a)
    exact = monotone(function, a)
    ends = [(y, error(x, y)) for x, y in ((a.low, exact.low), (a.high, exact.high))]
    return in_float32(
        exact.value, np.minimum(*(y - e for y, e in ends)), np.maximum(*(y + e for y, e in ends))
    )


def exp(a: Bounds) -> Bounds:
    """Gives an exponential. Each term of a difference may be multiplied by log2(e) before it is taken."""
    size = np.nan_to_num(a.terms.size, posinf=0) if a.terms and not a.terms.reduced else 0.0
    return _approximate(
        np.exp, lambda x, y: y * np.expm1(FEW_ULPS + 2 * UNIT * np.maximum(np.abs(x).clip(max=128), size)), a
    )


def _sigmoid(x: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1.0) / (1 + small)


def _sigmoid_error(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Gives the error of an exponential by way of exp2, then a sum, a division and a product."""
    return y * (2 * FEW_ULPS + (2 + 2 * np.clip(-x, 1, 128)) * UNIT)


sigmoid = partial(_approximate, _sigmoid, _sigmoid_error)
tanh = partial(_approximate, np.tanh, lambda x, y: 2 * FEW_ULPS)
erf = partial(_approximate, np.vectorize(math.erf, otypes=[F64]), lambda x, y: 2 * FEW_ULPS)
sqrt = partial(_approximate, np.sqrt, lambda x, y: y * (FEW_ULPS + UNIT))
rsqrt = partial(_approximate, lambda x: 1 / np.sqrt(x), lambda x, y: y * (FEW_ULPS + UNIT))
log = partial(_approximate, np.log, lambda x, y: FEW_ULPS * (1 + 1.25 * np.abs(y)))
# These two are exact at powers of two, on which a scale that is one depends.
exp2 = partial(_approximate, np.exp2, lambda x, y: y * (FEW_ULPS + 2 * UNIT * np.abs(x)) * (x % 1 != 0))
log2 = partial(_approximate, np.log2, lambda x, y: FEW_ULPS * (1 + np.abs(y)) * (y % 1 != 0))


def sinusoid(function: Callable[[np.ndarray], np.ndarray], a: Bounds) -> Bounds:
    """Applies a sine or a cosine, whose argument hardware first divides by 2π in float32."""
    a = settle(a)
    value = function(a.value)
    radius = a.radius + FEW_ULPS + 2 * UNIT * a.magnitude
    return Bounds(value, value - radius, value + radius)
