import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelproof import oracles
from support import twins

from ._operands import (
    BF16_MAX,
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

shapes = st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 19))
epsilons = st.sampled_from([1e-5, 1e-6, 2.0**-126, 0.1, 3e38])


def h_of(routed, rms_weight, epsilon):
    """`h`, read through an identity projection, as both oracles and their twins give it."""
    routed, rms_weight = bf16([routed]), bf16(rms_weight)
    k = len(rms_weight)
    common = routed, bf16(np.zeros((1, k))), rms_weight
    h = held_to_twin("latent_tail_bf16", *common, bf16(np.eye(k)), epsilon)
    assert_same_bits(oracles.latent_tail_fp8(*common, fp8(np.eye(k)), f32(np.ones(k)), epsilon), h)
    return h[0]


def sum_and_add(terms, shared):
    """The tail of an `h` of ones."""
    ones = bf16(np.ones(len(terms)))
    return held_to_twin("latent_tail_bf16", ones[None], bf16([[shared]]), ones, bf16([terms]), 2.0**-126)


def operands(rng, shape, routed_kind, shared_kind, norm_kind):
    m, n, k = shape
    return floats(rng, (m, k), routed_kind), floats(rng, (m, n), shared_kind), floats(rng, k, norm_kind)


finite_h = kinds.filter(lambda kind: kind not in ("huge", "anything"))


@examples(150)
@given(generators, shapes, kinds, kinds, finite_h, kinds, epsilons)
def test_bf16(rng, shape, routed_kind, shared_kind, norm_kind, kind, epsilon):
    common = operands(rng, shape, routed_kind, shared_kind, norm_kind)
    held_to_twin("latent_tail_bf16", *common, floats(rng, shape[1:], kind), epsilon)


@examples(150)
@given(generators, shapes, kinds, kinds, finite_h, kinds, epsilons, formats)
def test_fp8(rng, shape, routed_kind, shared_kind, norm_kind, kind, epsilon, fmt):
    common = operands(rng, shape, routed_kind, shared_kind, norm_kind)
    pair = codes(rng, shape[1:], fmt, kind), scales(rng, shape[1], kind)
    held_to_twin("latent_tail_fp8", *common, *pair, epsilon, fmt=fmt)


@examples(60)
@given(
    generators, st.sampled_from([3, 5, 6, 7, 8]), st.sampled_from([0, 2.0**-60]), st.sampled_from([0, -130])
)
def test_ties_in_h(rng, root, nudge, exponent):
    """The root is a whole number, unless a tiny element nudges it up."""
    routed = [nudge, 1.5 * root, -1.5 * root, 0.75 * root, *rng.integers(-1, 2, 4)]
    epsilon = root**2 - np.mean(np.square(routed[1:])) * 7 / 8
    h_of(routed, np.ldexp(rng.integers(128, 171, 8) / 128, exponent), float(np.round(epsilon * 128) / 128))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("routed", "epsilon", "wanted"),
    [([3, 3, 0, 0, 0, 0], 1.0, [194, 196]), ([3, 3, 1, 1, 0], 2.0**-126, [193, 196])],
    ids=["exact", "broken by epsilon"],
)
def test_known_ties_in_h(routed, epsilon, wanted, sign):
    """The mean square is 4, so `h` is 193.5 and 196.5."""
    h = h_of(routed, sign * np.array([129, 131] + [1] * (len(routed) - 2)), epsilon)
    assert_same_bits(h[:2], bf16(sign * np.array(wanted)))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_mean_square_a_hair_below_a_tie(sign):
    routed, missing = [3.0, 3.0], Fraction(4 * 16 - 18)
    while len(routed) < 16:
        fraction, exponent = math.frexp(math.sqrt(missing))
        routed.append(math.ldexp(math.ceil(fraction * 256) - 1, exponent - 8))
        missing -= Fraction(routed[-1]) ** 2
    assert 2.0**-120 < missing < 2.0**-70
    h = h_of(routed, sign * np.array([129, 131] + [1] * 14), 2.0**-126)
    assert_same_bits(h[:2], bf16([sign * 194, sign * 197]))


def test_epsilon_is_used_as_float32():
    assert h_of([3, 3, 0, 0, 0, 0], [129] * 6, 1 + 2.0**-30)[0] == 194


@pytest.mark.parametrize(("value", "wanted"), [(0, 0), (BF16_MAX, 1), (2.0**-133, 2.0**-70)])
def test_squares_neither_overflow_nor_vanish(value, wanted):
    assert_same_bits(h_of([value] * 3, [1] * 3, 2.0**-126), bf16([wanted] * 3))


@pytest.mark.parametrize(
    ("terms", "shared", "wanted"),
    [
        ([1, 2.0**-8, 2.0**-80], 0, 1 + 2.0**-7),
        ([2.0**100, 3, -(2.0**100)], 0, 3),
        ([1, 2.0**-9], -1, 0),
        ([1], 2.0**-8, 1),
        ([1 + 2.0**-7], 2.0**-8, 1 + 2.0**-6),
        ([1], -(2.0**-133), 1),
        ([BF16_MAX], 2.0**119, np.inf),
        ([BF16_MAX, BF16_MAX], -BF16_MAX, np.inf),
    ],
)
def test_the_projection_and_the_sum_are_each_rounded(terms, shared, wanted):
    assert_same_bits(sum_and_add(terms, shared), bf16([[wanted]]))


@examples(100)
@given(generators, st.integers(128, 255), st.integers(9, 120), st.integers(-1, 1), st.integers(0, 70))
def test_a_tie_among_bf16_weights_that_cancel(rng, significand, depth, side, height):
    noise = floats(rng, 20, "spread").astype(np.float64) * 2.0 ** (height - 45)
    terms = rng.permutation([significand / 128, 2.0**-8, side * 2.0**-depth, *noise, *-noise])
    assert sum_and_add(terms, 0) == (significand + (side > 0 if side else significand % 2)) / 128


@pytest.mark.parametrize("m", [1, 3])
def test_sizes_beyond_one_chunk(m):
    rng = np.random.default_rng(0)
    routed, shared, rms_weight = operands(rng, (m, 7, 129), "ordinary", "ordinary", "ordinary")
    weight, rows = floats(rng, (7, 129)), rng.integers(0, 7, 1200)
    wanted = twins.latent_tail_bf16(routed, shared, rms_weight, weight, 1e-5)[:, rows]
    assert_same_bits(
        oracles.latent_tail_bf16(routed, shared[:, rows], rms_weight, weight[rows], 1e-5), wanted
    )


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_token_that_is_not_finite_spoils_only_its_row(bad):
    y = oracles.latent_tail_bf16(
        bf16([[bad, 1], [1, 1]]), bf16([[1], [1]]), bf16([1, 1]), bf16([[1, 1]]), 1e-9
    )
    assert_same_bits(y, bf16([[np.nan], [3]]))
