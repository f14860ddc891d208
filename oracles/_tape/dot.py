"""The product x · Wᵀ of two ranges, and its exact rounding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from .._envelope import TINY, Accumulator
from .._exact_sum import sums_rounded_to_odd
from .._rounding import undecided
from .bounds import EXACT_UP_TO, Bounds, Terms, factor, grain_of

_CHUNK = 1 << 18
_SAMPLE = 32  # columns that mostly suffice to show that a sum is inexact
_CODES = 2.0**18  # a product of two FP8 codes may follow a flushed product of their scales
_DEVIATIONS = 6


@dataclass(frozen=True)
class Summing:
    """The freedoms of one product beyond its contract's."""

    accumulator: Accumulator | None = None
    # Its factors follow roundings that may be skipped, whose errors add up as a random walk does.
    scattered: bool = False
    weights: np.dtype | None = None  # x holds a softmax's weights, which may be rounded to this dtype


def dot(x: Bounds, w: Bounds, accumulator: Accumulator, scattered: bool = False) -> Bounds:
    """For x of [..., M, K] and w of [..., N, K]."""
    x, w = factor(x), factor(w)
    n, k = w.value.shape[-2:]
    step = max(_CHUNK // k, min(x.value.shape[-2], 256))
    rows = [(..., slice(start, start + step), slice(None)) for start in range(0, n, step)]
    pieces = [
        Bounds.point(w.value[r]) if w.is_point else Bounds(w.value[r], w.low[r], w.high[r]) for r in rows
    ]
    left = _Left(x, accumulator, scattered)
    value, low, high, size, peak, grain = (
        np.concatenate(each, axis=-1) for each in zip(*map(left.times, pieces), strict=True)
    )
    growth = accumulator.radius(left.count, np.ones(()), np.zeros(()))
    sums = Bounds(value, low, high, x.pending + w.pending, Terms(size, peak, grain, growth, True))
    return replace(sums, exactly=partial(exactly, x.value, w.value, sums))


def total(x: Bounds, accumulator: Accumulator) -> Bounds:
    """The sum of the last axis."""
    x, shape = factor(x), x.value.shape
    rows = [each.reshape(-1, shape[-1]) for each in (x.value, x.low, x.high)]
    flat = Bounds.point(rows[0]) if x.is_point else Bounds(rows[0], rows[1], rows[2])
    sums = dot(flat, Bounds.point(np.ones((1, shape[-1]))), accumulator)
    t = sums.terms
    assert t
    value, low, high, size, peak, grain, growth = (
        np.reshape(each, shape[:-1])
        for each in (sums.value, sums.low, sums.high, t.size, t.peak, t.grain, t.growth)
    )
    return Bounds(value, low, high, x.pending, Terms(size, peak, grain, growth, True))


def exactly(
    x: np.ndarray, w: np.ndarray, sums: Bounds, rounded: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The float64 sums, with those redone whose own error reaches a boundary of this rounding."""
    assert sums.terms
    k, terms = x.shape[-1], sums.terms
    error = np.where(terms.peak <= terms.grain * 2.0**52, 0.0, (k + 4) * 2.0**-51 * terms.peak)
    redo = np.argwhere(
        undecided(rounded(sums.value - error), rounded(sums.value + error)) & np.isfinite(error)
    )
    x, w = (np.broadcast_to(each, sums.value.shape[:-2] + each.shape[-2:]) for each in (x, w))
    value, step = sums.value.copy(), max(_CHUNK // k, 1)
    for start in range(0, len(redo), step):
        *batch, row, column = redo[start : start + step].T
        products = [a * b for a in _halves(x[*batch, row]) for b in _halves(w[*batch, column])]
        value[*batch, row, column] = sums_rounded_to_odd(np.concatenate(products, axis=1))
    return value


class _Left:
    """What every chunk of the weights needs of x."""

    def __init__(self, x: Bounds, accumulator: Accumulator, scattered: bool) -> None:
        self.x, self.magnitude, self.accumulator, self.scattered = x, x.magnitude, accumulator, scattered
        self.squares = self.magnitude**2
        self.count = np.count_nonzero(self.magnitude, axis=-1, keepdims=True)
        self.grain, self.most = _grain(x, slice(None)), self.magnitude.max(axis=-1, keepdims=True)

    def times(self, w: Bounds) -> tuple[np.ndarray, ...]:
        x, magnitude = self.x, w.magnitude
        value = x.value @ w.value.mT
        norm = np.sqrt(self.squares @ (magnitude * magnitude).mT)
        centre, spread = value, np.zeros(())
        if not (x.is_point and w.is_point):
            centre = ((x.low + x.high) / 2) @ ((w.low + w.high) / 2).mT
            spread = (((x.high - x.low) / 2) @ magnitude.mT) + self.magnitude @ ((w.high - w.low) / 2).mT
            if self.scattered:
                spread = np.minimum(spread, _random_walk(x, w) + _random_walk(w, x).mT)
        peak, grain = np.sqrt(self.count) * norm, np.zeros(value.shape)
        if (norm <= 2 * EXACT_UP_TO * self.grain * _grain(w, slice(_SAMPLE)).mT).any():
            peak = (self.magnitude @ magnitude.mT + np.abs(centre) + spread) / 2
            grain = self.grain * _grain(w, slice(None)).mT
            if self.accumulator.bits < 24 and (peak > grain * 2.0**self.accumulator.bits).any():
                grain *= self._runs_fit(w)
        flushed = self.count * TINY * _CODES * (2 + self.most + magnitude.max(axis=-1)[..., None, :])
        spread = spread + flushed * ((norm > 0) & ((grain < 2.0**-100) | (peak > grain * EXACT_UP_TO)))
        return value, centre - spread, centre + spread, np.abs(centre) + spread + norm, peak, grain

    def _runs_fit(self, w: Bounds) -> np.ndarray:
        """Whether a narrow accumulator sums each run exactly. Any run lies within two aligned ones."""
        k = w.value.shape[-1]
        run, fits = self.accumulator.run or k, np.array(True)
        for start in range(0, max(k - run, 1), run):
            columns = slice(start, start + 2 * run)
            left, right = self.x.value[..., columns], w.value[..., columns].mT
            peak = (np.abs(left) @ np.abs(right) + np.abs(left @ right)) / 2
            fits = fits & (
                peak <= _grain(self.x, columns) * _grain(w, columns).mT * 2.0**self.accumulator.bits
            )
        return fits


def _random_walk(a: Bounds, b: Bounds) -> np.ndarray:
    """Gives what the width of a adds to a · bᵀ: by chance, or by a factor or offset that all terms share."""
    radius = (a.high - a.low) / 2
    chance = _DEVIATIONS * np.sqrt(radius**2 @ (b.magnitude**2).mT)
    return chance + np.maximum(np.abs(np.copysign(radius, a.value) @ b.value.mT), np.abs(radius @ b.value.mT))


def _grain(a: Bounds, columns: slice) -> np.ndarray:
    low, high = a.low[..., columns], a.high[..., columns]
    return np.where(low == high, grain_of(low), 0.0).min(axis=-1, keepdims=True)


def _halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two parts of 26 bits each, whose products are exact."""
    shifted = x * (2.0**27 + 1)
    upper = shifted - (shifted - x)
    return upper, x - upper
