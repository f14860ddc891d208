"""Multiplying and adding with one rounding, which NumPy lacks."""

from fractions import Fraction
from functools import reduce

import numpy as np

from .operands import F32, F64, I64

_BELOW_FLOAT32, _TIE = (1 << 29) - 1, 1 << 28


def two_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the rounded sum and exactly what the rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def odd_sum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Adds float64s and rounds to odd, after which rounding to a narrower type is as if done once."""
    total, lost = two_sum(a, b)
    moves = (lost != 0) & np.isfinite(total) & (total.view(I64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total)


def fma32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return add_product(np.multiply(a, b, dtype=F64), c)


def add_product(product: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Adds the exact product of two float32s to a third, with one rounding."""
    total = product + c
    rounded = total.astype(F32)
    if (doubtful := _may_round_twice(total, rounded)).any():
        product, c = (np.broadcast_to(each, total.shape)[doubtful] for each in (product, c))
        rounded[doubtful] = odd_sum(product, c.astype(F64))
    return rounded


def add_in_turn(products: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Does `add_product` for each product along the first axis, and looks for double roundings only once."""
    totals, sums = np.empty((len(products), *c.shape)), np.empty((len(products) + 1, *c.shape), F32)
    sums[0] = c
    for index, product in enumerate(products):
        sums[index + 1] = np.add(product, sums[index], out=totals[index])
    if len(places := np.flatnonzero(_may_round_twice(totals, sums[1:]))):
        terms = products if products.shape == totals.shape else np.broadcast_to(products, totals.shape)
        if two_sum(terms.take(places), sums.take(places).astype(F64))[1].any():
            return reduce(lambda total, product: add_product(product, total), products, c)
    return sums[-1]


def _may_round_twice(total: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    """Says where rounding twice may differ: on a tie, which lies at another bit among subnormals."""
    return (total.view(I64) & _BELOW_FLOAT32 == _TIE) | ((np.abs(rounded) <= 2.0**-126) & (total != 0))


def fma16(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Gives a·b + c rounded to odd, for narrower values held as float64. The caller rounds it once more."""
    return odd_sum(a * b, c)


def fma64(a: np.ndarray, b: np.ndarray, c: np.ndarray, scale: np.ndarray | int = 0) -> np.ndarray:
    """Gives (a·b + c)·2^scale, by Boldo and Melquiond's method where no step can overflow or underflow."""
    a, b, c, scale = np.broadcast_arrays(a, b, c, scale)
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    low = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, lost = two_sum(product, c)
    tail = odd_sum(lost, low)
    result = np.ldexp(np.where(tail == 0, total, total + tail), scale)
    finite = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    result = np.where(finite, np.where(np.isfinite(c), result, c), np.ldexp(product + c, scale))
    extreme = np.any([np.abs(np.frexp(each)[1]) > 400 for each in (a, b, c)], axis=0)
    for place in zip(*np.nonzero(finite & np.isfinite(c) & extreme), strict=True):
        exact = (Fraction(a[place]) * Fraction(b[place]) + Fraction(c[place])) * Fraction(2) ** int(
            scale[place]
        )
        overflows = abs(exact) >= 2**1024 - 2**970
        result[place] = (np.inf if exact > 0 else -np.inf) if overflows else float(exact)
    return result


def _halves(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    spread = value * (2.0**27 + 1)
    high = spread - (spread - value)
    return high, value - high
