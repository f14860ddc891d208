"""Rounding once. Library casts from float64 to a narrow type round twice, through float32."""

from collections.abc import Callable
from fractions import Fraction

import numpy as np

from ._formats import BF16, E2M1, E8M0, F32, F64


def bits(x: np.ndarray) -> np.ndarray:
    """Gives a view of the elements as unsigned integers."""
    return x.view(f"u{x.dtype.itemsize}")


def without_sign(x: np.ndarray) -> np.ndarray:
    """Gives the bits of the magnitudes, which order as those do, with NaN on top."""
    return np.asarray(bits(x) & ((1 << (8 * x.itemsize - 1)) - 1))


def to_odd_float32(x: np.ndarray) -> np.ndarray:
    """Rounds float64 to the odd float32 neighbour if inexact, so that a later rounding sees no false tie."""
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = np.asarray(x.astype(F32))
        away = np.abs(nearest) > np.abs(x)
        inexact = away | (np.abs(nearest) < np.abs(x))
    return np.asarray((bits(nearest) - away) | inexact).view(F32)


def round_to(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds float64 to the nearest float32, bfloat16 or float16, with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype != BF16 or not x.ndim:
            return (x if dtype == F32 else to_odd_float32(x)).astype(dtype)
        near = x.astype(F32)
        ties = bits(near) & 0xFFFF == 0x8000  # only there can the first rounding decide the second
        near[ties] = to_odd_float32(x[ties])
        return near.astype(BF16)


def undecided(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Says where the two rounded ends of an interval differ, so that its rounding is not yet known."""
    with np.errstate(invalid="ignore"):
        return (bits(low) != bits(high)) & ~(np.isnan(low) | np.isnan(high))


def ordinals(x: np.ndarray) -> np.ndarray:
    """Gives integers that step by one from each float to the next. Both zeros are 0."""
    if x.dtype.kind in "biu":
        return x.astype(np.int64)
    pattern = bits(x).astype(np.int64)
    if x.dtype == E8M0.dtype:
        return pattern
    sign = E2M1.sign if x.dtype == E2M1.dtype else 1 << (8 * x.dtype.itemsize - 1)
    return np.where(pattern >= sign, sign - pattern, pattern)


def round_exactly(compare: Callable[[Fraction], int], low: np.generic, high: np.generic) -> np.generic:
    """Rounds a real number that is known only through `compare(b)`, the sign of (number - b).

    Its rounding lies between `low` and `high`, and has their dtype. An exact zero is +0.
    """
    dtype = low.dtype
    first, last = (int(n) for n in ordinals(np.array([low, high], dtype)))
    sign = 1 if first > 0 else -1 if last < 0 else compare(Fraction(0))
    if sign == 0:
        return dtype.type(0)
    first, last = sorted((max(sign * first, 0), max(sign * last, 0)))
    while first < last:
        middle = (first + last) // 2
        side = sign * compare(sign * _boundary_above(middle, dtype))
        if side > 0 or (side == 0 and middle % 2):
            first = middle + 1
        else:
            last = middle
    magnitude = _from_pattern(first, dtype)
    return dtype.type(sign * magnitude)


def _from_pattern(pattern: int, dtype: np.dtype) -> float:
    return float(np.array(pattern, f"u{dtype.itemsize}").view(dtype).astype(F64))


def _boundary_above(pattern: int, dtype: np.dtype) -> Fraction:
    """Gives the midpoint between the float with these bits and the next one up."""
    here, above = _from_pattern(pattern, dtype), _from_pattern(pattern + 1, dtype)
    if np.isinf(above):
        above = 2 * here - _from_pattern(pattern - 1, dtype)
    return (Fraction(here) + Fraction(above)) / 2
