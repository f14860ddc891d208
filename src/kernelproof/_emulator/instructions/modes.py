"""What the MODE register does to floats."""

import numpy as np

from ..errors import Unsupported
from ..waves import Waves
from .operands import F16, F32

CLAMP_NAN_TO_ZERO, IEEE, SATURATE = 1 << 8, 1 << 9, 1 << 23
INDEXING, SKIPPING = 1 << 27, 1 << 28  # the second is set if any of the waves skips
KNOWN_BITS = 0x3FF | SATURATE
_DEFAULT, _FLOAT_BITS = 0xF0, 0xFF | SATURATE  # round to nearest, and keep subnormals
_TOWARD_ZERO = 3


def flushed(value: np.ndarray, dtype: np.dtype = F32) -> np.ndarray:
    """Turns what is subnormal in that type into a zero of the same sign."""
    tiny = np.abs(value) < np.finfo(dtype).smallest_normal
    return np.where(tiny, value * 0, value) if tiny.any() else value


def float_input(waves: Waves, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return value if waves.mode >> (4 if dtype == F32 else 6) & 1 else flushed(value, dtype)


def float_result(waves: Waves, value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds a result to its type. Only one that is still wider can be rounded toward zero."""
    rounded, mode = value.astype(dtype, copy=False), waves.mode
    if mode & _FLOAT_BITS == _DEFAULT:
        return rounded
    fields = mode if dtype == F32 else mode >> 2
    if fields & 3 == _TOWARD_ZERO and value.itemsize > dtype.itemsize:
        rounded = toward_zero(value, dtype)
    elif fields & 3:
        raise Unsupported(f"rounding mode {fields & 3} for {dtype}")
    if dtype == F16 and mode & SATURATE:
        rounded = saturated(value, np.finfo(F16).max).astype(F16) if not fields & 3 else rounded
    return flushed_result(waves, rounded)


def keeps_subnormals(waves: Waves, dtype: np.dtype) -> bool:
    """Says whether results of this type may be subnormal."""
    return bool(waves.mode >> (5 if dtype == F32 else 7) & 1)


def flushed_result(waves: Waves, value: np.ndarray) -> np.ndarray:
    return value if keeps_subnormals(waves, value.dtype) else flushed(value, value.dtype)


def toward_zero(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    rounded = value.astype(dtype)
    return np.where(np.abs(rounded) > np.abs(value), np.nextafter(rounded, dtype.type(0)), rounded)


def saturated(value: np.ndarray, largest: float | np.floating) -> np.ndarray:
    """Clamps finite values, and leaves infinities."""
    return np.where(np.isinf(value), value, np.clip(value, -largest, largest))


def clamped(waves: Waves, value: np.ndarray) -> np.ndarray:
    """Applies the `clamp` modifier of a float instruction."""
    value = np.clip(value, 0, 1) + 0
    return np.nan_to_num(value) if waves.mode & CLAMP_NAN_TO_ZERO else value
