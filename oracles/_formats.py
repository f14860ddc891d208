"""The float formats of 8 bits and fewer, as rows of data."""

from dataclasses import dataclass
from functools import cached_property

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)


@dataclass(frozen=True)
class Format:
    """A float format with a sign bit, whose codes are held one to a byte."""

    name: str
    dtype: np.dtype  # only labels codes; its casts are never used
    mantissa_bits: int
    bias: int
    max_code: int  # of the largest finite value
    nan_code: int
    has_infinity: bool  # the code after max_code
    has_negative_zero: bool
    sign: int = 0x80  # the bit that holds it

    @cached_property
    def magnitudes(self) -> np.ndarray:
        """Gives the values of codes 0 to max_code + 1, reading that last one as an ordinary number."""
        exponent, mantissa = np.divmod(np.arange(self.max_code + 2), 1 << self.mantissa_bits)
        significand = mantissa + np.where(exponent > 0, 1 << self.mantissa_bits, 0)
        return np.ldexp(significand.astype(F64), np.maximum(exponent, 1) - self.bias - self.mantissa_bits)

    @property
    def bits(self) -> int:
        return self.sign.bit_length()

    @property
    def emax(self) -> int:
        """Gives the exponent of the largest finite value."""
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def max(self) -> float:
        return float(self.magnitudes[self.max_code])

    @cached_property
    def values(self) -> np.ndarray:
        """Gives the float64 value of each of the 256 bytes."""
        half = np.full(self.sign, np.nan)
        half[: self.max_code + 1] = self.magnitudes[:-1]
        if self.has_infinity:
            half[self.max_code + 1] = np.inf
        values = np.resize([half, -half], 256)
        if not self.has_negative_zero:
            values[0x80] = np.nan
        values.flags.writeable = False
        return values


@dataclass(frozen=True)
class PowersOfTwo:
    """A format with no sign, mantissa or zero."""

    name: str
    dtype: np.dtype
    bias: int
    nan_code: int  # the last

    @cached_property
    def values(self) -> np.ndarray:
        """Gives the float64 value of each code."""
        values = np.append(np.ldexp(1.0, np.arange(self.nan_code) - self.bias), np.nan)
        values.flags.writeable = False
        return values


FORMATS = {
    row.name: row
    for row in (
        Format("e4m3", np.dtype(ml_dtypes.float8_e4m3fn), 3, 7, 0x7E, 0x7F, False, True),
        Format("e4m3fnuz", np.dtype(ml_dtypes.float8_e4m3fnuz), 3, 8, 0x7F, 0x80, False, False),
        Format("e5m2", np.dtype(ml_dtypes.float8_e5m2), 2, 15, 0x7B, 0x7E, True, True),
    )
}


# The elements of block formats. No contract has one as its FP8 format, and a NaN becomes zero.
E2M1 = Format("e2m1", np.dtype(ml_dtypes.float4_e2m1fn), 1, 1, 0x7, 0x0, False, True, sign=0x8)
E2M3 = Format("e2m3", np.dtype(ml_dtypes.float6_e2m3fn), 3, 1, 0x1F, 0x0, False, True, sign=0x20)
E3M2 = Format("e3m2", np.dtype(ml_dtypes.float6_e3m2fn), 2, 3, 0x1F, 0x0, False, True, sign=0x20)
# The scales of the MX formats.
E8M0 = PowersOfTwo("e8m0", np.dtype(ml_dtypes.float8_e8m0fnu), 127, 0xFF)


def get_format(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"unknown FP8 format {name!r}; the formats are {', '.join(FORMATS)}")
    return FORMATS[name]
