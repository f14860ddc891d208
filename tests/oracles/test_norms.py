"""The norms' oracles, against torch's own norm in float64."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from kernelproof import oracles

EPS = 2.0**-9


@pytest.fixture
def operands():
    rng = np.random.default_rng(0)
    x, residual = rng.standard_normal((2, 5, 256)) * np.ldexp(1.0, rng.integers(-8, 4, (5, 1)))
    return [each.astype(bfloat16) for each in (x, residual, rng.standard_normal(256))]


def results(kind, adds, operands):
    """Gives the oracle's results but for the residual, which is checked here, and torch's unrounded norm."""
    x, residual, weight = operands
    total = x.astype(float) + adds * residual.astype(float)
    y = torch.rms_norm(torch.tensor(total), [256], torch.tensor(weight.astype(float)), EPS).numpy()
    if not adds:
        return getattr(oracles, f"rms_norm{kind}")(x, weight, EPS), y
    *found, stored = getattr(oracles, f"add_rms_norm{kind}")(x, residual, weight, EPS)
    assert np.array_equal(stored, x + residual)
    return found if kind else found[0], y


@pytest.mark.parametrize("adds", [False, True])
def test_the_norm_is_rounded_once(adds, operands):
    found, y = results("", adds, operands)
    assert np.array_equal(found, y.astype(bfloat16))


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("kind", ["_fp8_token", "_fp8_group128"])
def test_fp8_codes_are_of_the_unrounded_norm(kind, adds, operands):
    (codes, scale), y = results(kind, adds, operands)
    groups = y.reshape(*scale.shape, -1)
    assert np.array_equal(scale, (np.abs(groups).max(-1) / 448).astype(np.float32))
    assert np.array_equal(
        codes, (groups / scale[..., None]).astype(float8_e4m3fn).view("u1").reshape(y.shape)
    )


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype", "most"), [("_mxfp4", float4_e2m1fn, 6), ("_mxfp8", float8_e4m3fn, 448)]
)
def test_mx_codes_are_of_the_unrounded_norm(kind, dtype, most, adds, operands):
    (codes, scale), y = results(kind, adds, operands)
    blocks = y.reshape(5, 8, 32)
    exponent = np.floor(np.log2(np.abs(blocks).max(-1))) - np.floor(np.log2(most))
    wanted = (blocks / 2 ** exponent[..., None]).clip(-most, most).astype(dtype).view("u1").reshape(y.shape)
    assert np.array_equal(scale, exponent + 127)
    assert np.array_equal(codes, wanted if most > 6 else wanted[:, ::2] | wanted[:, 1::2] << 4)


def test_operands_that_do_not_fit_are_refused_by_name(operands):
    x, residual, weight = operands
    with pytest.raises(ValueError, match=r"residual must have shape \[5, 256\]"):
        oracles.add_rms_norm(x, residual[:1], weight, EPS)
    with pytest.raises(ValueError, match="K must be a multiple of 32"):
        oracles.rms_norm_mxfp4(x[:, :40], weight[:40], EPS)
    with pytest.raises(ValueError, match="eps must be at least"):
        oracles.rms_norm(x, weight, 0.0)
