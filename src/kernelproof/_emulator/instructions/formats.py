"""The narrow float formats, by the names that instructions give them."""

from functools import cache

import ml_dtypes
import numpy as np

from .operands import F16, F32, U16, U32

_TYPES = {
    "gfx942": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "gfx950": {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
}


def byte_format(architecture: str, name: str) -> np.dtype:
    return np.dtype(_TYPES[architecture][name])


@cache
def values_of(dtype: np.dtype) -> np.ndarray:
    """Gives the value of each byte, as float32."""
    return np.arange(256, dtype=np.uint8).view(dtype).astype(F32)


def halves(name: str, bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives the two bf16 or f16 values of a dword as float32, the low one first."""
    if name == "bf16":
        return (bits << 16).view(F32), (bits & 0xFFFF_0000).view(F32)
    return bits.astype(U16).view(F16).astype(F32), (bits >> 16).astype(U16).view(F16).astype(F32)


def half_bits(name: str, value: np.ndarray) -> np.ndarray:
    """Rounds float32 to the nearest bf16 or f16, and gives that in the low bits of a dword."""
    if name == "f16":
        return value.astype(F16).view(U16).astype(U32)
    bits = value.view(U32)
    rounded = bits >> 16
    rounded &= 1
    rounded += bits
    rounded += 0x7FFF
    rounded >>= 16
    is_nan = np.isnan(value)
    return np.where(is_nan, bits >> 16 | 0x40, rounded) if is_nan.any() else rounded
