"""Where the codes and scales of a block format lie in memory."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from . import _arguments as check
from ._formats import Format


def pack(codes: np.ndarray, fmt: Format) -> np.ndarray:
    """Fills bytes along the last axis from the lowest bit up, so FP4's even element is in the low nibble."""
    return _regroup(codes, fmt.bits, 8)


def unpack(packed: np.ndarray, fmt: Format) -> np.ndarray:
    return _regroup(packed, 8, fmt.bits)


def _regroup(fields: np.ndarray, width: int, new_width: int) -> np.ndarray:
    """Joins fields of one width into words, and cuts those into fields of another."""
    total = math.lcm(width, new_width)
    count, dtype = total // width, np.min_scalar_type((1 << total) - 1)
    length = check.runs(fields.shape[-1], count) * (total // new_width)
    words = reduce(np.bitwise_or, (fields[..., i::count].astype(dtype) << width * i for i in range(count)))
    parts = [(words >> shift & (1 << new_width) - 1).astype(np.uint8) for shift in range(0, total, new_width)]
    return np.stack(parts, axis=-1).reshape(*fields.shape[:-1], length)


@dataclass(frozen=True)
class Swizzle:
    """A layout of scales. Their matrix is padded, each side is split into axes, and those are permuted."""

    name: str
    tile: tuple[int, int]  # each side is padded to a multiple of this
    rows: tuple[int, ...]  # the shape into which the rows are split
    columns: tuple[int, ...]  # the same for the columns
    order: tuple[int, ...]  # of the axes of `rows` and then `columns`, from the slowest to the fastest
    pads_rows: bool = True


SWIZZLES = {
    row.name: row
    for row in (
        Swizzle("nvidia-128x4", (128, 4), (-1, 4, 32), (-1, 4), (0, 3, 2, 1, 4)),
        Swizzle("nvidia-8x4", (8, 4), (-1, 8), (-1, 4), (0, 2, 1, 3)),
        Swizzle("aiter", (256, 8), (-1, 2, 16), (-1, 2, 4), (0, 3, 5, 2, 4, 1)),
        # This is for one expert, whose gate rows come before its up rows.
        Swizzle("aiter-gate-up", (32, 8), (2, -1, 16), (-1, 2, 4), (1, 3, 5, 2, 4, 0), pads_rows=False),
        Swizzle("deepgemm", (4, 4), (-1,), (-1, 4), (1, 0, 2)),
    )
}


def offsets(swizzle: Swizzle, rows: int, columns: int) -> np.ndarray:
    """Gives the byte at which each scale of a matrix lies. The bytes that none takes are padding."""
    if rows % swizzle.tile[0] and not swizzle.pads_rows:
        raise ValueError(f"{swizzle.name} takes a multiple of {swizzle.tile[0]} rows, not {rows}")
    height, width = rows + -rows % swizzle.tile[0], columns + -columns % swizzle.tile[1]
    axes = (*np.empty(height).reshape(swizzle.rows).shape, *np.empty(width).reshape(swizzle.columns).shape)
    places = np.arange(height * width).reshape([axes[each] for each in swizzle.order])
    return places.transpose(np.argsort(swizzle.order)).reshape(height, width)[:rows, :columns]
