"""The short cuts of the matrix instructions change no bit of the result."""

from functools import partial

import numpy as np
import pytest

from kernelproof._emulator.instructions.adders import Adder
from kernelproof._emulator.instructions.fused import add_in_turn
from kernelproof._emulator.instructions.tiles import multiply_tiles

WHOLE = partial(Adder(8)._tiles, least=(2.0**-126,) * 2, saturates=False)
FEW, ALL = np.arange(16) % 3, np.arange(16)


def tiles(rows=ALL, columns=ALL, matrices=ALL):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-127, 127, (k, 16, 16)).astype(np.float32) / 64 for k in (64, 64, 16))
    return a[:, rows][..., matrices], b[:, columns][..., matrices], c[rows][:, columns][..., matrices]


def sums_worked_out(a, b, c):
    counts = []
    result = multiply_tiles(lambda *operands: counts.append(operands[2].size) or WHOLE(*operands), a, b, c)
    assert result.tobytes() == WHOLE(a, b, c).tobytes()
    return sum(counts)


@pytest.mark.parametrize("axis", ["rows", "columns", "matrices"])
def test_repeats_are_worked_out_once(axis):
    assert sums_worked_out(*tiles(**{axis: FEW})) == 3 * 16 * 16


def test_rows_with_the_same_checksum_or_another_accumulator_are_no_repeats():
    a, b, c = tiles(rows=FEW)
    a[:, 3] = a[::-1, 3].copy()
    assert sums_worked_out(a, b, c) == c.size
    a, b, c = tiles(rows=FEW)
    c[3, 5, 7] += 1
    assert sums_worked_out(a, b, c) == 4 * 16 * 16


@pytest.mark.parametrize(("other", "rows"), [(1.0, 5), (np.inf, 16)])
def test_zeros_are_left_out_unless_they_meet_an_infinity(other, rows):
    a, b, c = tiles()
    a[:, 5:], b[0, 0, 0] = 0, other
    with np.errstate(all="ignore"):
        assert sums_worked_out(a, b, c) == rows * 16 * 16


@pytest.mark.parametrize(("product", "total"), [(2.0**-24 + 2.0**-60, 3 + 2.0**-22), (2.0**-24, 3.0)])
def test_a_chain_of_fmas_rounds_each_once(product, total):
    """Rounded to float64 first, the sum would be a tie and go down to even."""
    products = np.array([[1.0], [2 * product]])
    assert add_in_turn(products, np.full(3, 2, np.float32)).tolist() == [total] * 3
