"""The exact product x · Wᵀ, rounded once to bfloat16, and the interval of its sound float32 sums."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from . import _arguments as check
from ._envelope import EXACT, TINY, Accumulator
from ._exact_sum import sums_rounded_to_odd
from ._formats import BF16, F32, F64, Format, get_format
from ._rounding import round_to, undecided

GROUP = 64
_CHUNK = 1 << 16  # weights whose float64 values stay in the L2 cache


@dataclass(frozen=True)
class Weights:
    """An [N, K] matrix: bfloat16 values, or FP8 codes with a float32 scale for each run of columns."""

    data: np.ndarray
    scale: np.ndarray  # [N, groups], all ones for bfloat16
    fmt: Format | None

    @classmethod
    def plain(cls, name: str, weight: np.ndarray, k: int) -> "Weights":
        weight = check.array(name, weight, ("N", k), BF16)
        return cls(weight, np.ones((len(weight), 1), F32), None)

    @classmethod
    def row_scaled(cls, name: str, weight: np.ndarray, scale: np.ndarray, k: int, fmt: str) -> "Weights":
        row = get_format(fmt)
        weight = check.codes(name, weight, row, ("N", k))
        scale = check.array(name.replace("weight", "scale"), scale, (len(weight),), F32)
        return cls(weight, scale[:, None], row)

    @classmethod
    def group_scaled(cls, name: str, weight: np.ndarray, scale: np.ndarray, k: int, fmt: str) -> "Weights":
        row = get_format(fmt)
        weight = check.codes(name, weight, row, ("N", k))
        return cls(weight, check.array("scale", scale, (len(weight), group_count(k)), F32), row)

    def unscaled(self, rows: slice | np.ndarray) -> np.ndarray:
        """Float64 [rows, groups, columns of a group]."""
        data = np.ascontiguousarray(self.data[rows])
        if self.fmt is None:
            values = data.astype(F64)
        elif data.shape[1] % 2:
            values = self.fmt.values.take(data)
        else:
            values = _pair_table(self.fmt).take(data.view(np.uint16), mode="wrap").view(F64)
        return values.reshape(len(data), self.scale.shape[1], -1)

    def dequantized(self, rows: slice | np.ndarray) -> np.ndarray:
        """Float64 [rows, K], exact."""
        values = self.unscaled(rows)
        values *= self.scale[rows, :, None].astype(F64)
        return values.reshape(len(values), -1)

    def columns(self, columns: np.ndarray) -> np.ndarray:
        """Float64 [N, columns], exact."""
        data = self.data[:, columns]
        values = data.astype(F64) if self.fmt is None else self.fmt.values[data]
        return values * self.scale[:, columns // (self.data.shape[1] // self.scale.shape[1])]


def group_count(k: int) -> int:
    if k % GROUP:
        raise ValueError(f"K must be a multiple of {GROUP}, not {k}")
    return k // GROUP


def dot(x: np.ndarray, weights: Weights) -> np.ndarray:
    """bf16(x · Wᵀ) for bfloat16 x."""
    with np.errstate(invalid="ignore", over="ignore"):
        wide = x.astype(F64)
        sums, norms = _sweep(wide, weights, with_norms=weights.fmt is None)
        return _round(wide, weights, sums, norms)


def dot_interval(
    x: np.ndarray, weights: Weights, accumulator: Accumulator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """bf16(x · Wᵀ), and the float64 ends of the interval in which a sound kernel's sum lies."""
    with np.errstate(invalid="ignore", over="ignore"):
        wide = x.astype(F64)
        sums, norms = _sweep(wide, weights, with_norms=True)
        assert norms is not None
        terms = np.count_nonzero(wide, axis=1)[:, None]
        radius = accumulator.radius(terms, sums, norms) + _flushable(wide, weights, terms) * (norms > 0)
        # Sums that are exact in float32 are so in float64, ties included.
        value = round_to(sums + 0.0, BF16) if accumulator is EXACT else _round(wide, weights, sums, norms)
        return value, sums - radius, sums + radius


def float64_sums(x: np.ndarray, weights: Weights) -> np.ndarray:
    """x · Wᵀ for float64 x, as float64 arithmetic gives it."""
    return _sweep(x, weights, with_norms=False)[0]


@cache
def _pair_table(fmt: Format) -> np.ndarray:
    """The values of two adjacent codes as one 16-byte item, which halves the look-ups."""
    pairs = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
    return fmt.values[pairs].view(np.complex128)


def _sweep(x: np.ndarray, weights: Weights, with_norms: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """One pass over the weights for the float64 sums and, if wanted, the 2-norms of their terms."""
    (m, k), (n, groups) = x.shape, weights.scale.shape
    sums, squares = np.empty((m, n)), np.empty((m, n))
    x_squared = x * x
    step = max(_CHUNK // k, min(m, 256))
    # Scaling the sums of the groups saves a pass over the weights, but would hide the NaN of 0 × ∞.
    scale_sums = m == 1 and np.isfinite(weights.scale).all()
    for start in range(0, n, step):
        rows = slice(start, start + step)
        if scale_sums:
            values, scale = weights.unscaled(rows), weights.scale[rows].astype(F64)
            sums[0, rows] = np.vecdot(np.vecdot(values, x.reshape(groups, -1)), scale)
            if with_norms:
                values *= values
                squares[0, rows] = np.vecdot(np.vecdot(values, x_squared.reshape(groups, -1)), scale * scale)
        else:
            values = weights.dequantized(rows)
            sums[:, rows] = x @ values.T
            if with_norms:
                values *= values
                squares[:, rows] = x_squared @ values.T
    return sums, np.sqrt(squares) if with_norms else None


def _round(x: np.ndarray, weights: Weights, sums: np.ndarray, norms: np.ndarray | None) -> np.ndarray:
    """Round the float64 sums, and redo exactly those whose error bound reaches a rounding boundary."""
    m, k = x.shape
    if norms is not None:
        absolute = np.sqrt(k) * norms
    else:
        assert weights.fmt is not None
        by_group = np.abs(x).reshape(m, weights.scale.shape[1], -1).sum(axis=2)
        absolute = weights.fmt.max * (by_group @ np.abs(weights.scale).T)
    error = (k + 4) * 2.0**-52 * absolute  # twice the worst case of any order, given Σ|x·w| ≤ absolute
    result = round_to(sums + 0.0, BF16)
    redo = undecided(round_to(sums - error, BF16), round_to(sums + error, BF16))
    redo &= np.isfinite(sums) & (error > 0)
    step = max(_CHUNK // k, 1)
    for token in np.flatnonzero(redo.any(axis=1)):
        outputs, used = np.flatnonzero(redo[token]), np.flatnonzero(x[token])
        for start in range(0, len(outputs), step):
            rows = outputs[start : start + step]
            terms = weights.dequantized(rows).take(used, axis=1) * x[token, used]  # at most 36 bits each
            result[token, rows] = round_to(sums_rounded_to_odd(terms), BF16)
    return result


def _flushable(x: np.ndarray, weights: Weights, terms: np.ndarray) -> np.ndarray:
    """A bound on what a sum loses when subnormal operands, products and partial sums are flushed."""
    largest_code = weights.fmt.max if weights.fmt else 1.0
    # Sums of codes times x, which a scale multiplies later, are subnormal only where some x is nearly so.
    unscaled = ((x != 0) & (np.abs(x) < 2.0**-100)).any(axis=1, keepdims=True)
    other_factors = 3 + np.abs(x).max(axis=1)[:, None] + unscaled * np.abs(weights.scale).max(axis=1)
    lost = terms * TINY * largest_code * other_factors
    subnormal = np.where(np.abs(x) < TINY, np.abs(x), 0.0)
    columns = np.flatnonzero(subnormal.any(axis=0))
    return lost + subnormal[:, columns] @ np.abs(weights.columns(columns)).T
