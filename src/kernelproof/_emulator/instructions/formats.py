"""The narrow float formats, by the names that instructions give them."""

from functools import cache

import ml_dtypes
import numpy as np

from .operands import F16, F32, U16, U32

_TYPES = {
    "gfx942": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "gfx950": {
        "fp8": ml_dtypes.float8_e4m3fn,
        "bf8": ml_dtypes.float8_e5m2,
        "fp6": ml_dtypes.float6_e2m3fn,
        "bf6": ml_dtypes.float6_e3m2fn,
        "fp4": ml_dtypes.float4_e2m1fn,
    },
}


def narrow_format(architecture: str, name: str) -> np.dtype:
    return np.dtype(_TYPES[architecture][name])


@cache
def values_of(dtype: np.dtype) -> np.ndarray:
    """Gives the value of each code, as float32."""
    return np.arange(1 << code_width(dtype), dtype=np.uint8).view(dtype).astype(F32)


@cache
def code_width(dtype: np.dtype) -> int:
    return int(ml_dtypes.finfo(dtype).bits)


def unpacked(items: np.ndarray, width: int) -> np.ndarray:
    """Splits the bits along the last axis into codes of up to 8 bits, the lowest first."""
    data = items.view(np.uint8)
    if width == 8:
        return data
    starts = np.arange(0, 8 * data.shape[-1], width, dtype=U16)
    first, last = (data.take(each // 8, axis=-1) for each in (starts, starts + width - 1))
    return ((last.astype(U16) << 8 | first) >> starts % 8 & (1 << width) - 1).astype(np.uint8)


def packed(codes: np.ndarray, width: int) -> np.ndarray:
    """Joins the codes along the last axis into dwords, the first lowest."""
    bits = np.unpackbits(codes[..., None], axis=-1, count=width, bitorder="little")
    return np.packbits(bits.reshape(*codes.shape[:-1], -1), axis=-1, bitorder="little").view(U32)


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
