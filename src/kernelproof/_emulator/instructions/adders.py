"""How the matrix and dot instructions add their products.

The adder of CDNA3 was probed on hardware by Xie and others (MMA-Sim). It aligns a pass of products to the
largest exponent among them, cuts each to 24 bits, and joins the sum with the accumulator, rounding down.
Operands are float64 arrays with the products of a sum along their first axis.
"""

import numpy as np

from .operands import F32, F64, I64

_EXPONENT = 0x7FF << 52
_TINY = 2.0**-900  # stands for the unit of a sum of zeros
_LEAST_FLOAT32 = 2.0**-126


def power_below(value: np.ndarray, least: float) -> np.ndarray:
    """Gives the power of two that a float's exponent field stands for. Subnormals have that of `least`."""
    return np.maximum((value.view(I64) & _EXPONENT).view(F64), least)


def aligned_pass(
    a: np.ndarray, b: np.ndarray, least: tuple[float, float], bits: int = 24
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the sum of the cut products in their unit, and that unit."""
    a_power, b_power = (
        power_below(x, smallest) * (x != 0) for x, smallest in zip((a, b), least, strict=True)
    )
    unit = (a_power * b_power).max(axis=0, initial=_TINY)
    unit *= 2.0**-bits
    products = a * b
    products /= unit
    return np.trunc(products, out=products).sum(axis=0), unit


def accumulate(total: np.ndarray, unit: np.ndarray, c: np.ndarray, drops_small: bool = False) -> np.ndarray:
    """Joins a pass with the accumulator. The FP8 adder drops one that is far too small."""
    c_power = power_below(c, _LEAST_FLOAT32)
    common = np.maximum(unit, c_power * 2.0**-24)
    kept = np.floor(c / common)
    if drops_small:
        kept *= c_power >= common / 2
    joined = (np.floor(total * unit / common * 256) / 256 + kept) * common
    last = power_below(joined, _LEAST_FLOAT32) * 2.0**-31
    return (np.floor(joined / last) * last).astype(F32)


def cdna3_sum(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, least: tuple[float, float], is_fp8: bool
) -> np.ndarray:
    """Adds one pass. Products of FP8 are summed apart by the parity of their index."""
    if not is_fp8:
        return accumulate(*aligned_pass(a, b, least), c)
    parts = [aligned_pass(a[parity::2], b[parity::2], least) for parity in (0, 1)]
    unit = np.maximum(parts[0][1], parts[1][1])
    even, odd = (np.floor(total * own / unit) for total, own in parts)
    return accumulate(even + odd, unit, c, drops_small=True)


def with_specials(result: np.ndarray, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Puts in the infinities and NaNs, which alignment loses. A product past float32's range is infinite."""
    if np.isfinite(result).all() and np.abs(a).max() * np.abs(b).max() < 2.0**128:
        return result
    products = a * b
    plain = np.where(np.abs(products) >= 2.0**128, products * np.inf, products).sum(axis=0) + c
    return np.where(np.isfinite(plain), result, plain.astype(F32))
