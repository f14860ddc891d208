"""Arithmetic on the ranges that a sound float32 kernel's values may take.

A kernel may reorder a chain of products, or of sums. So the chain's roundings stay pending until `settle`
widens the range for all of them, or finds that every order is exact. It tells that from the grain of the
terms, which is their lowest set bit. NaN ends mark an element that is not judged, as where some sound choice
overflows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .._envelope import FEW_ULPS, TINY, UNIT
from .._formats import F32, F64

LARGEST = float(np.finfo(F32).max)
EXACT_UP_TO = 2.0**24  # in grains of a float32 sum
GRAIN_OF_ZERO = 2.0**200


@dataclass(frozen=True)
class Terms:
    """What decides the error of a sum whose roundings are still pending."""

    size: np.ndarray  # of a typical partial sum
    peak: np.ndarray  # no partial sum is larger
    grain: np.ndarray  # a power of two that divides every term, or 0 if the sum is not known to be exact
    growth: np.ndarray | float = 0.0  # the accumulator's error, as a share of the size
    reduced: bool = False  # it has been through the accumulator


@dataclass(frozen=True)
class Bounds:
    """Each element's exact value, with the least and the greatest that a sound kernel may have for it.

    The arrays are float64. Where a kernel has no choice, all three are one object.
    """

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    pending: int = 0  # float32 roundings that `low` and `high` do not allow for yet
    terms: Terms | None = None
    # Takes a rounding, and gives `value` with the elements redone exactly that float64 would round wrongly.
    exactly: Callable[[Callable[[np.ndarray], np.ndarray]], np.ndarray] | None = None

    @classmethod
    def point(cls, value: np.ndarray) -> "Bounds":
        return cls(value, value, value)

    @property
    def is_point(self) -> bool:
        return self.low is self.high is self.value

    @property
    def magnitude(self) -> np.ndarray:
        return np.abs(self.value) if self.is_point else np.maximum(np.abs(self.low), np.abs(self.high))

    @property
    def radius(self) -> np.ndarray:
        """Gives the distance from the value to the further end."""
        return np.maximum(self.high - self.value, self.value - self.low)

    @property
    def grain(self) -> np.ndarray:
        """Gives the lowest set bit of each element that is certain, and 0 for any other."""
        return np.where(self.low == self.high, grain_of(self.low), 0.0)

    def unjudged(self, where: np.ndarray) -> "Bounds":
        """Gives the range with these elements marked as not judged."""
        if not where.any():
            return self
        return Bounds(self.value, np.where(where, np.nan, self.low), np.where(where, np.nan, self.high))


def grain_of(x: np.ndarray) -> np.ndarray:
    """Gives the lowest set bit of each value, or 0 for one that is not finite or is subnormal in float64."""
    pattern = np.asarray(x, F64).view(np.int64)
    lowest = pattern | 1 << 52  # with the significand's hidden bit
    lowest &= -lowest
    grain = lowest * 2.0**-52
    grain *= (pattern & 0x7FF << 52).view(F64)  # the power of two below the value
    grain += (x == 0) * GRAIN_OF_ZERO
    return grain if np.max(grain, initial=0.0) < np.inf else np.where(grain < np.inf, grain, 0.0)


def in_float32(value: np.ndarray, low: np.ndarray, high: np.ndarray) -> Bounds:
    """Widens a range for flushing and subnormal rounding, and leaves unjudged what may overflow.

    An infinity that every kernel must give is still judged.
    """
    magnitude = np.abs(value) if low is high is value else np.maximum(np.abs(low), np.abs(high))
    if not np.max(magnitude, initial=0.0) <= LARGEST:
        in_range = (magnitude <= LARGEST) | _is_infinite(low, high)
        low, high = (np.where(in_range, end, np.nan) for end in (low, high))
    return _underflowing(value, low, high, magnitude)


def _is_infinite(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.isinf(low) & (low == high)


def _underflowing(value: np.ndarray, low: np.ndarray, high: np.ndarray, magnitude: np.ndarray) -> Bounds:
    least = magnitude if low is high is value else np.minimum(np.abs(low), np.abs(high))
    if ((least < TINY) & (magnitude > 0)).any():
        low = np.where(np.abs(low) < TINY, np.minimum(low - (low < 0) * 2.0**-149, 0), low)
        high = np.where(np.abs(high) < TINY, np.maximum(high + (high > 0) * 2.0**-149, 0), high)
    return Bounds(value, low, high)


def settle(a: Bounds) -> Bounds:
    """Widens a range by its pending roundings and by the error of its sum."""
    if not a.pending and not a.terms:
        return a
    if a.pending == 1 and not (a.terms and a.terms.reduced):  # one rounding, or none in a wider type
        low, high = (end.astype(F32).astype(F64) for end in (a.low, a.high))
        return in_float32(a.value, np.minimum(a.low, low), np.maximum(a.high, high))
    terms = _terms(a)
    exact = (a.low == a.high) & (terms.peak <= terms.grain * EXACT_UP_TO)
    radius = np.where(exact, 0.0, (terms.growth + a.pending * UNIT) * terms.size)
    radius = np.where(terms.peak <= LARGEST, radius, np.where(_is_infinite(a.low, a.high), 0.0, np.nan))
    return in_float32(a.value, a.low - radius, a.high + radius)


def factor(a: Bounds) -> Bounds:
    """Makes a range ready to be a factor: a sum is settled, and a product's roundings stay pending."""
    return settle(a) if a.terms else a


def add(a: Bounds, b: Bounds) -> Bounds:
    x, y = _terms(a), _terms(b)
    terms = Terms(
        x.size + y.size,
        x.peak + y.peak,
        np.minimum(*(np.where(each.peak == 0, GRAIN_OF_ZERO, each.grain) for each in (x, y))),
        x.growth + y.growth,
        x.reduced or y.reduced,
    )
    pending = a.pending + b.pending + 1
    a, b = (in_float32(each.value, each.low, each.high) for each in (a, b))
    return Bounds(a.value + b.value, a.low + b.low, a.high + b.high, pending, terms)


def negate(a: Bounds) -> Bounds:
    value = -a.value
    low, high = (value, value) if a.is_point else (-a.high, -a.low)
    return Bounds(value, low, high, a.pending, a.terms)


def multiply(a: Bounds, b: Bounds) -> Bounds:
    """Gives a product. A factor of a sum may be applied to its terms, its partial sums or its result."""
    is_square = a is b
    a, b = sorted((a, b), key=lambda each: (not each.terms, not (each.terms and each.terms.reduced)))
    if a.terms and b.terms and not a.terms.reduced:  # nobody multiplies out two short sums
        a = settle(a)
    a, b, terms = _flushable(a), _flushable(factor(b)), None
    if a.terms:
        by = _terms(b)
        terms = replace(
            a.terms, size=a.terms.size * by.size, peak=a.terms.peak * by.peak, grain=a.terms.grain * by.grain
        )
    product = _corners(np.multiply, a, b)
    if is_square and not product.is_point:
        product = replace(product, low=np.maximum(product.low, 0))
    return replace(product, pending=a.pending + b.pending + 1, terms=terms)


def quotient(a: Bounds, b: Bounds) -> Bounds:
    """Gives a quotient that may be a few ulps off, as a product with a reciprocal is."""
    b = settle(b)
    inverse = _corners(np.divide, Bounds.point(np.ones(())), _without_zero(b))
    slack = np.where((b.low == b.high) & (grain_of(b.low) == np.abs(b.low)), 0.0, FEW_ULPS + UNIT)
    low, high = inverse.low - slack * np.abs(inverse.low), inverse.high + slack * np.abs(inverse.high)
    # Only a subnormal scale that a kernel chose has a reciprocal that overflows, and that is no excuse.
    inverse = _underflowing(inverse.value, low, high, inverse.magnitude)
    return replace(multiply(a, inverse), value=a.value / b.value)


def true_quotient(a: Bounds, b: Bounds) -> Bounds:
    """Gives an exact quotient, before its rounding to float32."""
    return _corners(np.divide, settle(a), _without_zero(settle(b)))


def absolute(a: Bounds) -> Bounds:
    a = settle(a)
    if a.is_point:
        return Bounds.point(np.abs(a.value))
    return Bounds(np.abs(a.value), np.maximum(np.maximum(a.low, -a.high), 0), a.magnitude)


def monotone(function: Callable[..., np.ndarray], *operands: Bounds) -> Bounds:
    """Applies an exact function that never falls as an operand rises, or that only moves elements."""
    settled = [settle(each) for each in operands]
    value = function(*(each.value for each in settled))
    if all(each.is_point for each in settled):
        return Bounds.point(value)
    return Bounds(
        value, function(*(each.low for each in settled)), function(*(each.high for each in settled))
    )


def comparison(holds: np.ufunc, a: Bounds, b: Bounds) -> Bounds:
    """Gives 1 or 0 for whether a is above b, and from 0 to 1 where sound kernels may disagree."""
    return monotone(lambda x, y: np.where(np.isnan(x) | np.isnan(y), np.nan, holds(x, -y)), a, negate(b))


def equal(a: Bounds, b: Bounds) -> Bounds:
    return monotone(np.minimum, comparison(np.greater_equal, a, b), comparison(np.greater_equal, b, a))


def where(condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    """Gives a or b by the condition, and the range of both where sound kernels may disagree on it."""
    a, b = settle(a), settle(b)
    yes, no = condition.low == 1, condition.high == 0
    low = np.where(yes, a.low, np.where(no, b.low, np.minimum(a.low, b.low) + 0 * condition.low))
    high = np.where(yes, a.high, np.where(no, b.high, np.maximum(a.high, b.high) + 0 * condition.high))
    return Bounds(np.where(condition.value == 1, a.value, b.value), low, high)


def _flushable(a: Bounds) -> Bounds:
    """Allows for a factor that underflows or overflows before a later one undoes that."""
    if not a.pending:
        return a
    ends = in_float32(a.value, a.low, a.high)
    return replace(a, low=ends.low, high=ends.high)


def _terms(a: Bounds) -> Terms:
    if a.terms:
        return a.terms
    return Terms(a.magnitude, a.magnitude, a.grain)


def _corners(function: np.ufunc, a: Bounds, b: Bounds) -> Bounds:
    """Applies a product or a quotient, whose extremes lie at the ends of its operands."""
    value = function(a.value, b.value)
    if a.is_point and b.is_point:
        return Bounds.point(value)
    ends = [[each.value] if each.is_point else [each.low, each.high] for each in (a, b)]
    corners = [function(x, y) for x in ends[0] for y in ends[1]]
    low, high = np.minimum(*corners[:2]), np.maximum(*corners[:2])
    for corner in corners[2:]:
        low, high = np.minimum(low, corner), np.maximum(high, corner)
    return Bounds(value, low, high)


def _without_zero(b: Bounds) -> Bounds:
    return b.unjudged((b.low <= 0) & (b.high >= 0))
