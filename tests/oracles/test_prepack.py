import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelproof import oracles
from support import twins

from ._operands import (
    FORMATS,
    assert_same_bits,
    bf16,
    examples,
    f32,
    floats,
    formats,
    generators,
    held_to_twin,
    kinds,
)

each_prepack = pytest.mark.parametrize("name", ["prepack_row", "prepack_group64"])


@examples(80)
@given(generators, st.integers(1, 4), st.integers(1, 70), kinds, formats)
def test_row(rng, n, k, kind, fmt):
    held_to_twin("prepack_row", floats(rng, (n, k), kind), fmt=fmt)


@examples(50)
@given(generators, st.integers(1, 3), st.integers(1, 3), kinds, formats)
def test_group64(rng, n, groups, kind, fmt):
    held_to_twin("prepack_group64", floats(rng, (n, 64 * groups), kind), fmt=fmt)


@pytest.mark.parametrize("fmt", FORMATS)
def test_every_quotient_of_two_significands(fmt):
    """Some land on a tie or one ulp from it, where a reciprocal or a wider division gives another code."""
    significands = np.arange(128, 256)
    held_to_twin("prepack_row", bf16([[2 * amax, *significands] for amax in significands]), fmt=fmt)


@each_prepack
def test_zeros_get_scale_one_and_keep_their_sign(name):
    codes, scale = held_to_twin(name, bf16([[0.0, -0.0] * 32]))
    assert scale.item() == 1
    assert codes.tolist() == [[0x00, 0x80] * 32]


@each_prepack
def test_sizes_beyond_one_chunk(name):
    rng = np.random.default_rng(0)
    distinct, rows = floats(rng, (7, 192), "spread"), rng.integers(0, 7, 1500)
    codes, scale = getattr(twins, name)(distinct)
    assert_same_bits(getattr(oracles, name)(distinct[rows]), (codes[rows], scale[rows]))


def test_a_row_longer_than_a_chunk():
    weight = floats(np.random.default_rng(0), (2, 65))
    codes, scale = twins.prepack_row(weight)
    assert_same_bits(oracles.prepack_row(np.tile(weight, 4100)), (np.tile(codes, 4100), scale))


def test_nan_and_infinity_stay_in_their_rows():
    codes, scale = oracles.prepack_row(bf16([[np.nan, 2], [np.inf, 2], [896, 2]]))
    assert_same_bits(scale, f32([1, np.inf, 2]))
    assert_same_bits(oracles.decode(codes), f32([[np.nan, 2], [np.nan, 0], [448, 1]]))
