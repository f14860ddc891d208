"""Faults of norms from public bug reports."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from diagnosis.reported_faults import fault, randn


def rms_norm(x, weight):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


def norm_example():
    return randn(6, 320), randn(320)


@fault("mosaicml/llm-foundry#372", rms_norm, norm_example)
def divides_by_rsqrt(x, weight):
    """It divides by the reciprocal root."""
    return (x.float() / (x.float().square().mean(-1, True) + 1e-6).rsqrt() * weight).bfloat16()


@fault("ggml-org/llama.cpp#27798", rms_norm, norm_example)
def weight_wraps(x, weight):
    """The weight's index starts anew in each block of 128."""
    return rms_norm(x, weight[torch.arange(len(weight)) % 128])


@fault("intel/llm-scaler#510", rms_norm, norm_example)
def long_rows(x, weight):
    """The sum of squares stops after 256 columns."""
    total = x.float()[:, :256].square().sum(-1, True)
    return (x.float() * (total / x.shape[1] + 1e-6).rsqrt() * weight).bfloat16()


def add_and_norm(x, residual, weight):
    h = x.float() + residual.float()
    centred = h - h.mean(-1, keepdim=True)
    return (centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5) * weight.float()).to(x.dtype)


@fault("NVIDIA/FasterTransformer#466", add_and_norm, lambda: (randn(6, 96), randn(6, 96), randn(96)))
def mean_of_the_input(x, residual, weight):
    """The mean is that of the input, without the residual."""
    centred = x.float() + residual - x.float().mean(-1, True)
    return (centred * (centred.square().mean(-1, True) + 1e-5).rsqrt() * weight).bfloat16()


def layer_norm(x, weight, bias):
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), 1e-5).to(x.dtype)


def _normalized(x, weight, bias, factor):
    mean = x.float().mean(-1, True)
    squares = (x - mean).square().sum(-1, True)
    return ((x - mean) * factor(squares, mean, x.shape[-1]) * weight + bias).bfloat16()


def layer_norm_example():
    return randn(6, 80) + 0.5, randn(80), randn(80)


@fault("triton-lang/triton#9838", layer_norm, layer_norm_example)
def padding_in_the_variance(*operands):
    """The zeros that pad a row to 128 each add the square of the mean to the variance."""
    return _normalized(*operands, lambda squares, mean, n: ((squares + 48 * mean**2) / n + 1e-5).rsqrt())


@fault("xlite-dev/LeetCUDA#309", layer_norm, layer_norm_example)
def epsilon_on_the_count(*operands):
    """Epsilon is added to the count, and so is missing from the variance."""
    return _normalized(*operands, lambda squares, mean, n: (squares / (n + 1e-5)).rsqrt())


@fault("tensorflow/tensorflow#58863", layer_norm, layer_norm_example)
def default_epsilon(*operands):
    """Epsilon is 0.001, whatever is asked for."""
    return _normalized(*operands, lambda squares, mean, n: (squares / n + 1e-3).rsqrt())


@fault("131250208/TPlinker-joint-extraction#37", layer_norm, layer_norm_example)
def squared_for_a_root(*operands):
    """It divides by the square of the variance."""
    return _normalized(*operands, lambda squares, mean, n: (squares / n + 1e-5) ** -2)


@fault("deepspeedai/DeepSpeed#581", layer_norm, layer_norm_example)
def variance_in_f16(*operands):
    """The variance is rounded to f16 before its root is taken."""
    return _normalized(*operands, lambda squares, mean, n: (squares / n + 1e-5).half().float().rsqrt())


@fault("flashinfer-ai/flashinfer#2385", "add_rms_norm_in_place")
def residual_never_written(x, residual, weight, eps):
    """The sum is normalized, but it is not written back into the residual."""
    h = x.double() + residual.double()
    return (h * (h.square().mean(-1, True) + eps).rsqrt() * weight.double()).float().bfloat16()


def strided_rms_norm(x, weight):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * weight.float()).to(x.dtype)


@triton.jit
def _two_pass_norm(x, weight, out, row_stride, column_stride, n, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x += row * row_stride
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        h = tl.load(x + at * column_stride, mask=at < n, other=0.0).to(tl.float32)
        squares += h * h
    factor = tl.rsqrt(tl.sum(squares) / n + 1e-6)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        h = tl.load(x + at, mask=at < n, other=0.0).to(tl.float32)
        w = tl.load(weight + at, mask=at < n, other=0.0).to(tl.float32)
        tl.store(out + row * n + at, (h * factor * w).to(tl.bfloat16), mask=at < n)


@fault("ModelTC/LightLLM#1467", strided_rms_norm, lambda: (randn(203, 13).T, randn(203)))
def second_pass_without_stride(x, weight):
    """The pass that normalizes reads x with a column stride of 1. The sum of squares uses the true stride."""
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _two_pass_norm[(len(x),)](x, weight, out, *x.stride(), x.shape[1], BLOCK=128)
    return out


def gemma_norm(x, weight):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + weight.float())).to(x.dtype)


@fault("linkedin/Liger-Kernel#74", gemma_norm, lambda: (randn(11, 300), randn(300) / 2))
def weight_without_offset(x, weight):
    """It multiplies by the weight, not by 1 + weight."""
    return (x.float() * (x.float().square().mean(-1, True) + 1e-6).rsqrt() * weight).bfloat16()


def _through_the_norm(grad, h, weight):
    factor = torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    normal, weighted = h * factor, grad * weight
    return (weighted - normal * (normal * weighted).mean(-1, keepdim=True)) * factor


def prenorm_backward(grad, residual_grad, h, weight):
    return (_through_the_norm(grad.float(), h.float(), weight.float()) + residual_grad.float()).to(h.dtype)


@fault("Dao-AILab/quack#53", prenorm_backward, lambda: (*(randn(9, 200) for _ in range(3)), randn(200)))
def residual_grad_added_first(grad, residual_grad, h, weight):
    """The residual's gradient is added before the norm's backward step, not after it."""
    return _through_the_norm(grad.float() + residual_grad, h.float(), weight.float()).bfloat16()


def four_group_norm(x):
    return F.group_norm(x.float(), 4, eps=1e-5).to(x.dtype)


@fault("ggml-org/llama.cpp#10496", four_group_norm, lambda: (randn(3, 12, 50) + 0.5,))
def group_runs_over(x):
    """A group's range ends at a multiple of 64, so its sums take in the first 42 elements of the next."""
    groups = x.float().reshape(len(x) * 4, -1)
    size = groups.shape[1]
    at = torch.arange(len(groups))[:, None] * size + torch.arange(-(-size // 64) * 64)
    inside = at < x.numel()
    read = groups.flatten()[at.clamp_max(x.numel() - 1)]
    mean = read.where(inside, 0.0).sum(-1, True) / size
    variance = (read - mean).where(inside, 0.0).square().sum(-1, True) / size
    return ((groups - mean) * (variance + 1e-5).rsqrt()).reshape(x.shape).bfloat16()
