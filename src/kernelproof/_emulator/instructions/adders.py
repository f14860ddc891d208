"""How the matrix and dot instructions add their products, bit for bit.

Xie and others probed gfx942's adder (MMA-Sim), and AMD's rocjitsu fitted gfx950's to captures from an MI350X.
Both work in passes. A pass aligns each group of products to its largest exponent, cuts them off toward zero,
and joins the groups' sums and then the accumulator, rounding down. Only the last step rounds to nearest.
"""

from dataclasses import dataclass

import numpy as np

from .operands import F32, F64, I32, U32

_LEAST_NORMAL, _OVERFLOW = 2.0**-126, 2.0**128
_NAN = np.uint32(0xFFC0_0000).view(F32)
_SUMS_AT_ONCE = 1 << 15  # so that the work stays in the cache
_TAME = 2.0**-40, 2.0**40  # float32 holds the products of factors in this range, and their units


@dataclass(frozen=True)
class Adder:
    length: int  # the products of a pass
    bits: int = 24  # that a product keeps below the largest exponent of its group
    groups: int = 1  # in a pass
    interleaves: bool = False  # the groups take turns, instead of each taking a run of products
    drops_small: bool = False  # an accumulator more than 25 bits below the products counts as zero

    def multiply_add(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, least: tuple[float, float], saturates: bool = False
    ) -> np.ndarray:
        """Takes float32 [k, row, matrix], [k, column, matrix] and [row, column, matrix], and gives a·b + c.

        `least` has the least normal value of each factor's format. With `saturates`, each pass turns an
        infinity into the largest float, and a NaN into zero.
        """
        result = c + 0  # which is all that padding with zeros comes to
        rows, columns, matrices = _unpadded(a, b, c)
        count = max(_SUMS_AT_ONCE * self.length // (len(a) * self.groups * c.shape[1]), 1)
        for first in range(0, len(matrices), count):
            some = _as_slice(matrices[first : first + count])
            part = result[..., some]
            chosen = np.s_[:] if len(rows) * len(columns) == c[..., 0].size else np.ix_(rows, columns)
            x, y = a[..., some][:, _as_slice(rows)], b[..., some][:, _as_slice(columns)]
            part[chosen] = self._tiles(x, y, part[chosen], least, saturates)
            result[..., some] = part
        return result

    def _tiles(
        self, a: np.ndarray, b: np.ndarray, c: np.ndarray, least: tuple[float, float], saturates: bool
    ) -> np.ndarray:
        """Sums the products of all passes at once, a few rows at a time, and then accumulates them."""
        passes = -(-len(a) // self.length)
        a, b = self._by_group(a, passes)[:, :, None], self._by_group(b, passes)[:, None]
        a_power, b_power = (_power(x, floor) * (x != 0) for x, floor in zip((a, b), least, strict=True))
        if not (is_tame := _is_tame(a_power, least[0]) and _is_tame(b_power, least[1])):
            a, b, a_power, b_power = (each.astype(F64) for each in (a, b, a_power, b_power))
        count, results = max(_SUMS_AT_ONCE // b[0].size, 1), []
        for rows in (np.s_[first : first + count] for first in range(0, len(c), count)):
            sums, powers = _aligned_sums(a[:, rows], b, a_power[:, rows], b_power, self.bits)
            shape = (*sums.shape[:2], self.groups, passes, -1)
            specials = None if is_tame else _specials(a[:, rows], b).reshape(shape).sum(axis=2)
            exact, power = self._joined(*(x.reshape(shape).transpose(2, 3, 0, 1, 4) for x in (sums, powers)))
            total = c[rows]
            for index in range(passes):
                special = None if specials is None else specials[:, :, index]
                total = self._accumulate(exact[index], power[index], special, total, saturates)
            results.append(total)
        return np.concatenate(results)

    def _joined(self, sums: np.ndarray, powers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives each pass's sum and its largest power of two, from those of its groups."""
        powers = powers.astype(F64, order="C")
        values = sums.astype(F64, order="C") * powers
        if self.groups == 1:
            return values[0] * 2.0**-self.bits, powers[0]
        power = powers.max(axis=0).clip(2.0**-300, np.inf)
        values *= 2.0 ** (24 - self.bits) / power
        return np.floor(values, out=values).sum(axis=0) * (power * 2.0**-24), power

    def _by_group(self, factor: np.ndarray, passes: int) -> np.ndarray:
        """Gives [product in a group, row, all else], since NumPy is quick only along a long last axis."""
        if self.interleaves:
            grouped = factor.reshape(passes, -1, self.groups, *factor.shape[1:]).transpose(1, 3, 2, 0, 4)
        else:
            grouped = factor.reshape(passes, self.groups, -1, *factor.shape[1:]).transpose(2, 3, 1, 0, 4)
        return np.ascontiguousarray(grouped).reshape(*grouped.shape[:2], -1)

    def _accumulate(
        self, exact: np.ndarray, power: np.ndarray, special: np.ndarray | None, c: np.ndarray, saturates: bool
    ) -> np.ndarray:
        c_power = _power(c, _LEAST_NORMAL).astype(F64)
        unit = np.maximum(power, c_power) * 2.0**-24
        kept = np.floor(c.astype(F64) / unit)
        if self.drops_small:
            kept *= c_power >= unit * 0.5
        total = (np.floor(exact / unit * 256) * 2.0**-8 + kept) * unit
        last = _power(total, _LEAST_NORMAL) * 2.0**-31
        result = (np.floor(total / last) * last).astype(F32) + 0  # never -0
        if special is None and np.isfinite(result).all():
            return result
        special = c if special is None else (special + c).astype(F32)
        result = np.where(np.isfinite(special), result, np.where(np.isnan(special), _NAN, special))
        return np.nan_to_num(result) if saturates else result


def _unpadded(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the rows, columns and matrices that have a product other than zero. Tiles are often padded."""
    rows, columns = (np.asarray(each.any(axis=0)) for each in (a, b))
    if (rows.all() and columns.all()) or not all(np.isfinite(each).all() for each in (a, b, c)):
        return np.arange(c.shape[0]), np.arange(c.shape[1]), np.arange(c.shape[2])
    matrices = np.flatnonzero(rows.any(axis=0) & columns.any(axis=0))
    return np.flatnonzero(rows.any(axis=1)), np.flatnonzero(columns.any(axis=1)), matrices


def _as_slice(indices: np.ndarray) -> np.ndarray | slice:
    """Spares a copy where the indices leave no gap."""
    return np.s_[indices[0] : indices[-1] + 1] if indices[-1] - indices[0] < len(indices) else indices


def _power(value: np.ndarray, least: float) -> np.ndarray:
    """Gives the power of two that a float's exponent field stands for. Subnormals have that of `least`."""
    field = value.view(U32) & 0x7F80_0000 if value.dtype == F32 else value.view("u8") & 0x7FF << 52
    return field.view(value.dtype).clip(least, np.inf)


def _is_tame(powers: np.ndarray, least: float) -> bool:
    has_tiny = least < _TAME[0] and ((powers < _TAME[0]) & (powers > 0)).any()
    return bool(powers.max() < _TAME[1]) and not has_tiny


def _aligned_sums(
    a: np.ndarray, b: np.ndarray, a_power: np.ndarray, b_power: np.ndarray, bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Gives each group's sum of cut products as an integer, and its largest power, which is 0 for zeros."""
    largest = a_power[0] * b_power[0]
    product, sums = np.empty_like(largest), np.zeros(largest.shape, I32)
    for x, y in zip(a_power[1:], b_power[1:], strict=True):
        np.maximum(largest, np.multiply(x, y, out=product), out=largest)
    scale = 2.0**bits / largest.clip(np.finfo(largest.dtype).smallest_normal * 2**25, np.inf)
    for x, y in zip(a, b, strict=True):
        np.multiply(x, y, out=product)
        product *= scale
        sums += product.astype(I32)
    return sums, largest


def _specials(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Sums the products that are NaN or infinite, as one past float32's range is."""
    products = a * b
    return np.where(np.abs(products) < _OVERFLOW, 0, products * np.inf).sum(axis=0)
