"""Quantizing bfloat16 weights and activations to FP8 codes with float32 scales."""

from functools import partial

import numpy as np

from . import _arguments as check
from ._formats import BF16, get_format
from ._tape import values as kp
from ._tape.oracle import results_of
from ._tape.values import Value

GROUP, BLOCK = 64, 128  # columns that share a scale: of packed weights, and of W8A8 operands
Pair = tuple[np.ndarray, np.ndarray]


def quantized(x: Value, run: int | None, largest: float, variant: str | None = None) -> tuple[Value, Value]:
    """Gives the codes of activations and their scales. With any variant, the division is approximate."""
    groups = _in_runs(x, run)
    amax = kp.max(abs(groups))
    if variant == "floored":
        scale = kp.f32(kp.maximum(amax, 1e-10) / largest)
    else:
        scale = kp.f32(kp.where(amax > 0, amax / largest, 1))
    quotient = groups / scale[..., None] if variant else kp.divide(groups, scale[..., None])
    return kp.fp8(quotient, largest).reshape(*x.shape), scale


def packed(weight: Value, run: int | None, largest: float, approximate: bool) -> tuple[Value, Value]:
    """Gives the codes of weights and their scales, which have less freedom than those of activations."""
    groups, loose = _in_runs(weight, run), int(approximate)
    amax = kp.max(abs(groups))
    share = kp.divide(amax, largest, or_reciprocal=not loose, ulps=4 * loose)
    scale = kp.f32(kp.where(amax > 0, share, 1))
    quotient = kp.divide(groups, scale[..., None], ulps=6 * loose)
    return kp.fp8(quotient).reshape(*weight.shape), scale


def _in_runs(x: Value, run: int | None) -> Value:
    """Gives the runs of columns that share a scale. A `run` of None is a row, and one of 0 is all of x."""
    return x if run is None else x.reshape(x.shape[0], -1, run) if run else x.reshape(1, -1)


def prepack_row(weight: np.ndarray, *, fmt: str = "e4m3") -> Pair:
    """Gives codes [N, K] = fp8(w / scale), and scales [N] = amax / largest, or 1 for a row of zeros."""
    return _quantize(check.array("weight", weight, ("N", "K"), BF16), None, fmt)


def prepack_group64(weight: np.ndarray, *, fmt: str = "e4m3") -> Pair:
    """Gives codes [N, K] and scales [N, K / 64], as `prepack_row` gives them for each run of 64 columns."""
    return _quantize(check.array("weight", weight, ("N", "K"), BF16), GROUP, fmt)


def quantize_token(x: np.ndarray, *, fmt: str = "e4m3", largest: float | None = None) -> Pair:
    """Does as `prepack_row` does, with `largest` in place of the format's largest value."""
    return _quantize(check.array("x", x, ("M", "K"), BF16), None, fmt, largest)


def quantize_group128(x: np.ndarray, *, fmt: str = "e4m3", largest: float | None = None) -> Pair:
    """Gives codes [M, K] and scales [M, K / 128], as `quantize_token` does for each run of 128 columns."""
    return _quantize(check.array("x", x, ("M", "K"), BF16), BLOCK, fmt, largest)


def quantize_tensor(x: np.ndarray, *, fmt: str = "e4m3", largest: float | None = None) -> Pair:
    """Gives codes [M, K] and one scale [1], as `quantize_token` does for all of x in one row."""
    return _quantize(check.array("x", x, ("M", "K"), BF16), 0, fmt, largest)


def _quantize(x: np.ndarray, run: int | None, fmt: str, largest: float | None = None) -> Pair:
    fp8 = get_format(fmt)
    check.runs(x.shape[1], run or 1)
    codes, scale = results_of(partial(quantized, run=run, largest=check.largest(largest, fp8)), fp8, x=x)
    return codes.view(np.uint8), scale
