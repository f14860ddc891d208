from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16

from kernelproof import oracles
from support import twins

from ._operands import BF16_MAX, assert_same_bits, bf16, examples, floats, generators, held_to_twin, kinds

# The least relative distance of a sigmoid from a rounding boundary. Float64 errs by about 2^-52.
MARGIN = Fraction(1, 2**29)


@examples(200)
@given(generators, st.integers(1, 3), st.integers(1, 5), st.integers(1, 19), kinds, kinds, kinds)
def test_gate(rng, m, n, k, hidden_kind, weight_kind, kind):
    hidden, weight = floats(rng, (m, k), hidden_kind), floats(rng, (n, k), weight_kind)
    held_to_twin("mla_gate", hidden, weight, floats(rng, (m, n), kind))


def test_every_logit_is_right_and_far_from_a_rounding_boundary():
    """The margin is what lets the oracle take its sigmoid in float64, with any platform's `exp`.

    The sigmoid rises, so if two logits round alike with the margin to spare, all between them do.
    """
    magnitudes = np.arange(0x7F80, dtype=np.uint16).view(bfloat16)
    logits = np.concatenate([-magnitudes[::-1], magnitudes])
    wanted = np.full(len(logits), np.nan)

    def settle(i):
        gate = twins.sigmoid(float(logits[i]))
        low, high = (twins.nearest(gate * (1 + side * MARGIN), twins.BF16) for side in (-1, 1))
        assert low == high, f"the sigmoid of {logits[i]} is near a rounding boundary"
        wanted[i] = low

    def fill(first, last):
        if wanted[first] == wanted[last]:
            wanted[first:last] = wanted[first]
        elif last - first > 1:
            middle = (first + last) // 2
            settle(middle)
            fill(first, middle)
            fill(middle, last)

    settle(0)
    settle(len(logits) - 1)
    fill(0, len(logits) - 1)
    got = oracles.mla_gate(bf16([[1]]), logits[:, None], bf16(np.ones((1, len(logits)))))
    assert_same_bits(got[0], bf16(wanted))


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize(
    ("terms", "logit"),
    [
        ([-64, -0.25], -64),
        ([-64, -0.25, -(2.0**-80)], -64.5),
        ([-64.5, -0.25, 2.0**-80], -64.5),
        ([2.0**100, -3, -(2.0**100)], -3),
    ],
)
def test_the_logit_is_rounded_once(terms, logit, m):
    y = held_to_twin("mla_gate", bf16(np.ones((m, len(terms)))), bf16([terms]), bf16(np.ones((m, 1))))
    assert (y == twins.nearest(twins.sigmoid(logit), twins.BF16)).all()


def test_ties_in_the_product_go_to_even():
    """The gate of this logit rounds to 3/4."""
    y = held_to_twin("mla_gate", bf16([[1]]), bf16([[1.1], [1.1]]), bf16([[174, 178]]))
    assert y.tolist() == [[130, 134]]


def test_a_logit_that_overflows_opens_or_shuts_the_gate():
    y = held_to_twin("mla_gate", bf16([[BF16_MAX]]), bf16([[2], [-2], [-2]]), bf16([[3, 3, -3]]))
    assert_same_bits(y, bf16([[3, 0.0, -0.0]]))


def test_nan_and_infinity_reach_only_their_outputs():
    y = oracles.mla_gate(bf16([[1]]), bf16([[np.nan], [0], [-200], [0]]), bf16([[1, np.inf, np.inf, 1]]))
    assert_same_bits(y, bf16([[np.nan, np.inf, np.nan, 0.5]]))
