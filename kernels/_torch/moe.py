"""The routers of a mixture of experts, and its experts with MXFP4 weights."""

import torch
from torch import Tensor
from torch.nn import functional

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import matmul, scale_blocks_
from kernelproof.kernels._torch.block_formats import dequantize_fp4
from kernelproof.kernels._torch.block_quantizers import E2M1, E4M3, quantize_blocks

_ACTIVATION_FORMATS = {"a4": E2M1, "a8": E4M3}  # by a word of the contract's variant


def moe_routing(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor]:
    _validate.routing(logits, torch.float32, top_k, bias)
    scores = logits.contiguous().sigmoid()
    ids = (scores + bias).topk(top_k).indices
    chosen = scores.gather(1, ids)
    return chosen / chosen.sum(1, keepdim=True) * scale, ids.int()


def moe_routing_softmax(logits: Tensor, top_k: int, *, variant: str | None = None) -> tuple[Tensor, Tensor]:
    _validate.routing(logits, torch.float32, top_k)
    chosen, ids = logits.contiguous().softmax(1).topk(top_k)
    return chosen if variant == "unnormalized" else chosen / chosen.sum(1, keepdim=True), ids.int()


def moe_routing_gpt_oss(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    _validate.routing(logits, torch.bfloat16, top_k)
    chosen, ids = logits.contiguous().topk(top_k)
    return chosen.float().softmax(1).bfloat16(), ids.int()


def moe_mxfp4(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    variant: str | None = None,
    ties: str = "even",
    out: Tensor | None = None,
) -> Tensor:
    return _experts(x, (w1, w2), (w1_scale, w2_scale), (), topk_weights, topk_ids, variant, ties, out)


def moe_mxfp4_gpt_oss(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    w1_bias: Tensor,
    w2_bias: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    variant: str | None = None,
    ties: str = "even",
    out: Tensor | None = None,
) -> Tensor:
    return _experts(
        x, (w1, w2), (w1_scale, w2_scale), (w1_bias, w2_bias), topk_weights, topk_ids, variant, ties, out
    )


def _experts(
    x: Tensor,
    weights: tuple[Tensor, Tensor],
    scales: tuple[Tensor, Tensor],
    biases: tuple[Tensor, ...],
    topk_weights: Tensor,
    topk_ids: Tensor,
    variant: str | None,
    ties: str,
    out: Tensor | None,
) -> Tensor:
    """Gives the weighted sum of each token's experts. With biases, the experts are gpt-oss's."""
    _validate.experts(x, *weights, *scales, topk_weights, topk_ids, *biases)
    out, words = _validate.output(out, x.shape, x.dtype, x.device), (variant or "").split("-")
    element = next((each for word, each in _ACTIVATION_FORMATS.items() if word in words), None)

    def linear(layer: int, expert: int, values: Tensor) -> Tensor:
        if element:
            values = scale_blocks_(*quantize_blocks(values, _validate.MX_BLOCK, element, "rceil", ties))
        matrix = dequantize_fp4(weights[layer][expert], scales[layer][expert])
        return matmul(values, matrix.T) + (biases[layer][expert] if biases else 0)

    tokens, total = x.contiguous().float(), x.new_zeros(x.shape, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        rows, slots = (topk_ids == expert).nonzero(as_tuple=True)
        hidden = _activated(linear(0, expert, tokens[rows]), "gpt-oss" if biases else words[0])
        down = linear(1, expert, hidden)
        total[rows] += down * topk_weights[rows, slots, None]
    return out.copy_(total)


def _activated(gate_up: Tensor, activation: str) -> Tensor:
    if activation == "gpt-oss":
        gate, up = gate_up[:, ::2].clamp(max=7), gate_up[:, 1::2].clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    gate, up = gate_up.chunk(2, dim=1)
    if activation == "situ":
        return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()
    if activation == "gelu":
        return functional.gelu(gate.double(), approximate="tanh").float() * up
    return functional.silu(gate) * up
