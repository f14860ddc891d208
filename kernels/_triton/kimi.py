"""The four Kimi-K3 operations: each a matrix-vector product with its own ending, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._triton.convert import round_to_bf16
from kernelproof.kernels._triton.matvec import Tuning, launch_matvec, row_sums, token_and_rows

# Tuned on an H200 at the production shapes. Each grid fits on the GPU at once, so a few more registers
# for each thread can cost a second wave: measure after any change.
_KDA = Tuning(rows=2, steps=8, warps=8)
_TAIL_BF16 = Tuning(rows=1, steps=11, warps=4)
_TAIL_FP8 = Tuning(rows=2, steps=7, warps=8)
_GATE = Tuning(rows=1, steps=1, warps=4)


@triton.jit
def _kda_input(
    out: tl.tensor,
    weight: tl.tensor,
    hidden: tl.tensor,
    scale: tl.tensor,
    padded: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    token, row = token_and_rows(PLAN)
    sums = row_sums(weight, hidden + token * PLAN.K, PLAN, group_scale=scale)
    tl.store(out + token * padded + row, tl.where(row < PLAN.N, sums, 0.0).to(tl.bfloat16), row < padded)


@triton.jit
def _latent_tail(
    out: tl.tensor,
    weight: tl.tensor,
    routed: tl.tensor,
    shared: tl.tensor,
    rms_weight: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    token, row = token_and_rows(PLAN)
    index, inside = token * PLAN.N + row, row < PLAN.N
    # Loaded first, so that nothing waits for memory after the last weights.
    row_scale = 1.0 if scale is None else tl.load(scale + row, inside)
    addend = tl.load(shared + index, inside)
    sums = row_sums(weight, routed + token * PLAN.K, PLAN, rms_weight=rms_weight, epsilon=epsilon)
    tl.store(out + index, (round_to_bf16(sums * row_scale) + addend.to(tl.float32)).to(tl.bfloat16), inside)


@triton.jit
def _mla_gate(
    out: tl.tensor, weight: tl.tensor, hidden: tl.tensor, attention: tl.tensor, PLAN: tl.constexpr
) -> None:
    token, row = token_and_rows(PLAN)
    index, inside = token * PLAN.N + row, row < PLAN.N
    gated = tl.load(attention + index, inside)
    logit = round_to_bf16(row_sums(weight, hidden + token * PLAN.K, PLAN))
    decay = tl.exp(-tl.abs(logit))
    gate = round_to_bf16(tl.where(logit >= 0, 1.0, decay) / (1 + decay))
    tl.store(out + index, (gate * gated.to(tl.float32)).to(tl.bfloat16), inside)


def kda_input(hidden: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.gemm(hidden, weight, scale, grouped=True)
    padded = triton.cdiv(len(weight), 16) * 16
    out = _validate.output(out, (len(hidden), padded), torch.bfloat16, hidden.device)
    return launch_matvec(_kda_input, _KDA, out, weight, hidden, scale, padded)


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
    tuning = _TAIL_BF16 if up_scale is None else _TAIL_FP8
    return launch_matvec(
        _latent_tail, tuning, out, up_weight, routed, shared, rms_weight, up_scale, float(epsilon)
    )


def mla_gate(hidden: Tensor, gate_weight: Tensor, attention: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.mla_gate(hidden, gate_weight, attention)
    out = _validate.output(out, attention.shape, torch.bfloat16, attention.device)
    return launch_matvec(_mla_gate, _GATE, out, gate_weight, hidden, attention)
