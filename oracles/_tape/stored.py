"""Shortcuts that do a step in the dtype of its first input, so that a quantizer needs no float64.

Each takes a `StepContext`, that array and the ranges of the other inputs. It gives None unless every sound
kernel has the same result, and the step's rule then applies.
"""

from typing import Any

import ml_dtypes
import numpy as np

from .._formats import F32
from .._rounding import bits, without_sign
from .bounds import Bounds
from .dtypes import is_fp8, narrow, widen


def absolute(at: Any, x: np.ndarray) -> np.ndarray | None:
    return None if is_fp8(x.dtype) or has_subnormals(x) else without_sign(x).view(x.dtype)


def largest(at: Any, x: np.ndarray) -> np.ndarray | None:
    found = np.maximum.reduceat(x.astype(F32).ravel(), np.arange(0, x.size, x.shape[-1])).astype(x.dtype)
    return None if is_fp8(x.dtype) or has_subnormals(found) else found.reshape(at.step.shape)


def divide(at: Any, x: np.ndarray, divisor: Bounds) -> np.ndarray | None:
    single = divisor.value.astype(F32)
    if at.step.detail or is_fp8(x.dtype) or divisor.pending or (single != divisor.value).any():
        return None
    quotients = x.astype(F32) / single
    if not at.bounded:
        return quotients
    is_plain = np.isfinite(quotients).all() and not has_subnormals(x) and not has_subnormals(quotients)
    return quotients if divisor.is_point and is_plain else None


def rounded(at: Any, x: np.ndarray) -> np.ndarray | None:
    """Converts to or from FP8 by table."""
    dtype, most = at.step.dtype, at.step.detail
    if is_fp8(x.dtype):
        every_value = widen(np.arange(256, dtype=np.uint8).view(x.dtype))
        return every_value.astype(F32)[bits(x)] if dtype == F32 else None
    if not (is_fp8(dtype) and most):
        return None
    return narrow(x.astype(F32).clip(-most, most) if most < float(ml_dtypes.finfo(dtype).max) else x, dtype)


def has_subnormals(x: np.ndarray) -> bool:
    below = without_sign(x)
    below -= 1  # which takes a zero to the top
    return bool(below.min() < (1 << ml_dtypes.finfo(x.dtype).nmant) - 1)
