"""Triton's software codec, and the torch kernels' fast decode, on every bit pattern."""

import ml_dtypes
import numpy as np
import pytest
import torch

from kernelproof.kernels import _torch, _triton
from kernelproof.kernels._triton import launch

FORMATS = {torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn, torch.float8_e4m3fnuz: ml_dtypes.float8_e4m3fnuz}
pytestmark = pytest.mark.parametrize("dtype", FORMATS, ids=["ocp", "fnuz"])


@pytest.fixture
def no_hardware_conversion(monkeypatch):
    monkeypatch.setattr(launch, "_hardware_format", lambda _: None)


@pytest.mark.usefixtures("no_hardware_conversion")
@pytest.mark.parametrize("ulps", [-1, 0, 1])
def test_software_encode_on_every_bf16_pattern_and_its_neighbours(device, dtype, ulps):
    x = ((torch.arange(1 << 16, dtype=torch.int32) << 16) + ulps).view(torch.float32)
    largest = torch.finfo(dtype).max
    codes = _triton.e4m3_encode(x.to(device), dtype=dtype).cpu()
    expected = x[~x.isnan()].clamp(-largest, largest).numpy().astype(FORMATS[dtype])
    np.testing.assert_array_equal(codes.view(torch.uint8)[~x.isnan()], expected.view(np.uint8))
    assert torch.equal(codes.float().isnan(), x.isnan())


@pytest.mark.usefixtures("no_hardware_conversion")
def test_software_decode_on_every_code(device, dtype):
    codes = torch.arange(256).byte()
    values = _triton.e4m3_decode(codes.view(dtype).to(device)).cpu().numpy()
    expected = codes.numpy().view(FORMATS[dtype]).astype(np.float32)
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(np.signbit(values[values == 0]), np.signbit(expected[expected == 0]))


def test_torch_gemm_reads_every_code_alone(dtype):
    codes, one = torch.arange(256).byte().view(dtype), torch.ones(1, 1)
    values = [_torch.gemm_row(one.bfloat16(), code.view(1, 1), one[0]).item() for code in codes]
    np.testing.assert_array_equal(values, codes.float())
