import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelproof import oracles

from ._operands import (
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

QUANTIZERS = ["quantize_token", "quantize_group128", "quantize_tensor"]
tokens = st.integers(1, 3)


@examples(200)
@given(generators, tokens, st.integers(1, 5), st.integers(1, 19), kinds, kinds, formats)
def test_row_scales(rng, m, n, k, x_kind, kind, fmt):
    x, weight = codes(rng, (m, k), fmt, x_kind), codes(rng, (n, k), fmt, kind)
    held_to_twin("gemm_w8a8", x, weight, scales(rng, m, x_kind), scales(rng, n, kind), fmt=fmt)


@examples(25)
@given(generators, tokens, st.sampled_from([1, 2, 3, 3, 129]), st.integers(1, 2), kinds, kinds, formats)
def test_block_scales(rng, m, n, blocks, x_kind, kind, fmt):
    x, weight = codes(rng, (m, 128 * blocks), fmt, x_kind), codes(rng, (n, 128 * blocks), fmt, kind)
    both = scales(rng, (m, blocks), x_kind), scales(rng, (-(-n // 128), blocks), kind)
    held_to_twin("gemm_w8a8_block", x, weight, *both, fmt=fmt)


@examples(40)
@given(generators, tokens)
def test_terms_that_cancel_down_to_their_56th_bit(rng, m):
    """15 × 15 = 15 × 8 + 15 × 7, so all that is left of the sum is what a rounded term would get wrong."""
    x, weight = fp8([[15, 15, 15]] * m), fp8([[15, -8, -7]] * 4)
    got = held_to_twin("gemm_w8a8", x, weight, scales(rng, m), scales(rng, 4))
    assert not got.astype(np.float32).any()


def test_infinite_and_nan_scales_stay_in_their_rows_and_columns():
    x, weight = fp8([[1, 2], [1, 2], [1, 0]]), fp8([[1, 1], [-1, -1], [1, 1]])
    got = oracles.gemm_w8a8(x, weight, f32([1, np.inf, 1]), f32([1, np.inf, np.nan]))
    assert_same_bits(got, bf16([[3, -np.inf, np.nan], [np.inf, -np.inf, np.nan], [1, np.nan, np.nan]]))


@pytest.mark.parametrize("name", QUANTIZERS)
@examples(50)
@given(generators, tokens, st.integers(1, 70), kinds, formats, st.sampled_from([None, 224.0, 1.75]))
def test_quantizers(name, rng, m, k, kind, fmt, largest):
    k = 128 * (1 + k % 2) if name == "quantize_group128" else k
    held_to_twin(name, floats(rng, (m, k), kind), fmt=fmt, largest=largest)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_codes_saturate_at_the_declared_largest(name):
    """Only under the scale of 1 that a NaN gives can a quotient lie far past it."""
    got, scale = getattr(oracles, name)(bf16([[np.nan, 240, -1000, 2] * 32]), fmt="e4m3fnuz", largest=224)
    assert scale.item() == 1
    assert_same_bits(oracles.decode(got, "e4m3fnuz")[0, :4], f32([np.nan, 224, -224, 2]))


@pytest.mark.parametrize("largest", [0, -224, 230, 448, np.nan, np.inf])
def test_a_largest_that_is_no_code_is_refused(largest):
    with pytest.raises(ValueError, match="largest must be a positive value of E4M3FNUZ"):
        oracles.quantize_token(bf16([[1]]), fmt="e4m3fnuz", largest=largest)


@pytest.mark.parametrize(
    ("k", "x_scale", "weight_scale", "message"),
    [
        (192, (2, 1), (2, 1), "K must be a multiple of 128, not 192"),
        (128, (2,), (2, 1), r"x_scale must have shape \[2, 1\]"),
        (128, (2, 1), (1, 1), r"weight_scale must have shape \[2, 1\]"),
    ],
)
def test_misfit_blocks_are_refused(k, x_scale, weight_scale, message):
    operands = np.ones((2, k), np.uint8), np.ones((129, k), np.uint8)
    with pytest.raises(ValueError, match=message):
        oracles.gemm_w8a8_block(*operands, np.ones(x_scale, np.float32), np.ones(weight_scale, np.float32))
