"""Vector arithmetic on floats."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from ..waves import Waves
from . import modes
from .division import exponent_field
from .fused import fma16, fma32, fma64
from .operands import F16, F32, F64
from .vector import WithWaves, rows


def is_signalling(value: np.ndarray) -> np.ndarray:
    return np.isnan(value) & (_bits(value) & _quiet_bit(value) == 0)


def _bits(value: np.ndarray) -> np.ndarray:
    return value.view(f"u{value.itemsize}")


def _quiet_bit(value: np.ndarray) -> int:
    return 1 << np.finfo(value.dtype).nmant - 1


def _greater(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Gives the maximum, which is NaN if either value is, and +0 for zeros of both signs."""
    most = np.maximum(a, b)
    return most if most.all() else np.where(a == b, (_bits(a) & _bits(b)).view(a.dtype), most)


def _lesser(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    lower = np.minimum(a, b)
    return lower if lower.all() else np.where(a == b, (_bits(a) | _bits(b)).view(a.dtype), lower)


def greatest(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return _greater(_greater(a, b), c)


def least(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return _lesser(_lesser(a, b), c)


def _ignoring_nan(pick: Callable[..., np.ndarray], waves: Waves, *values: np.ndarray) -> np.ndarray:
    """Gives the minimum or maximum of the values that are not NaN. In IEEE mode a signalling NaN wins."""
    a, *others = values
    for b in others:
        picked = pick(a, b)
        if np.isnan(picked).any():
            picked = np.where(np.isnan(a), b, np.where(np.isnan(b), a, picked))
            for each in (b, a) if waves.mode & modes.IEEE else ():
                picked = np.where(is_signalling(each), (_bits(each) | _quiet_bit(each)).view(a.dtype), picked)
        a = picked
    return a


_MAX, _MIN = WithWaves(partial(_ignoring_nan, _greater)), WithWaves(partial(_ignoring_nan, _lesser))


@WithWaves
def _median(waves: Waves, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    median = _greater(_lesser(a, b), _lesser(_greater(a, b), c))
    has_nan = np.isnan(median)
    return np.where(has_nan, _MIN(waves, a, b, c), median) if has_nan.any() else median


@WithWaves
def _half_product(waves: Waves, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Multiplies halves. An MI350X flushes a product that would be subnormal if rounded to all 11 bits."""
    product = a * b
    if modes.keeps_subnormals(waves, F16):
        return product
    return np.where(np.abs(product) < 2.0**-14 - 2.0**-26, product * 0, product)


def _ldexp(value: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    return np.ldexp(value, exponent)


def _fraction(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.minimum(value - np.floor(value), 1 - np.finfo(dtype).epsneg)


def _approximation(name: str, function: Callable[[np.ndarray], np.ndarray]) -> WithWaves:
    """Gives an approximate function, which rounds to the nearest or is as far off as hardware may be."""
    dtype, is_periodic = {"16": F16, "32": F32, "64": F64}[name[-2:]], name in ("v_sin_f32", "v_cos_f32")
    flushes = dtype == F32 and not is_periodic  # whatever the mode

    def approximate(waves: Waves, value: np.ndarray) -> np.ndarray:
        exact = function((modes.flushed(value) if flushes else value).astype(F64, copy=False))
        result = exact.astype(dtype)
        if waves.batch.rounding.takes_other(name):
            other = _coarse(result) if dtype == F64 else _farther(result, exact, 6 if is_periodic else 1)
            # A compiled division is right only if a fraction of all ones has the nearest reciprocal.
            is_fixed = name.startswith("v_rcp") and (_bits(value) + 1) % (2 * _quiet_bit(value)) == 0
            result = np.where(is_fixed, result, other)
        return modes.flushed(result) if flushes else result

    return WithWaves(approximate)


def _farther(nearest: np.ndarray, exact: np.ndarray, steps: int) -> np.ndarray:
    """Steps past the exact value. The manual promises one ULP, but a sine was seen to be five off."""
    farther, toward = nearest, np.copysign(np.inf, exact - nearest).astype(nearest.dtype)
    for _ in range(steps):
        farther = np.nextafter(farther, toward)
    return np.where((nearest != exact) & (nearest != 0) & np.isfinite(farther - nearest), farther, nearest)


def _coarse(value: np.ndarray) -> np.ndarray:
    """Keeps 24 bits of a float64's fraction, since the manual promises no more."""
    is_normal = np.isfinite(value) & (np.abs(value) >= np.finfo(F64).smallest_normal)
    return np.where(is_normal, (_bits(value) >> 28 << 28).view(F64), value)


def _sine(turns: np.ndarray) -> np.ndarray:
    halves = np.rint(2 * turns)
    sine = np.sin(np.pi * (2 * turns - halves))
    return np.where(turns == 0, turns, np.where(halves % 2 == 0, sine, -sine) + 0)


@cache
def _bits_of_two_over_pi() -> np.ndarray:
    """Gives, for each shift, the next 53 of the 1,201 bits that hardware has."""
    one = 1 << 1300
    pi = sum(  # by Machin's formula
        weight * (-1) ** k * (one // ((2 * k + 1) * x ** (2 * k + 1)))
        for weight, x in ((16, 5), (-4, 239))
        for k in range(300)
    )
    digits = (one << 1202) // pi
    return np.array([(digits << shift >> 1201 - 53) % (1 << 53) for shift in range(1202)], F64)


def _segment_of_two_over_pi(angle: np.ndarray, segment: np.ndarray) -> np.ndarray:
    """Gives 53 bits of 2/π, after those whose product with the angle is a whole number of turns."""
    exponent = exponent_field(angle)
    shift = 53 * (segment & 31) + np.maximum(exponent - 1077, 0)
    return np.ldexp(_bits_of_two_over_pi().take(shift, mode="clip"), 128 * (exponent >= 1968) - 53 - shift)


def _approximations(types: str, **functions: Callable[[np.ndarray], np.ndarray]) -> None:
    for name, function in functions.items():
        rows(types, saturates=False, keeps_half=False, **{name: _approximation(name, function)})


def _reciprocal_root(value: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(value)


rows(
    "f32 <- f32 f32",
    v_add_f32=np.add,
    v_sub_f32=np.subtract,
    v_subrev_f32=lambda a, b: b - a,
    v_mul_f32=np.multiply,
    v_mul_legacy_f32=lambda a, b: np.where((a == 0) | (b == 0), 0, a * b),
    v_max_f32=_MAX,
    v_min_f32=_MIN,
)
rows(
    "f32 <- f32 f32 f32",
    v_fma_f32=fma32,
    v_fmac_f32=fma32,
    v_fmaak_f32=fma32,
    v_fmamk_f32=fma32,
    v_max3_f32=_MAX,
    v_min3_f32=_MIN,
    v_med3_f32=_median,
    v_maximum3_f32=greatest,
    v_minimum3_f32=least,
)
rows(
    "f32 <- f32",
    v_trunc_f32=np.trunc,
    v_floor_f32=np.floor,
    v_ceil_f32=np.ceil,
    v_rndne_f32=np.rint,
    v_fract_f32=partial(_fraction, dtype=F32),
    v_frexp_mant_f32=lambda a: np.frexp(a)[0],
)
rows("f32 <- f32 i32", v_ldexp_f32=_ldexp)
rows("i32 <- f32", v_frexp_exp_i32_f32=lambda a: np.frexp(a)[1] * np.isfinite(a))
_approximations(
    "f32 <- f32",
    v_rcp_f32=np.reciprocal,
    v_rcp_iflag_f32=np.reciprocal,
    v_rsq_f32=_reciprocal_root,
    v_sqrt_f32=np.sqrt,
    v_exp_f32=np.exp2,
    v_log_f32=np.log2,
    v_sin_f32=_sine,
    v_cos_f32=lambda turns: _sine(turns % 1 + 0.25),
)

rows(
    "f16 <- f16 f16",
    v_add_f16=np.add,
    v_sub_f16=np.subtract,
    v_subrev_f16=lambda a, b: b - a,
    v_mul_f16=_half_product,
    v_max_f16=_MAX,
    v_min_f16=_MIN,
)
rows(
    "f16 <- f16 f16 f16",
    keeps_half=True,
    v_fma_f16=fma16,
    v_max3_f16=_MAX,
    v_min3_f16=_MIN,
    v_med3_f16=_median,
)
rows("f16 <- f16 f16 f16", v_fma_legacy_f16=fma16)
rows(
    "f16 <- f16",
    v_trunc_f16=np.trunc,
    v_floor_f16=np.floor,
    v_ceil_f16=np.ceil,
    v_rndne_f16=np.rint,
    v_fract_f16=partial(_fraction, dtype=F16),
    v_frexp_mant_f16=lambda a: np.frexp(a)[0],
)
rows("f16 <- f16 i16", v_ldexp_f16=_ldexp)
rows("i16 <- f16", v_frexp_exp_i16_f16=lambda a: np.frexp(a)[1] * np.isfinite(a))
_approximations(
    "f16 <- f16",
    v_rcp_f16=np.reciprocal,
    v_rsq_f16=_reciprocal_root,
    v_sqrt_f16=np.sqrt,
    v_exp_f16=np.exp2,
    v_log_f16=np.log2,
)

rows("f64 <- f64 f64", v_add_f64=np.add, v_mul_f64=np.multiply, v_max_f64=_MAX, v_min_f64=_MIN)
rows("f64 <- f64 f64 f64", v_fma_f64=fma64, v_fmac_f64=fma64)
rows(
    "f64 <- f64",
    v_trunc_f64=np.trunc,
    v_floor_f64=np.floor,
    v_ceil_f64=np.ceil,
    v_rndne_f64=np.rint,
    v_fract_f64=partial(_fraction, dtype=F64),
    v_frexp_mant_f64=lambda a: np.frexp(a)[0],
)
rows("f64 <- f64 i32", v_ldexp_f64=_ldexp, v_trig_preop_f64=_segment_of_two_over_pi)
rows("i32 <- f64", v_frexp_exp_i32_f64=lambda a: np.frexp(a)[1] * np.isfinite(a))
_approximations("f64 <- f64", v_rcp_f64=np.reciprocal, v_rsq_f64=_reciprocal_root, v_sqrt_f64=np.sqrt)
