import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

from kernelproof import oracles
from support import twins

from ._operands import (
    BF16_MAX,
    FORMATS,
    assert_same_bits,
    bf16,
    codes,
    examples,
    f32,
    floats,
    formats,
    fp8,
    generators,
    held_to_twin,
    kinds,
    scales,
)

NAMES = ["gemm_row", "gemm_group64", "kda_input"]
tokens = st.sampled_from([1, 1, 2, 3])

# Terms, and the rounding of their sum.
SUMS = {
    "tie down to even": ([1, 2.0**-8], 1),
    "tie up to even": ([1 + 2.0**-7, 2.0**-8], 1 + 2.0**-6),
    "tie that carries": ([2 - 2.0**-7, 2.0**-8], 2),
    "above a tie, unseen by float32": ([1, 2.0**-8, 2.0**-40], 1 + 2.0**-7),
    "above a tie, unseen by float64": ([1, 2.0**-8, 2.0**-80], 1 + 2.0**-7),
    "below a tie, unseen by float64": ([1 + 2.0**-7, 2.0**-8, -(2.0**-80)], 1 + 2.0**-7),
    "just under one float64 ulp above a tie": ([1, 2.0**-8, 2.0**-52, -(2.0**-90)], 1 + 2.0**-7),
    "tie broken by the least of three levels": ([1, 2.0**-8, 2.0**-60, 2.0**-130, -(2.0**-60)], 1 + 2.0**-7),
    "absorbed and cancelled": ([2.0**100, 3, -(2.0**100)], 3),
    "the whole range": ([BF16_MAX, BF16_MAX, 2.0**-133, -BF16_MAX, -BF16_MAX], 2.0**-133),
    "tie that overflows": ([BF16_MAX, 2.0**119], np.inf),
    "just short of overflow": ([BF16_MAX, 2.0**119, -(2.0**-100)], BF16_MAX),
}


def scale_shape(name, n, k):
    return (n,) if name == "gemm_row" else (n, k // 64)


def cancelling(rng, name, m, n, half, fmt="e4m3"):
    """Large terms that cancel between the two halves of K, with a few small ones that do not."""
    large = floats(rng, (m, half), "spread")
    x = np.hstack([large, -large])
    columns = rng.choice(half, min(half, 3), replace=False)
    x[:, columns] = floats(rng, (m, len(columns)), "tiny")
    x[:, columns + half] = 0
    scale = floats(rng, scale_shape(name, n, half), dtype=np.float32)
    return x, np.tile(codes(rng, (n, half), fmt), 2), scale if name == "gemm_row" else np.tile(scale, 2)


@examples(200)
@given(generators, tokens, st.integers(1, 5), st.integers(1, 19), kinds, kinds, formats)
def test_row(rng, m, n, k, x_kind, kind, fmt):
    x, weight = floats(rng, (m, k), x_kind), codes(rng, (n, k), fmt, kind)
    held_to_twin("gemm_row", x, weight, scales(rng, n, kind), fmt=fmt)


@pytest.mark.parametrize("name", ["gemm_group64", "kda_input"])
@examples(50)
@given(generators, tokens, st.integers(1, 3), st.integers(1, 3), kinds, kinds, formats)
def test_groups(name, rng, m, n, groups, x_kind, kind, fmt):
    x, weight = floats(rng, (m, 64 * groups), x_kind), codes(rng, (n, 64 * groups), fmt, kind)
    held_to_twin(name, x, weight, scales(rng, (n, groups), kind), fmt=fmt)


@pytest.mark.parametrize("name", ["gemm_row", "gemm_group64"])
@examples(40)
@given(generators, tokens, st.integers(1, 3), st.integers(1, 2), formats)
def test_heavy_cancellation(name, rng, m, n, groups, fmt):
    held_to_twin(name, *cancelling(rng, name, m, n, 64 * groups, fmt), fmt=fmt)


@examples(150)
@given(generators, tokens, st.integers(128, 255), st.integers(9, 120), st.integers(-1, 1), st.integers(0, 70))
def test_a_tie_among_terms_that_cancel(rng, m, significand, depth, side, height):
    """The cancelling terms range from harmless to overwhelming, so float64's error takes every size."""
    noise = floats(rng, 20).astype(np.float64) * 2.0**height
    noise_codes = codes(rng, 20)
    x = bf16([significand / 128, 2.0**-8, side * 2.0**-depth, *noise, *-noise])
    weight = np.concatenate([fp8([1, 1, 1]), noise_codes, noise_codes])
    order = rng.permutation(len(x))
    y = held_to_twin("gemm_row", np.tile(x[order], (m, 1)), weight[None, order], f32([1]))
    assert (y == (significand + (side > 0 if side else significand % 2)) / 128).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("case", SUMS)
def test_known_sums(case, m, name):
    terms, wanted = SUMS[case]
    x = np.zeros((m, 128))
    x[:, : 30 * len(terms) : 30] = terms
    y = held_to_twin(name, bf16(x), fp8([[1] * 128, [-1] * 128]), f32(np.ones(scale_shape(name, 2, 128))))
    assert_same_bits(y[:, :2], bf16([[wanted, -wanted]] * m))


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize(
    ("terms", "wanted"),
    [
        ([1, -1], 0.0),
        ([-0.0, -0.0], 0.0),
        ([1, -(2.0**-90), -1], -0.0),
        ([1], 0.0),
        ([1, 2.0**-90], 2.0**-133),
        ([3], 2.0**-132),
        ([3, -(2.0**-90)], 2.0**-133),
    ],
)
def test_zeros_and_subnormal_ties(terms, wanted, m):
    y = held_to_twin("gemm_row", bf16([terms] * m), fp8([[1] * len(terms)]), f32([2.0**-134]))
    assert_same_bits(y, bf16([[wanted]] * m))


@pytest.mark.parametrize("m", [1, 2])
def test_the_dequantized_weight_is_not_rounded(m):
    """In float32 the two weights are equal."""
    x, weight = np.zeros((m, 128)), np.zeros((1, 128))
    x[:, [0, 64]], weight[0, [0, 64]] = [1, -1], [1.5, 1]
    y = held_to_twin("gemm_group64", bf16(x), fp8(weight), f32([[1 + 2.0**-23, 1.5 + 2.0**-22]]))
    assert (y == -(2.0**-24)).all()


@pytest.mark.parametrize(("n", "padded"), [(1, 16), (15, 16), (16, 16), (17, 32)])
def test_kda_input_pads_with_positive_zeros(n, padded):
    y = held_to_twin("kda_input", bf16(-np.ones((2, 64))), fp8(np.ones((n, 64))), f32(np.ones((n, 1))))
    assert_same_bits(y, bf16([[-64] * n + [0] * (padded - n)] * 2))


@pytest.mark.parametrize("name", ["gemm_row", "gemm_group64"])
@pytest.mark.parametrize(("m", "n"), [(1, 1500), (3, 1500), (300, 5)])
@pytest.mark.parametrize("cancel", [False, True])
def test_sizes_beyond_one_chunk(cancel, m, n, name):
    rng = np.random.default_rng(0)
    x, weight, scale = cancelling(rng, name, 3, 7, 64)
    x = x if cancel else floats(rng, x.shape)
    rows, columns = rng.integers(0, 3, m), rng.integers(0, 7, n)
    wanted = getattr(twins, name)(x, weight, scale)[np.ix_(rows, columns)]
    assert_same_bits(getattr(oracles, name)(x[rows], weight[columns], scale[columns]), wanted)


@pytest.mark.parametrize("m", [1, 2])
def test_a_row_longer_than_a_chunk(m):
    x, weight, scale = cancelling(np.random.default_rng(0), "gemm_row", m, 3, 33)
    y = oracles.gemm_row(np.tile(x, 1024), np.tile(weight, 1024), scale)
    assert_same_bits(y, twins.gemm_row(x, weight, scale * 1024))


@pytest.mark.parametrize("m", [1, 2])
def test_a_long_sum_that_float64_absorbs(m):
    """Each small term is lost beside the large ones. Together they carry the sum past a tie."""
    count = 1 << 16
    x = [1] * 64 + [0.25, -255 * 2.0**-47] + [2.0**-55] * count
    y = oracles.gemm_row(bf16([x] * m), np.full((1, len(x)), 0x78, np.uint8), f32([1 / 256]))
    assert (y == 64.5).all()


@pytest.mark.parametrize("m", [1, 16])
def test_bits_depend_on_neither_threads_nor_the_order_of_k(m):
    rng = np.random.default_rng(0)
    x, weight, scale = cancelling(rng, "gemm_row", m, 64, 512)
    wanted = oracles.gemm_row(x, weight, scale)
    assert_same_bits(wanted[:1, :2], twins.gemm_row(x[:1], weight[:2], scale[:2]))
    for threads in (1, 2, 3):
        order = rng.permutation(x.shape[1])
        with threadpool_limits(threads):
            assert_same_bits(oracles.gemm_row(x[:, order], weight[:, order], scale), wanted)


@pytest.mark.parametrize("fmt", FORMATS)
def test_nan_and_infinity_reach_only_their_outputs(fmt):
    x = bf16([[1, 1], [np.inf, 1], [np.nan, 1]])
    weight = fp8([[1, 2], [-1, 0], [0, 1], [1, np.nan]], fmt)
    wanted = bf16([[3, -1, 1, np.nan], [np.inf, -np.inf, np.nan, np.nan], [np.nan] * 4])
    assert_same_bits(oracles.gemm_row(x, weight, f32([1] * 4), fmt=fmt), wanted)
    for row in range(3):
        assert_same_bits(oracles.gemm_row(x[[row]], weight, f32([1] * 4), fmt=fmt), wanted[[row]])


@pytest.mark.parametrize("m", [1, 2])
def test_an_infinite_scale_applies_to_each_weight(m):
    y = oracles.gemm_row(bf16([[1, 1]] * m), fp8([[1, 2], [1, 0], [2, -1], [1, 1]]), f32([np.inf] * 3 + [1]))
    assert_same_bits(y, bf16([[np.inf, np.nan, np.nan, 2]] * m))
