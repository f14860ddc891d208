import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from kernelproof import oracles
from support import twins

from ._operands import FORMATS, assert_same_bits, examples, f32, floats, formats, generators, kinds, strided

each_store = pytest.mark.parametrize("name", ["kv_store", "kv_store_reciprocal"])
sizes = st.integers(1, 4)
dtypes = st.sampled_from([np.float32, bfloat16, np.float16])
kv_scales = st.sampled_from([1.0, 0.015, 0.3, 7.0, 2.0**-126, 1e-20, 3e38])


def stored(name, k, v, buffer, slots, k_scale, v_scale, fmt="e4m3"):
    """The buffer after a store into its two interleaved caches, which the twin changes in the same way."""
    got, wanted = buffer.copy(), buffer.copy()
    getattr(twins, name)(k, v, wanted[:, 0], wanted[:, 1], slots, k_scale, v_scale, fmt)
    k, v, slots = (strided(x) for x in (k, v, slots))
    for operand in (k, v, slots):
        operand.flags.writeable = False
    assert getattr(oracles, name)(k, v, got[:, 0], got[:, 1], slots, k_scale, v_scale, fmt=fmt) is None
    assert_same_bits(got, wanted)
    return got


def store_one_token(name, values, scale, fmt="e4m3"):
    token, buffer = values[None, None], np.zeros((1, 2, 1, 1, len(values)), np.uint8)
    return stored(name, token, token, buffer, np.array([0]), scale, scale, fmt)[0, 0, 0, 0]


@each_store
@examples(80)
@given(generators, st.tuples(sizes, sizes, sizes, sizes), dtypes, kinds, kv_scales, kv_scales, formats)
def test_store(name, rng, shape, dtype, kind, k_scale, v_scale, fmt):
    blocks, block_size, heads, size = shape
    slots = rng.permutation([*range(blocks * block_size), -1, -1])[: rng.integers(1, 7)]
    k, v = floats(rng, (2, len(slots), heads, size), kind, dtype)
    buffer = rng.integers(0, 256, (blocks, 2, block_size, heads, size), np.uint8)
    stored(name, k, v, buffer, slots, k_scale, v_scale, fmt)


@pytest.mark.parametrize("fmt", FORMATS)
@pytest.mark.parametrize("scale", [0.015, 0.7, 3.0])
def test_quotients_around_every_tie(scale, fmt):
    """Here the two stores differ, and so would a quotient or a scale kept in float64."""
    grid = np.array([twins.decode(code, fmt) for code in range(127)])
    ties = f32((grid[:-1] + grid[1:]) / 2 * scale)
    values = (ties.view(np.int32) + np.arange(-2, 3, dtype=np.int32)[:, None]).view(np.float32).ravel()
    by_division = store_one_token("kv_store", values, scale, fmt)
    assert (by_division != store_one_token("kv_store_reciprocal", values, scale, fmt)).any()


@each_store
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.float16])
def test_special_values(name, dtype):
    values = np.array([np.inf, -np.inf, 6e4, 0.0, -0.0, -1e-6, np.nan], dtype)
    assert store_one_token(name, values, 0.5).tolist() == [0x7E, 0xFE, 0x7E, 0x00, 0x80, 0x80, 0x7F]


@each_store
def test_padded_tokens_change_nothing(name):
    token, buffer = np.ones((2, 1, 3), np.float32), np.full((2, 2, 2, 1, 3), 0xAB, np.uint8)
    assert_same_bits(stored(name, token, token, buffer, np.array([-1, -1]), 1.0, 1.0), buffer)


@each_store
def test_caches_may_carry_the_dtype_of_their_format(name):
    token, caches = np.full((1, 1, 1), 6, np.float32), np.zeros((2, 1, 1, 1, 1), ml_dtypes.float8_e4m3fn)
    getattr(oracles, name)(token, token, *caches, np.array([0]), 2.0, 3.0)
    assert caches.ravel().tolist() == [3, 2]
