"""FP8 encode and decode, by table."""

from functools import cache

import numpy as np

from . import _arguments as check
from ._formats import BF16, F16, F32, F64, Format, get_format
from ._rounding import bits, to_odd_float32

_CHUNK = 1 << 15  # elements whose temporaries stay in the L2 cache


def encode(x: np.ndarray, fmt: str = "e4m3", saturate: bool = True) -> np.ndarray:
    """Gives the uint8 codes nearest to float64, float32, bfloat16 or float16 values, with ties to even.

    With `saturate`, values past the format's range, infinities too, become its largest value. Without,
    they become infinity in E5M2 and NaN in the other formats.
    """
    return encode_as(x, get_format(fmt), saturate)


def encode_as(x: np.ndarray, fmt: Format, saturate: bool = True) -> np.ndarray:
    """Does as `encode` does, for any format of 8 bits or fewer."""
    x = np.asarray(x)
    if x.dtype.kind == "f" and not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder())
    if x.dtype not in (F64, F32, BF16, F16):
        raise ValueError(f"x must be float64, float32, bfloat16 or float16, not {x.dtype}")
    table = _table(fmt, bool(saturate), F16 if x.dtype == F16 else BF16)
    flat = x.reshape(-1)
    codes = np.empty(flat.size, np.uint8)
    for start in range(0, flat.size, _CHUNK):
        part = slice(start, start + _CHUNK)
        table.take(_table_index(flat[part]), out=codes[part], mode="wrap")
    return codes.reshape(x.shape)


def decode(codes: np.ndarray, fmt: str = "e4m3") -> np.ndarray:
    """Gives the exact float32 values of uint8 codes."""
    fp8 = get_format(fmt)
    return np.asarray(fp8.values.astype(F32)[check.codes("codes", codes, fp8)])


def _table_index(x: np.ndarray) -> np.ndarray:
    """Gives the top 16 bits, with the lowest set if any below is. Rounding to FP8 depends on no more."""
    if x.dtype.itemsize == 2:
        return bits(x)
    pattern = bits(to_odd_float32(x) if x.dtype == F64 else x)
    index = pattern & np.uint32(0xFFFF)
    index += np.uint32(0xFFFF)
    index |= pattern
    index >>= np.uint32(16)
    return index


@cache
def _table(fmt: Format, saturate: bool, source: np.dtype) -> np.ndarray:
    """Gives the code of each pattern of a 16-bit float type."""
    patterns = np.arange(1 << 16, dtype=np.uint16)
    with np.errstate(invalid="ignore"):
        magnitude = np.abs(patterns.view(source).astype(F64))
    midpoints = (fmt.magnitudes[:-1] + fmt.magnitudes[1:]) / 2
    below = np.searchsorted(midpoints, magnitude, side="left")
    above = np.searchsorted(midpoints, magnitude, side="right")
    codes = np.where(below % 2, above, below)  # the two differ only on a tie
    if saturate:
        codes = np.minimum(codes, fmt.max_code)
    elif not fmt.has_infinity:
        codes[codes > fmt.max_code] = fmt.nan_code
    codes[np.isnan(magnitude)] = fmt.nan_code
    negative = (patterns >= 0x8000) & (fmt.has_negative_zero | (codes != 0))
    return (codes | negative * fmt.sign).astype(np.uint8)
