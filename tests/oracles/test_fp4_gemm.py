"""The FP4 GEMMs' oracles against sums of fractions, on operands that ml_dtypes decodes."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from kernelproof import oracles

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu


def dequantized(packed, scales):
    codes = np.stack([packed & 15, packed >> 4], -1).view(ml_dtypes.float4_e2m1fn).astype(float)
    values = codes.reshape(*scales.shape, -1) * scales.astype(float)[..., None]
    return np.vectorize(Fraction)(values.reshape(len(packed), -1))


def nearest_bf16(value):
    step = Fraction(2) ** (int(np.frexp(float(value))[1]) - 8)
    return float(round(value / step) * step)


def operands(dtype, blocks, least, most):
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(256, size=(rows, 48), dtype=np.uint8) for rows in (7, 40))
    scales = (rng.integers(least, most, (rows, blocks), dtype=np.uint8).view(dtype) for rows in (7, 40))
    return x, weight, *scales


@pytest.mark.parametrize(
    ("oracle", "arguments", "alpha"),
    [
        (oracles.gemm_mxfp4, operands(E8M0, 3, 126, 129), ()),
        (oracles.gemm_mxfp4, operands(E8M0, 3, 70, 180), ()),
        (oracles.gemm_nvfp4, operands(E4M3, 6, 0, 127), (float(np.float32(3e-7)),)),
    ],
)
def test_the_result_is_the_exact_sum_rounded_once(oracle, arguments, alpha):
    x, weight, x_scale, weight_scale = arguments
    sums = dequantized(x, x_scale) @ dequantized(weight, weight_scale).T * Fraction(*alpha or (1,))
    result = oracle(x, weight, x_scale.view(np.uint8), weight_scale.view(np.uint8), *alpha)
    assert result.dtype == ml_dtypes.bfloat16
    assert np.array_equal(result.astype(float), np.vectorize(nearest_bf16)(sums))


def test_a_nan_scale_spoils_its_row_alone_even_over_zeros():
    x, weight, x_scale, weight_scale = operands(np.uint8, 3, 126, 129)
    x[2, :16], x_scale[2, 0] = 0, 255
    spoilt = np.isnan(oracles.gemm_mxfp4(x, weight, x_scale, weight_scale).astype(float))
    assert spoilt[2].all() and spoilt.sum() == len(weight)


def test_operands_that_do_not_fit_are_refused_by_name():
    x, weight, x_scale, weight_scale = operands(E4M3, 6, 0, 127)
    with pytest.raises(ValueError, match="x_scale must be uint8 or float8_e8m0fnu"):
        oracles.gemm_mxfp4(x, weight, x_scale, weight_scale)
    with pytest.raises(ValueError, match=r"weight_scale must have shape \[40, 6\]"):
        oracles.gemm_nvfp4(x, weight, x_scale, weight_scale[:, :3], 1.0)
    with pytest.raises(ValueError, match="K must be a multiple of 16, not 94"):
        oracles.gemm_nvfp4(x[:, 1:], weight[:, 1:], x_scale, weight_scale, 1.0)
    with pytest.raises(ValueError, match="alpha must be at least"):
        oracles.gemm_nvfp4(x, weight, x_scale, weight_scale, 0.0)
