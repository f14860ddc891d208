import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from threadpoolctl import threadpool_limits

from kernelproof import oracles
from support import twins

from ._operands import (
    assert_same_bits,
    codes,
    examples,
    floats,
    formats,
    fp8,
    generators,
    held_to_twin,
    kinds,
)

each_dtype = pytest.mark.parametrize("dtype", [np.float32, bfloat16])
dtypes = st.sampled_from([np.float32, bfloat16])
sizes = st.integers(1, 3)

# Two values, a scale that makes their mean a tie, and the tie's neighbours: the even one, below and above.
TIES = {
    "bf16, even below": (bfloat16, [16, 2.0**-4], 1.0, 8, 8, 8 + 2.0**-4),
    "bf16, even above": (bfloat16, [16, 3 * 2.0**-4], 1.0, 8.125, 8.0625, 8.125),
    "f32, even below": (np.float32, [2, 1], 1 + 3 * 2.0**-23, *(1.5 + n * 2.0**-23 for n in (4, 4, 5))),
    "f32, even above": (np.float32, [2, 1], 1 + 2.0**-23, *(1.5 + n * 2.0**-23 for n in (2, 1, 2))),
}


def one_request(q, keys, values):
    """The tensors of a request whose blocks hold one token each."""
    table = np.arange(len(keys), dtype=np.int32)[None]
    return q, keys[:, None, None], values[:, None, None], table, np.int32([len(keys)]), np.int32([0, len(q)])


def attend(dtype, query, keys, values, softmax_scale=1.0, v_scale=1.0):
    """One query's mean of one value for each key. The mean of the negated values must mirror it."""
    size = len(query) + 1
    q = np.array([[[*query, 0]]], np.float64).astype(dtype)
    keys = fp8([[*key, 0] for key in keys])
    values = fp8([[value] + [-value] * (size - 1) for value in values])
    y = held_to_twin("kv_read", *one_request(q, keys, values), softmax_scale, 1.0, v_scale)[0, 0]
    assert y[1] == -y[0]
    return y[0]


@examples(120)
@given(
    generators,
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=3),
    st.tuples(sizes, st.integers(1, 2), st.integers(1, 2), sizes),
    dtypes,
    kinds,
    st.sampled_from([0.125, 0.01, 1.0, -0.3, 0.0, 1e-30, 1e30]),
    st.sampled_from([0.015, 1.0, 2.0**-126]),
    st.sampled_from([0.3, 1.0, 2.0**-126, 3e38]),
    formats,
)
def test_paged_batches(rng, requests, shape, dtype, kind, softmax_scale, k_scale, v_scale, fmt):
    """Decode, prefill and idle requests mix. Unused slots hold NaN, and unused table entries -1."""
    block_size, kv_heads, group, size = shape
    past, new = np.array(requests).T
    new[0] = max(new[0], 1)
    seq_lens = (past + new).astype(np.int32)
    width = -(-seq_lens.max() // block_size)
    table = rng.permutation(len(requests) * width).reshape(-1, width).astype(np.int32)
    buffer = np.full((table.size, 2, block_size, kv_heads, size), twins.encode(np.nan, fmt), np.uint8)
    for blocks, length in zip(table, seq_lens, strict=True):
        block, offset = np.divmod(np.arange(length), block_size)
        buffer[blocks[block], :, offset] = codes(rng, (length, 2, kv_heads, size), fmt, kind)
        blocks[-(-length // block_size) :] = -1
    q = floats(rng, (new.sum(), kv_heads * group, size), kind, dtype)
    tensors = q, buffer[:, 0], buffer[:, 1], table, seq_lens, np.int32([0, *np.cumsum(new)])
    held_to_twin("kv_read", *tensors, softmax_scale, k_scale, v_scale, fmt=fmt)


@pytest.mark.parametrize("tie", TIES)
@pytest.mark.parametrize("logits", [[0], [3, -1, 0.5]], ids=["one logit", "three logits"])
def test_an_exact_tie_goes_to_even(logits, tie):
    dtype, pair, v_scale, even, _, _ = TIES[tie]
    keys = [[logit] for logit in logits] * 2
    assert attend(dtype, [1], keys, np.repeat(pair, len(logits)), v_scale=v_scale) == even


@pytest.mark.parametrize("tie", TIES)
@pytest.mark.parametrize("gap", [50, 1000, 1e30])
def test_a_vanishing_weight_breaks_a_tie(gap, tie):
    dtype, pair, v_scale, _, below, above = TIES[tie]
    for value, wanted in ((0, below), (448, above)):
        assert attend(dtype, [gap], [[0], [-1], [0]], [pair[0], value, pair[1]], v_scale=v_scale) == wanted


@pytest.mark.parametrize("tie", TIES)
def test_the_largest_vanishing_weight_need_not_decide(tie):
    """Logits of -1000 and -1001: the second weighs less but pulls harder."""
    dtype, pair, v_scale, _, _, above = TIES[tie]
    keys = [[0, 0], [0, 0], [-1, 0], [-1, -1]]
    assert attend(dtype, [1000, 1], keys, [*pair, 0, 448], v_scale=v_scale) == above


@pytest.mark.parametrize("tie", TIES)
@pytest.mark.parametrize("softmax_scale", [1.0, 2.0**-149])
def test_a_vanishing_gap_between_logits_breaks_a_tie(softmax_scale, tie):
    dtype, pair, v_scale, _, below, above = TIES[tie]
    for keys, wanted in (([[1], [0]], above), ([[0], [1]], below)):
        assert attend(dtype, [2.0**-130], keys, pair, softmax_scale, v_scale) == wanted


@each_dtype
def test_values_that_cancel_give_positive_zero(dtype):
    y = attend(dtype, [0.3], [[1], [2], [3]] * 2, [448, 0.875, -3, -448, -0.875, 3], v_scale=0.3)
    assert_same_bits(y, dtype(0))


@each_dtype
@pytest.mark.parametrize("top", [[0, 0], [5, -5]])
def test_a_mean_that_underflows_keeps_its_sign(top, dtype):
    assert_same_bits(attend(dtype, [1000], [[0], [0], [-1]], [*top, -1]), dtype(-0.0))


@each_dtype
def test_a_large_scale_brings_a_vanishing_weight_back_into_range(dtype):
    assert attend(dtype, [170], [[0], [0], [-1]], [5, -5, 448], v_scale=2.0**127) > 2.0**-126


@each_dtype
def test_a_mean_left_by_second_order_terms(dtype):
    """exp(-t) - 2 + exp(t) is t², and no more of it than that shows."""
    y = attend(dtype, [2.0**-50], [[-1], [0], [1]], [3, -6, 3])
    assert y == 2.0**-100


@examples(60)
@given(generators, dtypes, st.integers(10, 120), st.integers(2, 6), st.booleans())
def test_logits_that_float64_gets_wrong(rng, dtype, height, length, cancel):
    """Huge terms that all keys share, and that cancel or not, leave the weights to the small ones."""
    query = [2.0**height, *floats(rng, 3).astype(float), -(2.0**height) * cancel]
    keys = [[3, *rng.integers(-4, 5, 3) / 4, 3] for _ in range(length)]
    attend(dtype, query, keys, rng.integers(-15, 16, length), 0.3, 0.7)


@examples(40)
@given(generators, dtypes, st.integers(20, 60))
def test_a_long_sum_of_values_that_nearly_cancels(rng, dtype, gap):
    keys, values = rng.integers(-4, 5, 12) / 4, rng.integers(-15, 16, 12)
    order = rng.permutation(25)
    attend(dtype, [1], np.r_[keys, keys, -gap][order, None], np.r_[values, -values, 1][order], v_scale=0.3)


@each_dtype
def test_the_largest_logits_select_one_value(dtype):
    assert attend(dtype, [3e38], [[416], [448], [-448]], [1, 2, 3], softmax_scale=3e38) == 2


def test_the_edge_of_overflow():
    """The scale is the tie between the largest bfloat16 and infinity."""
    v_scale = (2 - 2.0**-8) * 2.0**127
    assert attend(bfloat16, [1], [[0], [1]], [1, 1], v_scale=v_scale) == np.inf
    assert attend(bfloat16, [1000], [[0], [1]], [0, 1], v_scale=v_scale) == twins.BF16.largest


def test_a_subnormal_tie():
    assert attend(bfloat16, [1], [[0]], [3 * 2.0**-8], v_scale=2.0**-126) == 2.0**-132
    assert attend(bfloat16, [1000], [[0], [-1]], [3 * 2.0**-8, 0], v_scale=2.0**-126) == 2.0**-133


@each_dtype
def test_nan_reaches_only_the_queries_that_see_it(dtype):
    keys, values = fp8([[1, 1], [1, 1], [np.nan, 1]]), fp8([[1, 2], [np.nan, 4], [1, 1]])
    y = oracles.kv_read(*one_request(np.ones((3, 1, 2), dtype), keys, values), 1.0, 1.0, 1.0)
    assert_same_bits(y[:, 0], np.array([[1, 2], [np.nan, 3], [np.nan, np.nan]], dtype))


@each_dtype
def test_a_prefill_beyond_one_chunk_is_its_decodes(dtype):
    rng = np.random.default_rng(0)
    q = floats(rng, (150, 8, 2), "few bits", dtype)
    keys, values = codes(rng, (600, 2), kind="few bits"), codes(rng, (600, 2))
    y = oracles.kv_read(*one_request(q, keys, values), 0.1, 0.5, 0.3)
    for i, length in enumerate(range(451, 601)):
        decode = one_request(q[[i]], keys[:length], values[:length])
        assert_same_bits(y[[i]], oracles.kv_read(*decode, 0.1, 0.5, 0.3))
    assert_same_bits(y[-1:, :1], twins.kv_read(*one_request(q[-1:, :1], keys, values), 0.1, 0.5, 0.3))


def test_bits_depend_on_neither_threads_nor_the_order_of_terms():
    rng = np.random.default_rng(0)
    q, keys, values = floats(rng, (1, 32, 64), dtype=np.float32), *codes(rng, (2, 200, 64))
    wanted = oracles.kv_read(*one_request(q, keys, values), 0.125, 0.01, 0.3)
    for threads in (1, 2, 3):
        positions, d = rng.permutation(200), rng.permutation(64)
        shuffled = one_request(q[..., d], keys[positions][:, d], values[positions])
        with threadpool_limits(threads):
            assert_same_bits(oracles.kv_read(*shuffled, 0.125, 0.01, 0.3), wanted)
