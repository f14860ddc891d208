"""Faults of scaled and quantized GEMMs from public bug reports."""

import torch
import torch.nn.functional as F
from diagnosis.reported_faults import fault, randn

from kernelproof.kernels import _torch as sound


@fault("pytorch/pytorch#159940", "gemm_w8a8")
def one_scale_for_all(x, weight, x_scale, weight_scale):
    """Row-wise weight scales are taken for one scale of the tensor."""
    return sound.gemm_w8a8(x, weight, x_scale, weight_scale[:1].expand(len(weight)).contiguous())


@fault("ModelTC/LightX2V#896", "gemm_w8a8")
def scale_of_the_tile(x, weight, x_scale, weight_scale):
    """Each row takes the scale of its tile's first row."""
    return sound.gemm_w8a8(x, weight, x_scale[torch.arange(len(x)) // 16 * 16], weight_scale)


@fault("pytorch/pytorch#188841", "gemm_row")
def dead_columns(x, weight, scale):
    """Every fourth column is zero."""
    y = sound.gemm_row(x, weight, scale)
    y[:, 3::4] = 0
    return y


@fault("pytorch/pytorch#193802", "gemm_w8a8_block")
def column_major_scales(x, weight, x_scale, weight_scale):
    """The activations' scales are read as column-major."""
    return sound.gemm_w8a8_block(x, weight, x_scale.reshape(x_scale.shape[::-1]).T.contiguous(), weight_scale)


@fault("sgl-project/sglang#39626", "gemm_group64")
def tile_of_two_groups(x, weight, scale):
    """A tile of K spans two groups, and takes the first one's scale."""
    return sound.gemm_group64(x, weight, scale[:, torch.arange(scale.shape[1]) // 2 * 2])


@fault("meta-pytorch/applied-ai#25", "gemm_row")
def tiles_never_launched(x, weight, scale):
    """A wrong map from programs to tiles leaves some tiles unwritten."""
    y = sound.gemm_row(x, weight, scale)
    out, down, across = torch.empty_like(y), -(-len(x) // 16), -(-len(weight) // 16)
    for program in range(down * across):
        i, j = program % across * 16, program // down * 16
        out[i : i + 16, j : j + 16] = y[i : i + 16, j : j + 16]
    return out


@fault("huggingface/kernels-community#1153", "gemm_row")
def overhang(x, weight, scale):
    """A store with no mask on N lands in the first columns of the next row."""
    y = sound.gemm_row(x, weight, scale)
    spill = min(-len(weight) % 16, len(weight))
    y[1:, :spill] = y[:-1, :spill].clone()
    return y


def linear(x, weight, bias):
    return F.linear(x.float(), weight.float(), bias.float()).to(x.dtype)


def linear_example():
    return randn(40, 96), randn(48, 96) / 8, randn(48)


@fault("ROCm/tritonBLAS#67", linear, linear_example)
def no_bias_in_shared_tiles(x, weight, bias):
    """The tiles that several programs share get no bias."""
    y = linear(x, weight, bias)
    y[32:, 16:] = linear(x, weight, bias * 0)[32:, 16:]
    return y


@fault("microsoft/onnxruntime#26461", linear, linear_example)
def bias_in_each_split(x, weight, bias):
    """Each of three splits of K adds the bias."""
    parts = zip(x.float().chunk(3, 1), weight.float().chunk(3, 1), strict=True)
    return sum(a @ b.T + bias for a, b in parts).bfloat16()


def block_gemm(x, weight, scale, global_scale):
    return (x.float() @ (weight.float() * scale.repeat_interleave(16, 1)).T * global_scale).to(x.dtype)


def block_example():
    return randn(9, 96), randn(40, 96), torch.rand(40, 6) + 0.25, torch.tensor([0.01])


@fault("modular/modular#6600", block_gemm, block_example)
def global_scale_inverted(x, weight, scale, global_scale):
    """The global scale is used as its reciprocal."""
    return block_gemm(x, weight, scale, 1 / global_scale)


@fault("ROCm/aiter#2900", block_gemm, block_example)
def padded_scale_stride(x, weight, scale, global_scale):
    """The scales are read with a row stride padded to 8."""
    flat = F.pad(scale.flatten(), (0, 80), value=1.0)
    return block_gemm(x, weight, flat.view(40, 8)[:, :6], global_scale)


@fault("vllm-project/vllm#37135", block_gemm, block_example)
def f16_before_the_scale(x, weight, scale, global_scale):
    """The sum is cast to f16 before the global scale is applied."""
    total = x.float() @ (weight.float() * scale.repeat_interleave(16, 1)).T
    return (total.half().float() * global_scale).bfloat16()


@fault("NVIDIA/cutlass#3394", "gemm_w8a8_block")
def scales_of_the_raw_block(x, weight, x_scale, weight_scale):
    """Each tile takes its scales by its place before the swizzle, which halves the index along N."""
    return sound.gemm_w8a8_block(x, weight, x_scale, weight_scale[torch.arange(len(weight_scale)) // 2])


@fault("NVIDIA/cutlass#3536", "gemm_w8a8")
def k_tail_skipped(x, weight, x_scale, weight_scale):
    """Only whole tiles of 64 along K are summed, and the rest of K is dropped."""
    whole = x.shape[1] // 64 * 64
    kept = x.float()
    kept[:, whole:] = 0
    return sound.gemm_w8a8(kept.to(x.dtype), weight, x_scale, weight_scale)


def _nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(1).float()


def int4_gemm(x, packed, scale):
    return (x.float() @ ((_nibbles(packed) - 8) * scale.repeat_interleave(32, 1)).T).to(x.dtype)


def int4_example():
    return randn(7, 160), torch.randint(256, (45, 80), dtype=torch.uint8), torch.rand(45, 5) / 8 + 0.02


@fault("ROCm/hip-ep#178", int4_gemm, int4_example)
def nibbles_sign_extended(x, packed, scale):
    """The nibbles are read as two's complement, though they are unsigned with a zero point of 8."""
    codes = _nibbles(packed)
    return (x.float() @ (codes.where(codes < 8, codes - 16) * scale.repeat_interleave(32, 1)).T).bfloat16()


def zero_point_gemm(x, codes, zeros, scale):
    return (x.float() @ (codes.float() - zeros.float()[:, None]).T * scale).to(x.dtype)


def zero_point_example():
    codes, zeros = torch.randint(256, (75, 90)), torch.randint(96, 160, (75,))
    return randn(3, 90), codes.to(torch.uint8), zeros.to(torch.uint8), torch.rand(75) / 100 + 0.002


@fault("robertknight/rten#539", zero_point_gemm, zero_point_example)
def zero_points_of_the_first_tile(x, codes, zeros, scale):
    """Every tile of 32 columns takes the zero points of the first tile."""
    return zero_point_gemm(x, codes, zeros[torch.arange(len(zeros)) % 32], scale)
