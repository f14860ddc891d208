"""How the matrix and dot instructions add their products, bit for bit.

Xie and others probed gfx942's adder (MMA-Sim), and AMD's rocjitsu fitted gfx950's to captures from an MI350X.
Both work in passes. A pass aligns each group of products to its largest exponent, cuts them off toward zero,
and joins the groups' sums and then the accumulator, rounding down. Only the last step rounds to nearest.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar, NamedTuple

import numpy as np

from .operands import F32, F64, I32, I64, U32
from .tiles import multiply_tiles

BLOCK = 32  # the values that share a scale
_LEAST_NORMAL = 2.0**-126
_LOW_BITS = (1 << 52 - 31) - 1  # of a float64, that lie more than 31 below its exponent
_NAN = np.uint32(0xFFC0_0000).view(F32)
_PRODUCTS_AT_ONCE = 1 << 17  # so that the work stays in the cache
# With factors and accumulators that are zero or in these ranges, no step in float32 overflows or underflows.
_F32_FACTORS, _F32_SUMS = np.array([[2.0**-44, 2.0**20], [2.0**-88, 2.0**100]], F32).view(U32).tolist()
_POWER_OF_ZEROS = {F32: 2.0**-100, F64: 2.0**-300}  # below that of any product


class _Factor(NamedTuple):
    """The values of A or of B, as float32 where that is exact and else as float64."""

    values: np.ndarray  # [product in a group, ...]
    powers: np.ndarray  # of two, as the exponent fields have them, and 0 for a zero

    @classmethod
    def of(cls, values: np.ndarray, least: float, fits_f32: bool) -> "_Factor":
        powers = _power(values)
        if not fits_f32 or least > _LEAST_NORMAL:  # it may still be subnormal in a narrow format
            powers = powers.clip(least, np.inf) * (values != 0)
        return cls(values, powers) if fits_f32 else cls(values.astype(F64), powers.astype(F64))

    def scaled(self, scales: np.ndarray) -> "_Factor":
        return _Factor(self.values * scales, self.powers * scales)


@dataclass(frozen=True)
class Adder:
    """The adder of one kind of matrix instruction."""

    length: int  # the products of a pass
    bits: int = 24  # that a product keeps below the largest exponent of its group
    groups: int = 1  # in a pass
    interleaves: bool = False  # the groups take turns, instead of each taking a run of products
    drops_small: bool = False  # an accumulator more than 25 bits below the products counts as zero
    overflow: ClassVar[float] = 2.0**128  # a product of this size is infinite

    def dot(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, least: float) -> np.ndarray:
        """Gives a·b + c for one group of products, which lie along the first axis of the factors."""
        fits_f32 = _fit_f32(a, b, c)
        x, y = _Factor.of(a, least, fits_f32), _Factor.of(b, least, fits_f32)
        result = self._accumulate(*self._group_sums(x, y), c)
        return result if fits_f32 else _with_specials(result, self._specials(x, y) + c, saturates=False)

    def multiply_add(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, least: tuple[float, float], saturates: bool
    ) -> np.ndarray:
        """Takes float32 [k, row, matrix], [k, column, matrix] and [row, column, matrix], and gives a·b + c.

        `least` has the least normal value of each factor's format. With `saturates`, each pass turns an
        infinity into the largest float, and a NaN into zero.
        """
        return multiply_tiles(partial(self._tiles, least=least, saturates=saturates), a, b, c)

    def _tiles(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, least: tuple[float, float], saturates: bool
    ) -> np.ndarray:
        """Sums the products of all passes at once, a few rows at a time, and then accumulates them."""
        x, y, fits_f32 = self._factors(a, b, c, least)
        passes = y.values.shape[-1] // (self.groups * c.shape[-1])
        shape, count = (passes, *c.shape), max(_PRODUCTS_AT_ONCE // y.values.size, 1)
        sums, powers, specials = np.empty(shape, I32), np.empty(shape, x.powers.dtype), np.empty(shape)

        def unfolded(each: np.ndarray) -> np.ndarray:
            """Gives [group, pass, row, column, matrix]."""
            return each.reshape(*each.shape[:2], self.groups, passes, -1).transpose(2, 3, 0, 1, 4)

        for rows in (np.s_[:, first : first + count] for first in range(0, len(c), count)):
            some = _Factor(x.values[rows], x.powers[rows])
            sums[rows], powers[rows] = _joined(*map(unfolded, self._group_sums(some, y)))
            if not fits_f32:
                specials[rows] = unfolded(self._specials(some, y)).sum(axis=0)
        for index in range(passes):
            result = self._accumulate(sums[index], powers[index], c)
            c = result if fits_f32 else _with_specials(result, specials[index] + c, saturates)
        return c

    def _factors(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, least: tuple[float, float]
    ) -> tuple[_Factor, _Factor, bool]:
        """Gives both as [product in a group, row, column, all else], and says whether float32 will do."""
        a, b = self._by_group(a)[:, :, None], self._by_group(b)[:, None]
        fits_f32 = _fit_f32(a, b, c)
        return _Factor.of(a, least[0], fits_f32), _Factor.of(b, least[1], fits_f32), fits_f32

    def _by_group(self, factor: np.ndarray) -> np.ndarray:
        """Gives [product in a group, row, all else], since NumPy is quick only along a long last axis."""
        passes = -(-len(factor) // self.length)
        if self.interleaves:
            grouped = factor.reshape(passes, -1, self.groups, *factor.shape[1:]).transpose(1, 3, 2, 0, 4)
        else:
            grouped = factor.reshape(passes, self.groups, -1, *factor.shape[1:]).transpose(2, 3, 1, 0, 4)
        return np.ascontiguousarray(grouped).reshape(*grouped.shape[:2], -1)

    def _group_sums(self, a: _Factor, b: _Factor) -> tuple[np.ndarray, np.ndarray]:
        """Gives each group's sum of cut products, in units of 2^-24 of its largest power, and that power."""
        products = a.powers * b.powers
        power = products.max(axis=0).clip(_POWER_OF_ZEROS[products.dtype], np.inf)
        np.multiply(a.values, b.values, out=products)
        products *= 2.0**self.bits / power
        sums = np.add.reduce(products, axis=0, dtype=I32)  # the cast of each product cuts it
        return sums << 24 - self.bits if self.bits < 24 else sums, power

    def _accumulate(self, sums: np.ndarray, power: np.ndarray, c: np.ndarray) -> np.ndarray:
        """Adds a pass's sum to the accumulator `c`.

        Below the larger of their powers, `c` keeps 24 bits and the sum 32. The total keeps 31 below its own.
        """
        c_power = _power(c).clip(_LEAST_NORMAL, np.inf)
        unit = np.maximum(power, c_power) * 2.0**-24
        kept = np.floor(c / unit)
        if self.drops_small:
            kept *= c_power >= unit * 0.5
        total = (power / unit * 2.0**-16).astype(F64)  # from here on in 256ths of a unit
        total *= sums
        np.floor(total, out=total)
        total += kept * 256
        if unit.dtype == F64:  # a subnormal total has the least normal exponent, and so keeps one bit less
            total = np.where(unit < _LEAST_NORMAL * 2.0**-23, np.floor(total / 2) * 2, total)
        bits = total.view(I64)
        bits += bits >> 63 & _LOW_BITS  # a negative one rounds away from zero
        bits &= ~_LOW_BITS
        result = total.astype(unit.dtype, copy=False) * 2.0**-8 * unit
        return result.astype(F32, copy=False) + 0  # never -0

    def _specials(self, a: _Factor, b: _Factor) -> np.ndarray:
        """Sums the products that are NaN or infinite."""
        products = a.values * b.values
        return np.where(np.abs(products) < self.overflow, 0, products * np.inf).sum(axis=0)


class ScaledAdder(Adder):
    """An adder for block-scaled factors. Along k, each factor's values are followed by its scales."""

    overflow = np.inf  # hardware scales the sum of a pass, and not its products

    def _factors(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, least: tuple[float, float]
    ) -> tuple[_Factor, _Factor, bool]:
        depth = len(a) // (BLOCK + 1) * BLOCK
        a, a_scales = (self._by_group(x)[:, :, None] for x in (a[:depth], a[depth:].repeat(BLOCK, axis=0)))
        b, b_scales = (self._by_group(x)[:, None] for x in (b[:depth], b[depth:].repeat(BLOCK, axis=0)))
        fits_f32 = _fit_f32(a * a_scales, b * b_scales, c)
        x, y = _Factor.of(a, least[0], fits_f32), _Factor.of(b, least[1], fits_f32)
        return x.scaled(a_scales), y.scaled(b_scales), fits_f32


def _joined(sums: np.ndarray, powers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives a pass's sum and its power from those of its groups, which lie along the first axis."""
    if len(sums) == 1:
        return sums[0], powers[0]
    power, integer = reduce(np.maximum, powers), I32 if powers.dtype == F32 else I64
    gaps = power.view(integer) - powers.view(integer) >> np.finfo(power.dtype).nmant
    return reduce(np.add, sums >> gaps), power


def _power(value: np.ndarray) -> np.ndarray:
    """Gives the power of two that a float's exponent field stands for, which is 0 for a subnormal."""
    field = value.view(U32) & 0x7F80_0000 if value.dtype == F32 else value.view(I64) & 0x7FF << 52
    return field.view(value.dtype)


def _fit_f32(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> bool:
    """Says whether the adder can work in float32, with no overflow, underflow or NaN."""
    for values, (least, most) in (a, _F32_FACTORS), (b, _F32_FACTORS), (c, _F32_SUMS):
        magnitudes = values.view(U32) & 0x7FFF_FFFF
        if magnitudes.max() >= most:
            return False
        magnitudes -= 1  # a zero wraps around
        if magnitudes.min() < least:
            return False
    return True


def _with_specials(result: np.ndarray, special: np.ndarray, saturates: bool) -> np.ndarray:
    result = np.where(np.isfinite(special), result, np.where(np.isnan(special), _NAN, special.astype(F32)))
    return np.nan_to_num(result) if saturates else result
