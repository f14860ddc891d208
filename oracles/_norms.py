"""RMS norms, with a residual add before them and a quantizer after them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from . import _arguments as check
from ._envelope import TINY
from ._formats import BF16, get_format
from ._microscaling import MXFP4
from ._quantizers import BLOCK, quantized
from ._tape import values as kp
from ._tape.block_formats import to_bytes
from ._tape.oracle import results_of
from ._tape.values import Value

Results = tuple[np.ndarray, ...]
Epilogue = Callable[..., tuple[Value, ...]]  # turns a norm's unrounded values into the results


def norm(epilogue: Epilogue, x: Value, weight: Value, eps: Value) -> tuple[Value, ...]:
    """Gives the epilogue's results for the RMS norm of each row."""
    mean_square = kp.sum(x * x) / x.shape[-1]
    root = kp.sqrt(mean_square + eps)
    normalized = kp.perhaps_bf16(x / root[..., None])
    return epilogue(normalized * weight)


def add_norm(epilogue: Epilogue, x: Value, residual: Value, weight: Value, eps: Value) -> tuple[Value, ...]:
    """Gives the norm's results, and then the new residual. The norm may read that or the unrounded sum."""
    total = x + residual
    return *norm(epilogue, kp.perhaps_bf16(total), weight, eps), kp.bf16(total)


def to_bf16(y: Value) -> tuple[Value, ...]:
    return (kp.bf16(y),)


def to_fp8(run: int | None, y: Value, *, largest: float) -> tuple[Value, ...]:
    """Quantizes with a scale for each `run` of columns, or for each row if that is None."""
    return quantized(kp.perhaps_bf16(y), run, largest, "reciprocal")


def to_mx(dtype: str, y: Value, *, scale_rule: str, ties: str) -> tuple[Value, ...]:
    return kp.quantize_mx(kp.perhaps_bf16(y), dtype, scale_rule, ties=ties)


def rms_norm(x: np.ndarray, weight: np.ndarray, eps: float) -> np.ndarray:
    """Gives bf16(x / sqrt(mean(x²) + eps) × weight), for each row."""
    return _results(to_bf16, x, None, weight, eps)[0]


def add_rms_norm(x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float) -> Results:
    """Gives the norm of the exact x + residual, and that sum in bfloat16."""
    return _results(to_bf16, x, residual, weight, eps)


def rms_norm_fp8_token(
    x: np.ndarray, weight: np.ndarray, eps: float, *, fmt: str = "e4m3", largest: float | None = None
) -> Results:
    """Gives the codes and scales of `quantize_token`, for the unrounded norm."""
    return _fp8_results(None, x, None, weight, eps, fmt, largest)


def add_rms_norm_fp8_token(
    x: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray,
    eps: float,
    *,
    fmt: str = "e4m3",
    largest: float | None = None,
) -> Results:
    """Gives `rms_norm_fp8_token` of the exact x + residual, and that sum in bfloat16."""
    return _fp8_results(None, x, residual, weight, eps, fmt, largest)


def rms_norm_fp8_group128(
    x: np.ndarray, weight: np.ndarray, eps: float, *, fmt: str = "e4m3", largest: float | None = None
) -> Results:
    """Gives the codes and scales of `quantize_group128`, for the unrounded norm."""
    return _fp8_results(BLOCK, x, None, weight, eps, fmt, largest)


def add_rms_norm_fp8_group128(
    x: np.ndarray,
    residual: np.ndarray,
    weight: np.ndarray,
    eps: float,
    *,
    fmt: str = "e4m3",
    largest: float | None = None,
) -> Results:
    """Gives `rms_norm_fp8_group128` of the exact x + residual, and that sum in bfloat16."""
    return _fp8_results(BLOCK, x, residual, weight, eps, fmt, largest)


def rms_norm_mxfp4(x: np.ndarray, weight: np.ndarray, eps: float, *, scale_rule: str = "floor") -> Results:
    """Gives the codes and scales of `quantize_mxfp4`, for the unrounded norm."""
    return _mx_results("fp4", x, None, weight, eps, scale_rule)


def add_rms_norm_mxfp4(
    x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float, *, scale_rule: str = "floor"
) -> Results:
    """Gives `rms_norm_mxfp4` of the exact x + residual, and that sum in bfloat16."""
    return _mx_results("fp4", x, residual, weight, eps, scale_rule)


def rms_norm_mxfp8(x: np.ndarray, weight: np.ndarray, eps: float, *, scale_rule: str = "floor") -> Results:
    """Gives the codes and scales of `quantize_mxfp8`, for the unrounded norm."""
    return _mx_results("fp8", x, None, weight, eps, scale_rule)


def add_rms_norm_mxfp8(
    x: np.ndarray, residual: np.ndarray, weight: np.ndarray, eps: float, *, scale_rule: str = "floor"
) -> Results:
    """Gives `rms_norm_mxfp8` of the exact x + residual, and that sum in bfloat16."""
    return _mx_results("fp8", x, residual, weight, eps, scale_rule)


def _mx_results(
    dtype: str, x: np.ndarray, residual: np.ndarray | None, weight: np.ndarray, eps: float, scale_rule: str
) -> Results:
    epilogue = partial(to_mx, dtype, scale_rule=scale_rule, ties="even")
    return _results(epilogue, x, residual, weight, eps, MXFP4.size)


def _fp8_results(
    run: int | None,
    x: np.ndarray,
    residual: np.ndarray | None,
    weight: np.ndarray,
    eps: float,
    fmt: str,
    largest: float | None,
) -> Results:
    epilogue = partial(to_fp8, run, largest=check.largest(largest, get_format(fmt)))
    return _results(epilogue, x, residual, weight, eps, run or 1, fmt)


def _results(
    epilogue: Epilogue,
    x: np.ndarray,
    residual: np.ndarray | None,
    weight: np.ndarray,
    eps: float,
    run: int = 1,
    fmt: str = "e4m3",
) -> Results:
    x = check.array("x", x, ("M", "K"), BF16)
    check.runs(x.shape[1], run)
    added = {} if residual is None else {"residual": check.array("residual", residual, x.shape, BF16)}
    weight, eps = check.array("weight", weight, x.shape[1:], BF16), check.scalar("eps", eps, least=TINY)
    formula = partial(add_norm if added else norm, epilogue)
    results = results_of(formula, get_format(fmt), None, x=x, **added, weight=weight, eps=eps)
    return tuple(to_bytes(each) if each.itemsize == 1 else each for each in results)
