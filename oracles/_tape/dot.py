"""The product x · Wᵀ of two ranges, and its exact rounding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._envelope import ACCUMULATORS, EXACT, TINY, UNIT, Accumulator
from .._exact_sum import sums_rounded_to_odd
from .._rounding import undecided
from .bounds import EXACT_UP_TO, GRAIN_OF_ZERO, Bounds, Terms, factor, grain_of, in_float32
from .packed import Packed, Places

_CHUNK = 1 << 18  # weights that are multiplied at once
_PACKED_CHUNK = 1 << 22  # the same for packed weights, of which only a part is decoded at a time
_SAMPLE = 32  # columns that mostly suffice to show that a sum is inexact
_CODES = 2.0**18  # a product of two FP8 codes may follow a flushed product of their scales
_DEVIATIONS = 6  # standard deviations that are allowed for errors that add up at random


@dataclass(frozen=True)
class DotFreedoms:
    """What a kernel may do in one product, beyond what its contract's accumulator allows."""

    accumulator: Accumulator | None = None  # in place of the contract's
    # Its factors follow roundings that may be skipped, whose errors add up as a random walk does.
    scattered: bool = False
    weights: np.dtype | None = None  # x holds a softmax's weights, which may be rounded to this dtype
    rounds: np.dtype | None = None  # both factors may be rounded to this dtype first
    prescale: float | None = None  # x is multiplied by this, and is then certainly rounded to `rounds`


@dataclass(frozen=True)
class _ComputedWeights:
    """Weights that are a range in float64, with the methods by which a product reads `Packed` ones."""

    whole: Bounds

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.value.shape

    @property
    def pending(self) -> int:
        return self.whole.pending

    def rows(self, rows: Places) -> "_ComputedWeights":
        return _ComputedWeights(_part(self.whole, (..., rows, slice(None))))

    def columns(self, columns: Places = slice(None)) -> Bounds:
        return _part(self.whole, (..., columns))

    def largest(self) -> np.ndarray:
        return self.whole.magnitude.max(axis=-1)

    def products(self, x: np.ndarray, squares: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        sums = x @ self.whole.value.mT
        return sums, np.zeros(sums.shape) if squares is None else squares @ (self.whole.magnitude**2).mT


_Matrix = Packed | _ComputedWeights


def dot(
    x: Bounds,
    w: Bounds | Packed,
    accumulator: Accumulator,
    scattered: bool = False,
    pieces: Bounds | None = None,
) -> Bounds:
    """Gives x · wᵀ for [..., M, K] and [..., N, K]. A kernel's x lies within one of the `pieces`, if any."""
    x, matrix = factor(x), w if isinstance(w, Packed) else _ComputedWeights(factor(w))
    left, (n, k) = _LeftFactor(x, accumulator, scattered, pieces and factor(pieces)), matrix.shape[-2:]
    at_once = _PACKED_CHUNK if isinstance(w, Packed) and 16 * len(left.open) <= k else _CHUNK
    step = max(at_once // k, min(x.value.shape[-2], 256))
    parts = (left.times(matrix.rows(slice(start, start + step))) for start in range(0, n, step))
    value, low, high, *terms = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
    if accumulator is EXACT:
        return in_float32(value, low, high)
    size, peak, grain = terms
    growth = accumulator.relative_error(left.count)
    error = np.where(peak <= grain * 2.0**52, 0.0, (k + 4) * 2.0**-51 * peak)
    redo = partial(_exactly, x.value, matrix, value, error)
    return Bounds(value, low, high, x.pending + matrix.pending, Terms(size, peak, grain, growth, True), redo)


def exact_dot(x: Bounds, w: Bounds | Packed) -> Bounds:
    """Gives the product's value with no range, which saves the pass for the norms of the terms."""
    matrix, k = w if isinstance(w, Packed) else _ComputedWeights(w), x.value.shape[-1]
    value = matrix.products(x.value)[0]
    peak = np.abs(x.value).sum(axis=-1, keepdims=True) * matrix.largest()[..., None, :]
    value += 0.0  # an exact zero is positive
    redo = partial(_exactly, x.value, matrix, value, (k + 4) * 2.0**-51 * peak)
    return replace(Bounds.point(value), exactly=redo)


def total(x: Bounds, accumulator: Accumulator, scattered: bool = False) -> Bounds:
    """Gives the sum of the last axis. A probe's promise of exact sums holds for matrix products alone."""
    x, shape = factor(x), x.value.shape
    rows = [each.reshape(-1, shape[-1]) for each in (x.value, x.low, x.high)]
    flat = Bounds.point(rows[0]) if x.is_point else Bounds(rows[0], rows[1], rows[2])
    accumulator = ACCUMULATORS["float32"] if accumulator is EXACT else accumulator
    sums = dot(flat, Bounds.point(np.ones((1, shape[-1]))), accumulator, scattered)
    t = sums.terms
    assert t
    growth = np.fmax(t.growth, _drift(rows[0]) / t.size)
    value, low, high, size, peak, grain, growth = (
        np.reshape(each, shape[:-1])
        for each in (sums.value, sums.low, sums.high, t.size, t.peak, t.grain, growth)
    )
    return Bounds(value, low, high, x.pending, Terms(size, peak, grain, growth, True))


def running_totals(x: Bounds, accumulator: Accumulator) -> Bounds:
    """Gives the cumulative sums of the last axis. Each has the error of the largest partial sum so far."""
    x = factor(x)
    value, low, high = (each.cumsum(axis=-1) for each in (x.value, x.low, x.high))
    peak = x.magnitude.cumsum(axis=-1)
    size = np.maximum.accumulate(np.abs(value), axis=-1) + np.sqrt((x.magnitude**2).cumsum(axis=-1))
    growth = accumulator.relative_error(np.arange(1, value.shape[-1] + 1))
    grain = np.minimum.accumulate(x.grain, axis=-1)
    return Bounds(value, low, high, x.pending, Terms(size, peak, grain, growth, True))


def _drift(terms: np.ndarray) -> np.ndarray:
    """Gives the error of a float32 chain whose terms all lose their low bits the same way.

    They do if they are equal, or if an outlier absorbs them. The loss is computed for each of the sum's top
    binades, and six deviations of chance are added.
    """
    count = np.count_nonzero(terms, axis=-1, keepdims=True)
    top = np.ldexp(UNIT, np.frexp(terms.sum(axis=-1, keepdims=True))[1])
    lost = (terms - np.rint(terms / ulp) * ulp for ulp in (top, top / 2, top / 4, top / 8))
    drift = sum(np.abs(each.sum(axis=-1, keepdims=True)) for each in lost)
    return drift + _DEVIATIONS * top * np.sqrt(count / 12)


def _exactly(
    x: np.ndarray,
    w: _Matrix,
    sums: np.ndarray,
    error: np.ndarray,
    rounded: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Gives the float64 sums, and redoes exactly those whose float64 error could change this rounding."""
    doubtful = (
        undecided(rounded(sums - error), rounded(sums + error)) & np.isfinite(error + sums) & (error > 0)
    )
    if not len(redo := np.argwhere(doubtful)):
        return sums
    used = _columns_with(x != 0)
    x = np.broadcast_to(x[..., used], (*sums.shape[:-1], len(used)))
    value, step = sums.copy(), max(_CHUNK // w.shape[-1], 1)
    for start in range(0, len(redo), step):
        *batch, row, column = redo[start : start + step].T
        if isinstance(w, Packed):
            right = w.rows(column).columns(used).value
        else:
            right = np.broadcast_to(w.whole.value, sums.shape[:-2] + w.shape[-2:])[*batch, column][:, used]
        products = [a * b for a in _halves(x[*batch, row]) for b in _halves(right)]
        value[*batch, row, column] = sums_rounded_to_odd(np.concatenate(products, axis=1))
    return value


class _LeftFactor:
    """The x of a product, with all that is worked out once for every chunk of the weights."""

    def __init__(self, x: Bounds, accumulator: Accumulator, scattered: bool, pieces: Bounds | None) -> None:
        self.x, self.magnitude, self.accumulator, self.scattered = x, x.magnitude, accumulator, scattered
        self.squares = self.magnitude**2
        self.count = np.count_nonzero(self.magnitude, axis=-1, keepdims=True)
        self.most, self.used = self.magnitude.max(axis=-1, keepdims=True), _columns_with(self.magnitude != 0)
        # A tiny x, or its sum with codes, may be flushed before it meets the largest weight or scale.
        self.is_tiny = ((self.magnitude > 0) & (self.magnitude < 2.0**-90)).any(axis=-1, keepdims=True)
        self.sample = self.used[:: len(self.used) // _SAMPLE + 1]
        self.sample_grain = _grain(_part(x, (..., self.sample)))
        # The columns in which a kernel's x may differ from the value, and how far it may in each piece.
        self.open = _columns_with(
            np.array([False]) if x.is_point else (x.low != x.value) | (x.high != x.value)
        )
        ends = _part(pieces or _part(x, (None,)), (..., self.open))
        self.shifts = (ends.low + ends.high) / 2 - x.value[..., self.open]
        self.radii = (ends.high - ends.low) / 2

    def times(self, w: _Matrix) -> tuple[np.ndarray, ...]:
        """Gives the value and the ends of x · wᵀ, and then its `Terms`, unless the sums are exact."""
        value, squares = w.products(self.x.value, None if self.accumulator is EXACT else self.squares)
        value += 0.0  # an exact zero is positive
        centre, spread = self._range(w, value)
        if self.accumulator is EXACT:
            return value, centre - spread, centre + spread
        norm = np.sqrt(squares)
        peak, grain, finest = np.sqrt(self.count) * norm, np.zeros(value.shape), np.zeros(())
        fitting = 2 * EXACT_UP_TO * _grain(w.columns(self.sample)).mT
        if (norm <= fitting * self.sample_grain).any() and (norm <= fitting * self.grain).any():
            sizes, finest = self._sizes_and_grains(w)
            peak, grain = (sizes + np.abs(centre) + spread) / 2, self.grain * finest
            if self.accumulator.bits < 24 and (peak > grain * 2.0**self.accumulator.bits).any():
                grain *= self._runs_fit(w)
        largest = self.is_tiny * w.largest()[..., None, :] if self.is_tiny.any() else 0
        flushed = self.count * TINY * _CODES * (2 + self.most + largest)
        may_flush = (np.minimum(grain, finest) < 2.0**-100) | (peak > grain * EXACT_UP_TO)
        spread = spread + flushed * ((norm > 0) & may_flush)
        return value, centre - spread, centre + spread, np.abs(centre) + spread + norm, peak, grain

    @cached_property
    def grain(self) -> np.ndarray:
        return _grain(self.x)

    def _range(self, w: _Matrix, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives the middle and the radius of the exact sums of all sound operands."""
        if (isinstance(w, _ComputedWeights) and not w.whole.is_point) or (self.scattered and len(self.open)):
            x, right = self.x, w.columns()
            spread = ((x.high - x.low) / 2) @ right.magnitude.mT + self.magnitude @ (
                (right.high - right.low) / 2
            ).mT
            if self.scattered:
                spread = np.minimum(spread, _random_walk(x, right) + _random_walk(right, x).mT)
            return ((x.low + x.high) / 2) @ ((right.low + right.high) / 2).mT, spread
        if not len(self.open):
            return value, np.zeros(())
        near = w.columns(self.open).value.mT
        sizes, low, high = np.abs(near), np.array(np.inf), np.array(-np.inf)
        for shifts, radii in zip(self.shifts, self.radii, strict=True):
            shift, radius = shifts @ near, radii @ sizes
            low, high = np.minimum(low, shift - radius), np.maximum(high, shift + radius)
        return value + (low + high) / 2, (high - low) / 2

    def _sizes_and_grains(self, w: _Matrix) -> tuple[np.ndarray, np.ndarray]:
        """Gives the sums of the terms' magnitudes, and the grain of the weights that meet some x."""
        step, left, sizes, grains = _CHUNK // (len(self.used) + 1) + 1, self.magnitude[..., self.used], [], []
        for start in range(0, w.shape[-2], step):
            right = w.rows(slice(start, start + step)).columns(self.used)
            sizes.append(left @ right.magnitude.mT)
            grains.append(_grain(right).mT)
        return np.concatenate(sizes, axis=-1), np.concatenate(grains, axis=-1)

    def _runs_fit(self, w: _Matrix) -> np.ndarray:
        """Says whether a narrow accumulator sums each run exactly. Any run lies within two aligned ones."""
        k = w.shape[-1]
        run, fits = self.accumulator.run or k, np.array(True)
        for start in range(0, max(k - run, 1), run):
            columns = slice(start, start + 2 * run)
            left, right = _part(self.x, (..., columns)), w.columns(columns)
            peak = (np.abs(left.value) @ np.abs(right.value).mT + np.abs(left.value @ right.value.mT)) / 2
            fits = fits & (peak <= _grain(left) * _grain(right).mT * 2.0**self.accumulator.bits)
            if not fits.any():
                break
        return fits


def _random_walk(a: Bounds, b: Bounds) -> np.ndarray:
    """Gives how far the width of a can move a · bᵀ: at random, and by a factor or offset that all share."""
    radius = (a.high - a.low) / 2
    chance = _DEVIATIONS * np.sqrt(radius**2 @ (b.magnitude**2).mT)
    return chance + np.maximum(np.abs(np.copysign(radius, a.value) @ b.value.mT), np.abs(radius @ b.value.mT))


def _part(a: Bounds, key: tuple[Any, ...]) -> Bounds:
    return Bounds.point(a.value[key]) if a.is_point else Bounds(a.value[key], a.low[key], a.high[key])


def _columns_with(marks: np.ndarray) -> np.ndarray:
    return np.flatnonzero(marks.reshape(-1, marks.shape[-1]).any(axis=0))


def _grain(a: Bounds) -> np.ndarray:
    """Gives the lowest set bit in each row, or 0 if the row has an element that is not certain."""
    grains = grain_of(a.low) if a.is_point else a.grain
    return grains.min(axis=-1, keepdims=True, initial=GRAIN_OF_ZERO)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives two parts of 26 bits each, whose products are exact."""
    shifted = x * (2.0**27 + 1)
    upper = shifted - (shifted - x)
    return upper, x - upper
