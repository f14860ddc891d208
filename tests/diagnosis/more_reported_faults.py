"""More faults from public bug reports, over norms, attention, activations, block formats and the KV store."""

import torch
import torch.nn.functional as F
from diagnosis.reported_faults import fault, randn

from kernelproof.kernels import _torch as sound


def layer_norm(x, weight, bias):
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), 1e-5).to(x.dtype)


def _normalized(x, weight, bias, factor):
    mean = x.float().mean(-1, True)
    squares = (x - mean).square().sum(-1, True)
    return ((x - mean) * factor(squares, mean, x.shape[-1]) * weight + bias).bfloat16()


def norm_example():
    return randn(6, 80) + 0.5, randn(80), randn(80)


@fault("triton-lang/triton#9838", layer_norm, norm_example)
def padding_in_the_variance(*operands):
    """The zeros that pad a row to 128 each add the square of the mean to the variance."""
    return _normalized(*operands, lambda squares, mean, n: ((squares + 48 * mean**2) / n + 1e-5).rsqrt())


@fault("xlite-dev/LeetCUDA#309", layer_norm, norm_example)
def epsilon_on_the_count(*operands):
    """Epsilon is added to the count, and so is missing from the variance."""
    return _normalized(*operands, lambda squares, mean, n: (squares / (n + 1e-5)).rsqrt())


@fault("tensorflow/tensorflow#58863", layer_norm, norm_example)
def default_epsilon(*operands):
    """Epsilon is 0.001, whatever is asked for."""
    return _normalized(*operands, lambda squares, mean, n: (squares / n + 1e-3).rsqrt())


@fault("131250208/TPlinker-joint-extraction#37", layer_norm, norm_example)
def squared_for_a_root(*operands):
    """It divides by the square of the variance."""
    return _normalized(*operands, lambda squares, mean, n: (squares / n + 1e-5) ** -2)


@fault("deepspeedai/DeepSpeed#581", layer_norm, norm_example)
def variance_in_f16(*operands):
    """The variance is rounded to f16 before its root is taken."""
    return _normalized(*operands, lambda squares, mean, n: (squares / n + 1e-5).half().float().rsqrt())


def windowed(q, k, v, sinks):
    at = torch.arange(q.shape[1])
    seen = (at <= at[:, None]) & (at > at[:, None] - 6)
    logits = (q.float() @ k.float().mT * 0.25).masked_fill(~seen, -torch.inf)
    with_sink = torch.cat([logits, sinks[:, None, None].expand(-1, len(at), 1)], -1)
    return (with_sink.softmax(-1)[..., :-1] @ v.float()).to(q.dtype)


def _attend(q, k, v, sinks, window=6):
    at = torch.arange(q.shape[1])
    p = (q.float() @ k.float().mT / 4).where((at <= at[:, None]) & (at > at[:, None] - window), -torch.inf)
    total = torch.logaddexp(p.logsumexp(-1, True), sinks[:, None, None])
    return ((p - total).exp() @ v.float()).bfloat16()


def window_example():
    return randn(4, 20, 16), randn(4, 20, 16), randn(4, 20, 16), torch.randn(4)


@fault("sgl-project/sglang#34273", windowed, window_example)
def window_too_wide(*operands):
    """The window has one key too many."""
    return _attend(*operands, window=7)


@fault("ROCm/rocm-libraries#12227", windowed, window_example)
def sink_twice(q, k, v, sinks):
    """The sink enters the total twice."""
    return _attend(q, k, v, sinks + 0.6931472)


@fault("local-inference-lab/b12x#119", windowed, window_example)
def sink_at_another_scale(q, k, v, sinks):
    """The sink is multiplied by the softmax scale."""
    return _attend(q, k, v, sinks / 4)


@fault("vllm-project/vllm#49815", windowed, window_example)
def no_sinks(q, k, v, sinks):
    """The sinks are never read."""
    return _attend(q, k, v, torch.full_like(sinks, -torch.inf))


@fault("HKUSTDial/flash-sparse-attention#106", "kv_read")
def splits_merged_wrongly(q, k_cache, v_cache, table, lengths, starts, scale, k_scale, v_scale):
    """The maximum in each split's LSE is multiplied by the softmax scale once more."""
    out = torch.empty_like(q)
    for request, length in enumerate(lengths.tolist()):
        pages = table[request, : -(-length // k_cache.shape[1])].long()
        k, v = (each.float()[pages].flatten(0, 1)[:length] for each in (k_cache, v_cache))
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        for token in range(starts[request], starts[request + 1]):
            seen = length - int(starts[request + 1]) + token + 1
            logits = torch.einsum("hd,nhd->nh", q[token].float(), k[:seen] * k_scale) * scale
            parts = list(zip(logits.split(16), v[:seen].split(16), strict=True))
            lse = torch.stack([x.logsumexp(0) + x.amax(0) * (scale - 1) for x, _ in parts])
            means = torch.stack([(x.softmax(0)[..., None] * each).sum(0) for x, each in parts])
            out[token] = (lse.softmax(0)[..., None] * means).sum(0) * v_scale
    return out


def swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate.clamp(max=7.0)) * up.clamp(-7.0, 7.0)).to(x.dtype)


@fault("HYGON-AI/sglang-das#250", swiglu, lambda: (randn(12, 128) * 4,))
def no_clamps(x):
    """Neither half is clamped."""
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).bfloat16()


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


@fault("vllm-project/vllm#29887", "kv_store")
def no_head_offset(k, v, k_cache, v_cache, *rest):
    """Every head is written to the place of the first."""
    sound.kv_store(k[:, -1:], v[:, -1:], k_cache[:, :, :1], v_cache[:, :, :1], *rest)
