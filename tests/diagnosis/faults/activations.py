"""Faults of gated activations from public bug reports."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from diagnosis.reported_faults import fault, randn


def swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate.clamp(max=7.0)) * up.clamp(-7.0, 7.0)).to(x.dtype)


@fault("HYGON-AI/sglang-das#250", swiglu, lambda: (randn(12, 128) * 4,))
def no_clamps(x):
    """Neither half is clamped."""
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).bfloat16()


def silu_and_mul(x):
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


@triton.jit
def _gated_rows(x, out, d, covered, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * d + at, mask=at < d, other=0.0).to(tl.float32)
    up = tl.load(x + row * 2 * d + d + at, mask=at < d, other=0.0).to(tl.float32)
    tl.store(out + row * d + at, (gate * tl.sigmoid(gate) * up).to(tl.bfloat16), mask=at < covered)


@fault("vllm-project/vllm-xpu-kernels#454", silu_and_mul, lambda: (randn(5, 2 * 768),))
def late_channels_unwritten(x):
    """The channels from 257 on are never written."""
    d = x.shape[1] // 2
    out = torch.empty((len(x), d), dtype=x.dtype, device=x.device)
    _gated_rows[(len(x),)](x, out, d, min(d, 257), BLOCK=1024)
    return out


@fault("1bit-MONSTER/1bit-MONSTER#1350", silu_and_mul, lambda: (randn(13, 2 * 150) * 2,))
def cubic_sigmoid(x):
    """The sigmoid comes from a clipped cubic in place of tanh, which saturates at a gate of 1.74."""
    gate, up = x.float().chunk(2, -1)
    half = gate / 2
    return (gate * (0.5 + 0.5 * (half * (1 + 0.1834 * half * half)).clamp(-1, 1)) * up).bfloat16()


def swiglu_backward(grad, gate, up):
    g, s = gate.float(), gate.float().sigmoid()
    gate_grad = grad.float() * up.float() * s * (1 + g * (1 - s))
    return gate_grad.to(gate.dtype), (grad.float() * g * s).to(up.dtype)


@fault("unslothai/unsloth#3314", swiglu_backward, lambda: tuple(randn(11, 170) for _ in range(3)))
def gradients_change_places(grad, gate, up):
    """Each of the two gradients is stored in the other one's buffer."""
    return swiglu_backward(grad, gate, up)[::-1]
