"""The four Kimi-K3 operations."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.gemm import project


def kda_input(hidden: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.gemm(hidden, weight, scale, grouped=True)
    padding = -len(weight) % 16
    out = _validate.output(out, (len(hidden), len(weight) + padding), torch.bfloat16, hidden.device)
    return out.copy_(torch.nn.functional.pad(project(hidden, weight, scale), (0, padding)))


def latent_tail_bf16(
    routed: Tensor,
    shared: Tensor,
    rms_weight: Tensor,
    up_weight: Tensor,
    epsilon: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    return latent_tail_fp8(routed, shared, rms_weight, up_weight, None, epsilon, out=out)


def latent_tail_fp8(
    routed: Tensor,
    shared: Tensor,
    rms_weight: Tensor,
    up_weight: Tensor,
    up_scale: Tensor | None,
    epsilon: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Computes the latent tail. With no `up_scale`, the weights are BF16."""
    _validate.latent_tail(routed, shared, rms_weight, up_weight, up_scale)
    out = _validate.output(out, shared.shape, torch.bfloat16, shared.device)
    values = routed.float()
    inverse_rms = torch.rsqrt(values.square().mean(dim=1, keepdim=True) + epsilon)
    normed = (values * inverse_rms * rms_weight).bfloat16()
    return torch.add(project(normed, up_weight, up_scale), shared, out=out)


def mla_gate(hidden: Tensor, gate_weight: Tensor, attention: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.mla_gate(hidden, gate_weight, attention)
    out = _validate.output(out, attention.shape, torch.bfloat16, attention.device)
    gate = project(hidden, gate_weight).float().sigmoid().bfloat16()
    return torch.mul(gate, attention, out=out)
