"""Faults of attention from public bug reports."""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from diagnosis.reported_faults import fault, randn


def attention(q, k, v, v_scale):
    logits = q.float() @ k.float().transpose(-1, -2) * q.shape[-1] ** -0.5
    hidden = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).triu(1)
    weights = logits.masked_fill(hidden, float("-inf")).softmax(-1)
    return (weights @ v.float() * v_scale[:, None, None]).to(q.dtype)


def attention_example():
    return randn(4, 12, 16), randn(4, 12, 16), randn(4, 12, 16), torch.rand(4) + 0.5


@fault("ROCm/aiter#3894", attention, attention_example)
def scale_of_another_head(q, k, v, v_scale):
    """A wrong flat index takes the scale of head h // 2."""
    return attention(q, k, v, v_scale[torch.arange(4) // 2])


@fault("Dao-AILab/flash-attention#2528", attention, attention_example)
def packed_causal_limit(q, k, v, v_scale):
    """The causal limit of a row is its index divided by the group size."""
    at = torch.arange(12)
    logits = (q.float() @ k.float().mT / 4).masked_fill(at > at[:, None] // 2, -torch.inf)
    return (logits.softmax(-1) @ v.float() * v_scale[:, None, None]).bfloat16()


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


def _ragged(q, k, v, starts_q, starts_k, scale, causal, window, sinks, top_left=False, first_max=-torch.inf):
    out = q.new_empty(*q.shape[:2], v.shape[-1])
    group = q.shape[1] // k.shape[1]
    for (q0, q1), (k0, k1) in zip(pairwise(starts_q.tolist()), pairwise(starts_k.tolist()), strict=True):
        keys, values = (each[k0:k1].float().repeat_interleave(group, 1) for each in (k, v))
        logits = torch.einsum("qhd,khd->hqk", q[q0:q1].float(), keys) * scale
        at = torch.arange(k1 - k0)
        last = torch.arange(q1 - q0)[:, None] + (0 if top_left else (k1 - k0) - (q1 - q0))
        if causal:
            logits = logits.masked_fill(at > last, -torch.inf)
        if window:
            logits = logits.masked_fill(at <= last - window, -torch.inf)
        top = torch.maximum(logits.amax(-1, True), sinks[:, None, None]).clamp_min(first_max)
        p = (logits - top).exp()
        total = p.sum(-1, True) + (sinks[:, None, None] - top).exp()
        out[q0:q1] = torch.einsum("hqk,khd->qhd", torch.where(total > 0, p / total, 0.0), values)
    return out


@fault("gittensor-ai-lab/sparkinfer#3", "attention")
def causal_from_the_top_left(*operands):
    """Query i is taken to stand at key i, though the queries are the last tokens of their request."""
    return _ragged(*operands, top_left=True)


@fault("flashinfer-ai/flashinfer#4267", "attention")
def finite_first_maximum(*operands):
    """The running maximum of the unscaled logits starts at -50000, so a row far below that gives zeros."""
    return _ragged(*operands, first_max=-5e4 * operands[5])


def one_query_attention(q, k, v):
    logits = torch.einsum("hd,hnd->hn", q.float(), k.float()) * q.shape[-1] ** -0.5
    return torch.einsum("hn,hnd->hd", logits.softmax(-1), v.float()).to(q.dtype)


@triton.jit
def _online_decode(q, k, v, out, n, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    head, d = tl.program_id(0), tl.arange(0, D)
    query = tl.load(q + head * D + d).to(tl.float32)
    top, total, acc = float("-inf"), 0.0, tl.zeros([D], tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        place = (head * n + at[:, None]) * D + d[None, :]
        keys = tl.load(k + place, mask=at[:, None] < n, other=0.0).to(tl.float32)
        values = tl.load(v + place, mask=at[:, None] < n, other=0.0).to(tl.float32)
        logits = tl.where(at < n, tl.sum(keys * query[None, :], 1) * scale, float("-inf"))
        top = tl.maximum(top, tl.max(logits))
        p = tl.exp(logits - top)
        total += tl.sum(p)
        acc += tl.sum(p[:, None] * values, 0)
    tl.store(out + head * D + d, (acc / total).to(tl.bfloat16))


@fault("paiml/aprender#2753", one_query_attention, lambda: (randn(6, 32), randn(6, 75, 32), randn(6, 75, 32)))
def never_rescaled(q, k, v):
    """When the running maximum rises, the earlier blocks' total and accumulator are not rescaled."""
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    _online_decode[(len(q),)](q, k, v, out, k.shape[1], q.shape[1] ** -0.5, D=q.shape[1], BLOCK=16)
    return out


def causal_with_lse(q, k, v):
    logits = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    logits = logits.masked_fill(torch.ones(logits.shape[1:], dtype=torch.bool).triu(1), -torch.inf)
    return (logits.softmax(-1) @ v.float()).to(q.dtype), logits.logsumexp(-1)


@triton.jit
def _base2_prefill(q, k, v, out, lse, n, scale, D: tl.constexpr, BLOCK: tl.constexpr):
    head, at = tl.program_id(0), tl.arange(0, BLOCK)
    place, inside = (head * n + at[:, None]) * D + tl.arange(0, D)[None, :], at[:, None] < n
    queries = tl.load(q + place, mask=inside, other=0.0)
    keys = tl.load(k + place, mask=inside, other=0.0)
    values = tl.load(v + place, mask=inside, other=0.0)
    logits = tl.dot(queries, tl.trans(keys)) * (scale * 1.4426950408889634)
    logits = tl.where(at[None, :] <= at[:, None], logits, float("-inf"))
    top = tl.max(logits, 1)
    p = tl.exp2(logits - top[:, None])
    total = tl.sum(p, 1)
    tl.store(out + place, (tl.dot(p.to(tl.bfloat16), values) / total[:, None]).to(tl.bfloat16), mask=inside)
    tl.store(lse + head * n + at, top + tl.log2(total), mask=at < n)


@fault("lightseekorg/tokenspeed#571", causal_with_lse, lambda: tuple(randn(3, 27, 32) for _ in range(3)))
def lse_left_in_base_2(q, k, v):
    """The log-sum-exp is stored in base 2, without the factor ln 2. The attention itself is right."""
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    lse = torch.empty(q.shape[:2], device=q.device)
    _base2_prefill[(len(q),)](q, k, v, out, lse, q.shape[1], q.shape[2] ** -0.5, D=q.shape[2], BLOCK=32)
    return out, lse


def capped_attention(q, k, v, cap):
    logits = cap * torch.tanh(q.float() @ k.float().mT * q.shape[-1] ** -0.5 / cap)
    logits = logits.masked_fill(torch.ones(logits.shape[1:], dtype=torch.bool).triu(1), -torch.inf)
    return (logits.softmax(-1) @ v.float()).to(q.dtype)


def _masked_logits(q, k):
    at = torch.arange(q.shape[1])
    return (q.float() @ k.float().mT * q.shape[-1] ** -0.5).where(at <= at[:, None], -torch.inf)


def capped_example():
    return randn(3, 29, 24) * 2, randn(3, 29, 24), randn(3, 29, 24), 5.0


@fault("flashinfer-ai/flashinfer#350", capped_attention, capped_example)
def cap_after_the_mask(q, k, v, cap):
    """The soft cap comes after the causal mask, so hidden keys get the finite logit -cap."""
    return ((cap * (_masked_logits(q, k) / cap).tanh()).softmax(-1) @ v.float()).bfloat16()


@fault("kekzl/imp#688", capped_attention, capped_example)
def cap_dropped(q, k, v, cap):
    """The soft cap is never applied."""
    return (_masked_logits(q, k).softmax(-1) @ v.float()).bfloat16()
