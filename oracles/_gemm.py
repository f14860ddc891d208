"""FP8-weight matrix products, and the KDA input projection that pads one."""

import numpy as np

from . import _arguments as check
from ._dot import Weights, dot, dot_interval
from ._envelope import Accumulator, Envelope, enclose
from ._formats import BF16


def gemm_row(x: np.ndarray, weight: np.ndarray, scale: np.ndarray, *, fmt: str = "e4m3") -> np.ndarray:
    """bf16(x · dequantᵀ) for a `prepack_row` pair."""
    x = check.array("x", x, ("M", "K"), BF16)
    return dot(x, Weights.row_scaled("weight", weight, scale, x.shape[1], fmt))


def gemm_group64(x: np.ndarray, weight: np.ndarray, scale: np.ndarray, *, fmt: str = "e4m3") -> np.ndarray:
    """bf16(x · dequantᵀ) for a `prepack_group64` pair."""
    x = check.array("x", x, ("M", "K"), BF16)
    return dot(x, Weights.group_scaled("weight", weight, scale, x.shape[1], fmt))


def kda_input(hidden: np.ndarray, weight: np.ndarray, scale: np.ndarray, *, fmt: str = "e4m3") -> np.ndarray:
    """`gemm_group64`, with N padded by zeros to a multiple of 16."""
    hidden = check.array("hidden", hidden, ("M", "K"), BF16)
    return pad_columns(gemm_group64(hidden, weight, scale, fmt=fmt))


def gemm_envelope(x: np.ndarray, weights: Weights, accumulator: Accumulator) -> Envelope:
    return enclose(*dot_interval(x, weights, accumulator))


def pad_columns(y: np.ndarray) -> np.ndarray:
    return np.concatenate([y, np.zeros((len(y), -y.shape[1] % 16), y.dtype)], axis=1)
