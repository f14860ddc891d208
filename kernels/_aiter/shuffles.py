"""Copies FP4 codes and their E8M0 scales into the layouts that AITER's kernels read."""

import torch
from torch import Tensor

SCALE_TILE = (256, 8)  # the rows and columns to whose multiples AITER pads a matrix of scales
_ONE = 127


def padded(matrix: Tensor, rows: int, columns: int, fill: int = 0) -> Tensor:
    """Gives a dense copy whose sides are multiples of these."""
    height, width = matrix.shape
    return torch.nn.functional.pad(matrix, (0, -width % columns, 0, -height % rows), value=fill).contiguous()


def shuffled_weight(packed: Tensor) -> Tensor:
    """Does what AITER's `shuffle_weight` does for tiles of 16 rows by 16 bytes."""
    rows, columns = packed.shape
    return packed.reshape(rows // 16, 16, columns // 16, 16).transpose(1, 2).reshape(rows, columns)


def shuffled_scales(scales: Tensor) -> Tensor:
    """Does what AITER's `e8m0_shuffle` does. The padding, which that leaves unwritten, holds ones."""
    rows, columns = (scales := padded(scales, *SCALE_TILE, _ONE)).shape
    tiles = scales.reshape(rows // 32, 2, 16, columns // 8, 2, 4)
    return tiles.permute(0, 3, 5, 2, 4, 1).reshape(rows, columns)
