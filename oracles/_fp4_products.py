"""The products of two FP4 matrices: their formulas, and the oracles that call those on arrays."""

import numpy as np

from . import _arguments as check
from ._envelope import TINY
from ._formats import BF16, E2M1, FORMATS
from ._microscaling import MXFP4, NVFP4, BlockFormat
from ._tape import values as kp
from ._tape.block_formats import from_bytes
from ._tape.oracle import results_of
from ._tape.values import Value

K_TILE = 256  # a kernel that splits K does so between tiles of this many columns


def mxfp4(
    x: Value, weight: Value, x_scale: Value, weight_scale: Value, *, variant: str | None = None
) -> Value:
    """Gives the product. Under `bf16-splits`, the splits of K may be rounded and added up in bfloat16."""
    x, weight = kp.dequantize(x, x_scale), kp.dequantize(weight, weight_scale)
    if variant != "bf16-splits":
        return kp.bf16(kp.dot(x, weight))
    parts = kp.dot(_in_tiles(x), _in_tiles(weight)).transpose(0, 1).transpose(1, 2)
    return kp.bf16(kp.atomic_sum(kp.bf16(parts, optional=True), BF16))


def _in_tiles(matrix: Value) -> Value:
    """Gives a matrix as [tiles of K, rows, K_TILE], padded with zeros."""
    rows, k = matrix.shape
    return kp.pad(matrix, k + -k % K_TILE).reshape(rows, -1, K_TILE).transpose(0, 1)


def nvfp4(x: Value, weight: Value, x_scale: Value, weight_scale: Value, alpha: Value) -> Value:
    x, weight = kp.dequantize(x, x_scale), kp.dequantize(weight, weight_scale)
    # A kernel may apply alpha anywhere. It goes into x here, so that the sum itself is rounded, and exactly.
    return kp.bf16(kp.dot(x * alpha, weight))


def gemm_mxfp4(
    x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray
) -> np.ndarray:
    """Gives bf16(dequant(x) · dequant(weight)ᵀ), for packed codes and an E8M0 scale for each 32."""
    operands = _checked(MXFP4, x, weight, x_scale, weight_scale)
    return results_of(mxfp4, FORMATS["e4m3"], _scale_blocks(MXFP4), **operands)[0]


def gemm_nvfp4(
    x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray, alpha: float
) -> np.ndarray:
    """Gives bf16(alpha × dequant(x) · dequant(weight)ᵀ), for packed codes and an E4M3 scale for each 16."""
    operands = _checked(NVFP4, x, weight, x_scale, weight_scale)
    alpha = check.scalar("alpha", alpha, least=TINY)
    return results_of(nvfp4, FORMATS["e4m3"], _scale_blocks(NVFP4), **operands, alpha=alpha)[0]


def _scale_blocks(fmt: BlockFormat) -> dict[str, kp.Block]:
    return dict.fromkeys(("x_scale", "weight_scale"), (1, fmt.size))


def _checked(
    fmt: BlockFormat, x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray
) -> dict[str, np.ndarray]:
    """Gives the operands unpacked, each in its own dtype."""
    byte = np.dtype(np.uint8)
    weight = check.array("weight", weight, ("N", "K/2"), byte)
    x = check.array("x", x, ("M", weight.shape[1]), byte)
    blocks, dtype = check.runs(2 * weight.shape[1], fmt.size), fmt.scale.dtype
    return {
        "x": from_bytes(x, E2M1.dtype),
        "weight": from_bytes(weight, E2M1.dtype),
        "x_scale": check.array("x_scale", x_scale, (len(x), blocks), byte, dtype).view(dtype),
        "weight_scale": check.array("weight_scale", weight_scale, (len(weight), blocks), byte, dtype).view(
            dtype
        ),
    }
