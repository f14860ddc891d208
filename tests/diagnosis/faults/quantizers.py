"""Faults of quantizers from public bug reports."""

import torch
import triton
import triton.language as tl
from diagnosis.reported_faults import FP8, fault, randn

from kernelproof.kernels import _torch as sound


def _quantized(groups, amax, largest=448):
    scale = torch.where(amax > 0, (amax / largest).clamp_min(2.0**-126), 1.0)
    return (groups / scale[..., None]).clamp(-largest, largest).to(FP8), scale


@fault("vllm-project/vllm-xpu-kernels#520", "quantize_group128")
def amax_of_one_subgroup(x):
    """The amax covers only the first 64 of a group."""
    groups = x.float().reshape(len(x), -1, 128)
    codes, scale = _quantized(groups, groups[..., :64].abs().amax(-1))
    return codes.reshape(x.shape), scale


@fault("ROCm/aiter#4506", "quantize_group128")
def scales_written_transposed(x):
    """The scales are written column-major and returned as row-major."""
    codes, scale = sound.quantize_group128(x)
    return codes, scale.T.contiguous().view(scale.shape)


@fault("sgl-project/sglang#30900", "quantize_token")
def largest_of_fnuz(x):
    """It takes 224 for the largest code, not 448."""
    return _quantized(x.float(), x.float().abs().amax(-1), 224)


@fault("ModelTC/LightLLM#943", "quantize_token")
def amax_without_abs(x):
    """The amax is the largest value of a row, not the largest magnitude."""
    amax = x.float().amax(-1).clamp_min(0)
    scale = torch.where(amax > 0, (amax / 448).clamp_min(2.0**-126), 1.0)
    return (x.float() / scale[:, None]).clamp(-448, 448).to(FP8), scale


def _mxfp8(x, to_integer):
    blocks = x.double().reshape(len(x), -1, 32)
    exponent = to_integer((blocks.abs().amax(-1) / 448).log2()).nan_to_num(0).clamp(-127, 127)
    codes = (blocks / exponent.exp2()[..., None]).clamp(-448, 448).float().to(FP8)
    return codes.reshape(x.shape), (exponent + 127).to(torch.uint8)


@fault("ml-explore/mlx#4353", "quantize_mxfp8")
def exponent_to_nearest(x):
    """The logarithm of amax / 448 is rounded to nearest, not up, so the largest elements may saturate."""
    return _mxfp8(x, torch.round)


def int8_by_row(x):
    scale = (x.float().abs().amax(-1) / 127).clamp_min(1e-6)
    return (x.float() / scale[:, None]).round().clamp(-128, 127).to(torch.int8), scale


@triton.jit
def _int8_rows(x, codes, scales, n, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    h = tl.load(x + row * n + at, mask=at < n, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(h)) / 127.0, 1e-6)
    tl.store(scales + row, scale)
    tl.store(codes + row * n + at, tl.clamp(h / scale, -128.0, 127.0).to(tl.int8), mask=at < n)


@fault("vllm-project/vllm#45361", int8_by_row, lambda: (randn(37, 80),))
def int8_truncated(x):
    """The scaled values are cut toward zero by the cast to int8, not rounded to nearest."""
    codes = torch.empty(x.shape, dtype=torch.int8, device=x.device)
    scales = torch.empty(len(x), device=x.device)
    _int8_rows[(len(x),)](x, codes, scales, x.shape[1], BLOCK=128)
    return codes, scales
