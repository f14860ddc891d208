"""Matrix products of FP8 activations and FP8 weights."""

import numpy as np

from . import _arguments as check
from ._dot import Weights, dot
from ._formats import F32, F64, Format, get_format
from ._prepack import BLOCK, block_count
from ._rounding import bits


def gemm_w8a8(
    x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray, *, fmt: str = "e4m3"
) -> np.ndarray:
    """bf16(dequant(x) · dequant(weight)ᵀ), with scales [M] for the tokens and [N] for the channels."""
    row = get_format(fmt)
    x = check.codes("x", x, row, ("M", "K"))
    weight = check.codes("weight", weight, row, ("N", x.shape[1]))
    x_scale = check.array("x_scale", x_scale, (len(x),), F32)
    weight_scale = check.array("weight_scale", weight_scale, (len(weight),), F32)
    return _product(x, weight, x_scale[:, None], weight_scale[:, None], row)


def gemm_w8a8_block(
    x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray, *, fmt: str = "e4m3"
) -> np.ndarray:
    """The same, with scales [M, K / 128] for the tokens and [⌈N / 128⌉, K / 128] for the weights."""
    row = get_format(fmt)
    x = check.codes("x", x, row, ("M", "K"))
    weight = check.codes("weight", weight, row, ("N", x.shape[1]))
    n, blocks = len(weight), block_count(x.shape[1])
    x_scale = check.array("x_scale", x_scale, (len(x), blocks), F32)
    weight_scale = check.array("weight_scale", weight_scale, (-(-n // BLOCK), blocks), F32)
    return _product(x, weight, x_scale, weight_scale.repeat(BLOCK, axis=0)[:n], row)


def _product(
    x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray, fmt: Format
) -> np.ndarray:
    """Two dequantized values have 56 bits between them. So x comes in two parts, and each term is exact."""
    with np.errstate(invalid="ignore"):
        values = Weights(x, x_scale, fmt).dequantized(slice(None))
        upper = (bits(values) >> np.uint64(32) << np.uint64(32)).view(F64)
        lower = values - upper
        # Halves where there is no lower part, since a zero would turn an infinite weight into NaN.
        parts = [np.where(np.abs(lower) > 0, part, values / 2) for part in (upper, lower)]
    return dot(np.hstack(parts), Weights(np.tile(weight, 2), np.tile(weight_scale, 2), fmt))
