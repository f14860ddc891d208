"""Faults of rotary embeddings from public bug reports."""

from functools import partial

import torch
from diagnosis.reported_faults import fault, randn


def rope(x, cos, sin):
    even, odd = x.float()[..., ::2], x.float()[..., 1::2]
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x.dtype)


def rope_example(count=1):
    angle = torch.rand(10, 16) * 6
    return *(randn(10, 32) for _ in range(count)), angle.cos(), angle.sin()


@fault("microsoft/onnxruntime#26390", rope, rope_example)
def table_not_halved(x, cos, sin):
    """The tables are read at the element's index, not at half of it."""
    at = torch.arange(16) * 2 % 16
    return rope(x, cos[:, at], sin[:, at])


@fault("vllm-project/vllm#49290", rope, rope_example)
def neox_pairs(x, cos, sin):
    """It pairs the two halves, where neighbours are to be paired."""
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()


def rope_both(q, k, cos, sin):
    (q0, q1), (k0, k1) = q.float().chunk(2, -1), k.float().chunk(2, -1)
    new_q = torch.cat([q0 * cos - q1 * sin, q0 * sin + q1 * cos], -1)
    new_k = torch.cat([k0 * cos - k1 * sin, k0 * sin + k1 * cos], -1)
    return new_q.to(q.dtype), new_k.to(k.dtype)


@fault("hpcaitech/ColossalAI#6428", rope_both, partial(rope_example, 2))
def cross_wired(q, k, cos, sin):
    """Half of each result is computed from the other tensor."""
    new_q, new_k = rope_both(q, k, cos, sin)
    mixed = torch.cat([new_q[:, :16], new_k[:, 16:]], -1)
    return mixed, mixed.clone()


def partial_rope(x, positions):
    angle = positions[:, None, None].float() * 10000.0 ** (-torch.arange(0, 24, 2).float() / 24)
    a, b, rest = x.float().split([12, 12, x.shape[-1] - 24], -1)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)


@fault("pie-project/pie#603", partial_rope, lambda: (randn(19, 3, 64), torch.randint(200, (19,))))
def frequencies_of_the_head(x, positions):
    """The frequencies' exponents are divided by the head's width of 64, not by the rotary width of 24."""
    angle = positions[:, None, None] * 10000.0 ** (-torch.arange(0, 24, 2) / x.shape[-1])
    out, a, b = x.clone(), x[..., :12].float(), x[..., 12:24].float()
    out[..., :12] = a * angle.cos() - b * angle.sin()
    out[..., 12:24] = b * angle.cos() + a * angle.sin()
    return out


def rope_by_token(x, cos, sin):
    a, b = x.float().chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


def token_rope_example():
    angle = torch.arange(21)[:, None] * 10000.0 ** (-torch.arange(20) / 20)
    return randn(21, 5, 40), angle.cos(), angle.sin()


@fault("mlfoundations/open_lm#4", rope_by_token, token_rope_example)
def position_of_the_head(x, cos, sin):
    """The tables' row is chosen by the head's index, not by the token's."""
    a, b = x.float().chunk(2, -1)
    cos, sin = cos[: x.shape[1]], sin[: x.shape[1]]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()
