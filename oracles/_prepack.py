"""Quantizing bfloat16 weights and activations to FP8 codes with float32 scales."""

import numpy as np

from . import _arguments as check
from ._codec import encode
from ._dot import GROUP, group_count
from ._envelope import FEW_ULPS, UNIT, Envelope
from ._formats import BF16, F32, F64, get_format
from ._rounding import bits
from ._scales import free_ends, with_floor

BLOCK = 128
_CHUNK = 1 << 16


def prepack_row(weight: np.ndarray, *, fmt: str = "e4m3") -> tuple[np.ndarray, np.ndarray]:
    """Codes [N, K] and scales [N]: `scale = amax / largest` (1 for a zero row), `codes = fp8(w / scale)`."""
    weight = check.array("weight", weight, ("N", "K"), BF16)
    scale = _scale(_amax(weight, weight.shape[1]), fmt)
    return codes_for(weight, scale, fmt), scale[:, 0]


def prepack_group64(weight: np.ndarray, *, fmt: str = "e4m3") -> tuple[np.ndarray, np.ndarray]:
    """Codes [N, K] and scales [N, K / 64], as `prepack_row` gives them for each run of 64 columns."""
    weight = check.array("weight", weight, ("N", "K"), BF16)
    group_count(weight.shape[1])
    scale = _scale(_amax(weight, GROUP), fmt)
    return codes_for(weight, scale, fmt), scale


def quantize_token(
    x: np.ndarray, *, fmt: str = "e4m3", largest: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`prepack_row`, with `largest` in place of the format's largest value, for scale and saturation."""
    x = check.array("x", x, ("M", "K"), BF16)
    codes, scale = _quantize(x, _amax(x, x.shape[1]), fmt, largest)
    return codes, scale[:, 0]


def quantize_group128(
    x: np.ndarray, *, fmt: str = "e4m3", largest: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Codes [M, K] and scales [M, K / 128], as `quantize_token` gives them for each run of 128 columns."""
    x = check.array("x", x, ("M", "K"), BF16)
    block_count(x.shape[1])
    return _quantize(x, _amax(x, BLOCK), fmt, largest)


def quantize_tensor(
    x: np.ndarray, *, fmt: str = "e4m3", largest: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Codes [M, K] and one scale [1], as `quantize_token` gives them for all of x in one row."""
    x = check.array("x", x, ("M", "K"), BF16)
    codes, scale = _quantize(x, np.full((len(x), 1), _amax(x, x.shape[1]).max()), fmt, largest)
    return codes, scale[0].copy()


def block_count(k: int) -> int:
    if k % BLOCK:
        raise ValueError(f"K must be a multiple of {BLOCK}, not {k}")
    return k // BLOCK


def codes_for(
    weight: np.ndarray, scale: np.ndarray, fmt: str, stretch: float = 1.0, largest: float | None = None
) -> np.ndarray:
    """fp8(w / scale) by float32 division, for scales [N, groups]. `stretch` models an inexact quotient."""
    codes = np.empty(weight.shape, np.uint8)
    step = max(_CHUNK // weight.shape[1], 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            values = weight[rows].astype(F32).reshape(*scale[rows].shape, -1)
            values /= scale[rows, :, None]
            if stretch != 1:
                values *= F32.type(stretch)
            if largest:
                values.clip(-largest, largest, out=values)
            codes[rows] = encode(values, fmt).reshape(len(values), -1)
    return codes


def scale_envelope(
    weight: np.ndarray, group: int, fmt: str, approximate: bool, floor: float = 0.0
) -> Envelope:
    """Scales [N, groups]: the quotient, or the product with the reciprocal, at most one ulp from it.

    With `approximate`, the division may be a few ulps off. `floor` is a contract's floor under amax.
    """
    amax, largest = _amax(weight, group), get_format(fmt).max
    scale = _scale(amax, fmt)
    wide = scale.astype(F64)
    if approximate:
        low, high = wide * (1 - FEW_ULPS), wide * (1 + FEW_ULPS)
    else:
        product = amax * (F32.type(1) / F32.type(largest))
        low, high = np.minimum(wide, product), np.maximum(wide, product)
    if floor:
        high = np.maximum(high, with_floor(amax.astype(F64), floor) / largest)
    free, least, most = free_ends(amax.astype(F64), wide, F32)
    return Envelope(scale, np.where(free, least, low).astype(F32), np.where(free, most, high).astype(F32))


def flushable_codes(codes: Envelope, weight: np.ndarray, fmt: str) -> Envelope:
    """The codes of a kernel that may also read a subnormal weight as a zero of its sign."""
    subnormal, negative = is_subnormal(weight), bits(weight) >= 0x8000
    low = np.where(subnormal & ~negative, np.uint8(0), codes.low)
    high = np.where(subnormal & negative, np.uint8(0x80 * get_format(fmt).has_negative_zero), codes.high)
    return Envelope(codes.value, low, high)


def is_subnormal(weight: np.ndarray) -> np.ndarray:
    return (bits(weight) & np.uint16(0x7FFF)) - np.uint16(1) < 0x7F


def reciprocal_codes_envelope(weight: np.ndarray, scale: np.ndarray, fmt: str) -> Envelope:
    """The codes of a kernel that multiplies by an approximate 1 / scale."""
    slack = FEW_ULPS + 4 * UNIT
    small, large = (codes_for(weight, scale, fmt, 1 + sign * slack) for sign in (-1, 1))
    negative = bits(weight) >= 0x8000
    return Envelope(
        codes_for(weight, scale, fmt), np.where(negative, large, small), np.where(negative, small, large)
    )


def _quantize(
    x: np.ndarray, amax: np.ndarray, fmt: str, largest: float | None
) -> tuple[np.ndarray, np.ndarray]:
    if largest is not None and largest not in get_format(fmt).magnitudes[1:-1]:
        raise ValueError(f"largest must be a positive value of {fmt.upper()}, not {largest!r}")
    scale = _scale(amax, fmt, largest)
    return codes_for(x, scale, fmt, largest=largest), scale


def _amax(weight: np.ndarray, group: int) -> np.ndarray:
    """Float32 [N, groups]. Magnitudes order as their bit patterns do, with NaN on top."""
    n, k = weight.shape
    amax = np.empty((n, k // group), np.uint16)
    step = max(4 * _CHUNK // k, 1)
    for start in range(0, n, step):
        magnitude = bits(weight[start : start + step]) & np.uint16(0x7FFF)
        amax[start : start + step] = np.maximum.reduceat(magnitude, np.arange(0, k, group), axis=1)
    return amax.view(BF16).astype(F32)


def _scale(amax: np.ndarray, fmt: str, largest: float | None = None) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.where(amax > 0, amax / F32.type(largest or get_format(fmt).max), F32.type(1))
