"""A weight matrix as it is stored, which a product decodes a few rows at a time."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from .._formats import F64, Format
from .._rounding import without_sign
from .bounds import Bounds
from .dtypes import format_of, widen

Places = slice | np.ndarray
_CHUNK = 1 << 16  # weights whose float64 values stay in the L2 cache


@dataclass(frozen=True)
class Packed:
    """An [N, K] matrix of floats or of codes, perhaps with a scale for each equal run of columns."""

    data: np.ndarray
    scale: np.ndarray | None = None  # [N, runs]

    @classmethod
    def in_blocks(cls, codes: np.ndarray, scale: np.ndarray, height: int, width: int) -> "Packed":
        """Gives the matrix whose codes have a scale for each block of this height and width."""
        scale = (scale if scale.itemsize > 2 else widen(scale)).reshape(-1, codes.shape[1] // width)
        return cls(codes, scale if height == 1 else scale[np.arange(len(codes)) // height])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def fmt(self) -> Format | None:
        return format_of(self.data.dtype)

    @property
    def pending(self) -> int:
        """Gives the number of float32 roundings in dequantizing a weight."""
        return int(self.scale is not None)

    def rows(self, rows: Places) -> "Packed":
        return replace(self, data=self.data[rows], scale=None if self.scale is None else self.scale[rows])

    def columns(self, columns: Places = slice(None)) -> Bounds:
        """Gives the exact values of these columns."""
        data = self.data[:, columns] if isinstance(columns, slice) else self.data.take(columns, axis=1)
        values, k = _decoded(data), self.shape[1]
        if self.scale is not None:
            values *= self.scale.take(np.arange(k)[columns] // (k // self.scale.shape[1]), axis=1)
        return Bounds.point(values)

    def largest(self) -> np.ndarray:
        """Gives a bound on each row's magnitudes. For finite codes, it is their format's largest value."""
        if self.fmt:
            most = np.full(len(self.data), self.fmt.max)
        else:
            parts = np.array_split(self.data, min(self.data.size // _CHUNK + 1, len(self.data)))
            most = widen(
                np.concatenate([without_sign(each).max(axis=1) for each in parts]).view(self.data.dtype)
            )
        return most if self.scale is None else most * np.abs(self.scale).max(axis=1)

    def products(self, x: np.ndarray, squares: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Gives x · Wᵀ in float64, and the product of `squares` with the squares of W."""
        (n, k), tokens = self.shape, x.size // self.shape[1]
        sums, second = np.empty((*x.shape[:-1], n)), np.zeros((*x.shape[:-1], n))
        # To scale the sums of the runs saves a pass over the weights, but would hide the NaN of 0 × ∞.
        by_runs = tokens == 1 and self.scale is not None and np.isfinite(self.scale).all()
        step = max(_CHUNK // k, min(tokens, 256))
        for start in range(0, n, step):
            rows = slice(start, start + step)
            values = _decoded(self.data[rows])
            scale = np.ones((len(values), 1)) if self.scale is None else self.scale[rows].astype(F64)
            runs = values.reshape(*scale.shape, -1)
            if self.scale is not None and not by_runs:
                runs *= scale[..., None]
            sums[..., rows] = _by_runs(x, runs, scale) if by_runs else x @ values.T
            if squares is not None:
                values *= values
                second[..., rows] = _by_runs(squares, runs, scale**2) if by_runs else squares @ values.T
        return sums, second


def _by_runs(x: np.ndarray, runs: np.ndarray, scale: np.ndarray) -> np.ndarray:
    return np.vecdot(np.vecdot(runs, x.reshape(runs.shape[1:])), scale)


def _decoded(data: np.ndarray) -> np.ndarray:
    data, fmt = np.ascontiguousarray(data), format_of(data.dtype)
    if fmt is None or data.shape[1] % 2:
        return widen(data)
    return _pair_table(fmt).take(data.view(np.uint16), mode="wrap").view(F64)


@cache
def _pair_table(fmt: Format) -> np.ndarray:
    """Gives the values of two adjacent codes as one 16-byte item, which halves the look-ups."""
    pairs = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
    return fmt.values[pairs].view(np.complex128)
