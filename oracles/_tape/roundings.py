"""Rounding points: those that a kernel must make, and those that it may make or skip."""

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from .._envelope import FEW_ULPS
from .bounds import Bounds, in_float32, multiply, quotient, settle
from .dtypes import is_fp8, narrow, widen


def rounded(a: Bounds, dtype: Any, largest: float | None, ieee: bool = False) -> Bounds:
    """Rounds a range. FP8 saturates at `largest`, and with None its overflow is not judged."""

    def nearest(x: np.ndarray) -> np.ndarray:
        return widen(narrow(np.asarray(np.clip(x, -largest, largest) if largest else x), dtype))

    value, a = nearest(a.exactly(nearest) if a.exactly else a.value), _settled(a, ieee)
    low, high = (value, value) if a.is_point else (nearest(a.low), nearest(a.high))
    if is_fp8(dtype):
        limits = ml_dtypes.finfo(dtype)
        half_step = float(limits.eps) * 2.0 ** (limits.maxexp - 2)
        overflows = np.array(False) if largest else a.magnitude >= float(limits.max) + half_step
        # With no separate ends, a cache that takes these codes need not be copied twice more.
        certain = ieee and np.array_equal(low, value, True) and np.array_equal(high, value, True)
        return (Bounds.point(value) if certain else Bounds(value, low, high)).unjudged(overflows)
    result = in_float32(value, low, high)
    return (
        result if ieee or not np.isinf(value).any() else result.unjudged(np.isinf(value) > np.isinf(a.value))
    )


def _settled(a: Bounds, ieee: bool) -> Bounds:
    """Settles a range. Under IEEE's rules, a product that overflows is as well defined as any other."""
    ends = settle(a)
    if not ieee or a.terms or not (overflows := np.isnan(ends.low)).any():
        return ends
    return Bounds(a.value, np.where(overflows, a.low, ends.low), np.where(overflows, a.high, ends.high))


def perhaps_rounded(a: Bounds, dtype: np.dtype) -> Bounds:
    """Gives a range that holds the value both rounded and not.

    Pending roundings stay pending, since a kernel that skips this one may reorder across it.
    """
    made = rounded(a, dtype, None)
    if np.array_equal(made.low, a.low) and np.array_equal(made.high, a.high):
        return a
    return replace(a, low=np.minimum(a.low, made.low), high=np.maximum(a.high, made.high), exactly=None)


def rounded_under_a_scale(a: Bounds, scale: float, dtype: np.dtype) -> Bounds:
    """Multiplies by a number that a kernel has to a few ulps, rounds, and divides by it again."""
    factor = about(Bounds.point(np.array(scale)), FEW_ULPS)
    return quotient(rounded(multiply(a, factor), dtype, None), factor)


def about(a: Bounds, share: float) -> Bounds:
    """Widens a range by a share of its magnitude."""
    return Bounds(a.value, a.low - share * a.magnitude, a.high + share * a.magnitude)


def as_integer(a: Bounds, dtype: Any) -> Bounds:
    """Cuts toward zero, and wraps a small negative number into an unsigned type.

    What any other value past the type's range becomes is up to the hardware, and is not judged.
    """
    a, limits = settle(a), np.iinfo(dtype)
    count = 2.0**limits.bits
    wraps = count * ((limits.min == 0) & (a.low >= -count / 2) & (a.high <= -1))
    value, low, high = (np.trunc(each) + wraps for each in (a.value, a.low, a.high))
    return Bounds(value, low, high).unjudged((low < limits.min) | (high > limits.max))
