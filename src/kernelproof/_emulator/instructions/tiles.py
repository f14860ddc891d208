"""Skipping the padding of tiles in a matrix product. Kernels pad with zeros, or by repeating rows.

The factors are [k, row, matrix] and [k, column, matrix], and the accumulator is [row, column, matrix].
"""

from collections.abc import Callable

import numpy as np

from .operands import U32

Multiply = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_SUMS_AT_ONCE = 1 << 14  # so that the work stays in the cache
_FEW_PRODUCTS = 1 << 16  # these take less time than a search for repeats
_AXES = ((2, 2, 2), (1, None, 0), (None, 1, 1))  # of the matrices, rows and columns in the three operands


def multiply_tiles(multiply: Multiply, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Gives `multiply(a, b, c)`, which it calls on the parts that matter."""
    result = c + 0  # which is all that padding with zeros comes to
    rows, columns, matrices = _unpadded(a, b, c)
    if len(matrices):
        is_whole = len(rows) * len(columns) * len(matrices) == c.size
        chosen = np.s_[:] if is_whole else np.ix_(rows, columns, matrices)
        if not is_whole:
            a, b = a[:, rows[:, None], matrices], b[:, columns[:, None], matrices]
        result[chosen] = _without_repeats(multiply, [a, b, result[chosen]])
    return result


def _unpadded(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the rows, columns and matrices that have a product other than zero."""
    rows, columns = (np.asarray(each.any(axis=0)) for each in (a, b))
    if (rows.all() and columns.all()) or not all(np.isfinite(each).all() for each in (a, b, c)):
        return np.arange(c.shape[0]), np.arange(c.shape[1]), np.arange(c.shape[2])
    matrices = np.flatnonzero(rows.any(axis=0) & columns.any(axis=0))
    return np.flatnonzero(rows.any(axis=1)), np.flatnonzero(columns.any(axis=1)), matrices


def _without_repeats(multiply: Multiply, operands: list[np.ndarray]) -> np.ndarray:
    expansions = []
    for axes in _AXES:
        if len(operands[0]) * operands[2].size > _FEW_PRODUCTS and (found := _repeats(operands, axes)):
            kept, originals = found
            operands = [
                x if axis is None else _take(x, kept, axis) for x, axis in zip(operands, axes, strict=True)
            ]
            expansions.append((originals, axes[2]))
    rows, columns, matrices = operands[2].shape
    count = max(_SUMS_AT_ONCE // (rows * columns), 1)
    parts = [
        multiply(*(x[..., first : first + count] for x in operands)) for first in range(0, matrices, count)
    ]
    result = np.concatenate(parts, axis=2)
    for originals, axis in reversed(expansions):
        result = result.take(originals, axis)
    return result


def _repeats(
    operands: list[np.ndarray], axes: tuple[int | None, ...]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Gives the indices of the distinct slices along an axis, and for every slice which of them it equals."""
    bits = [
        np.moveaxis(x.view(U32), axis, 0) for x, axis in zip(operands, axes, strict=True) if axis is not None
    ]
    checksums = sum(x.sum(axis=(1, 2), dtype=np.uint64) for x in bits)
    _, kept, originals = np.unique(checksums, return_index=True, return_inverse=True)
    if len(kept) < len(originals) and all(np.array_equal(x, x[kept[originals]]) for x in bits):
        return kept, originals
    return None


def _take(operand: np.ndarray, places: np.ndarray, axis: int) -> np.ndarray:
    return operand[(slice(None),) * axis + (places,)]  # `take` would first copy a transposed operand
