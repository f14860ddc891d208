"""Operations with indices, masks and writes in place, each with a sound kernel in torch's own words."""

import numpy as np
import torch
from torch.nn import functional

from kernelproof import formula as kp

TOKENS = kp.activations("m", "k")
SLOTS = kp.indices("m", below=("blocks", 4), distinct=True, skip=True, dtype="int64")
WRITES = [{"m": 21, "k": 40, "blocks": 70}]


@kp.operation(
    {"ids": kp.indices("m", below="vocabulary"), "table": kp.weights("vocabulary", "k")},
    shapes=[{"m": 19, "vocabulary": 300, "k": 24}],
    sweep={"m": 20, "vocabulary": 0, "k": 0},
)
def embedding(ids, table):
    return table[ids]


@embedding.sound
def embedding_kernel(ids, table):
    return functional.embedding(ids, table)


@kp.operation(
    {"x": TOKENS, "cache": kp.activations("blocks", 4, "k"), "slots": SLOTS},
    in_place=["cache"],
    shapes=WRITES,
    sweep={"m": 300, "k": 0, "blocks": 0},
)
def cache_copy(x, cache, slots):
    cache[np.divmod(slots[slots >= 0], 4)] = x[slots >= 0]


@cache_copy.sound
def cache_copy_kernel(x, cache, slots):
    real = slots >= 0
    cache[slots[real] // 4, slots[real] % 4] = x[real]


@kp.operation(
    {
        "x": TOKENS,
        "cache": kp.activations("blocks", 4, "k", dtype="fp8"),
        "slots": SLOTS,
        "scale": kp.number(0.01, 2),
    },
    in_place=["cache"],
    shapes=WRITES,
    sweep=False,
)
def cache_write(x, cache, slots, scale):
    for token, slot in enumerate(slots):
        if slot >= 0:
            cache[divmod(slot, 4)] = kp.fp8(x[token] / scale)


@cache_write.sound
def cache_write_kernel(x, cache, slots, scale):
    codes = (x.float() * (1 / scale)).clamp(-448, 448).to(cache.dtype)
    cache_copy_kernel(codes.view(torch.uint8), cache.view(torch.uint8), slots)


@kp.operation(
    {"x": TOKENS, "residual": TOKENS, "weight": kp.weights("k")},
    in_place=["residual"],
    shapes=[{"m": 19, "k": 384}],
    sweep=False,
)
def add_norm(x, residual, weight):
    residual[...] = kp.bf16(x + residual)
    return kp.bf16(residual * weight * kp.rsqrt(kp.sum(residual * residual) / x.shape[1] + 1e-6)[:, None])


@add_norm.sound
def add_norm_kernel(x, residual, weight):
    residual += x
    return functional.rms_norm(residual.float(), weight.shape, weight.float(), 1e-6).bfloat16()


def _attention_operands(dtype):
    cache = kp.activations("n", 2, 16, dtype=dtype)
    return {"q": kp.activations("m", 4, 16, dtype=dtype), "k": cache, "v": cache}


def _flash(q, k, v, scale, mask):
    """Rounds the weights before it normalizes them, and sums the unrounded ones."""
    keys, values = (each.float().repeat_interleave(2, 1) for each in (k, v))
    logits = (torch.einsum("thd,nhd->htn", q.float(), keys) * scale).masked_fill(~mask, -torch.inf)
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    mixed = torch.einsum("htn,nhd->htd", weights.to(q.dtype).float(), values) / weights.sum(-1, keepdim=True)
    return mixed.transpose(0, 1).to(q.dtype)


@kp.operation(
    _attention_operands("f16") | {"mask": kp.mask("m", "n")}, shapes=[{"m": 9, "n": 70}], sweep=False
)
def masked_attention(q, k, v, mask):
    return kp.attention(q, k, v, 0.3, mask)


@masked_attention.sound
def masked_attention_kernel(q, k, v, mask):
    return _flash(q, k, v, 0.3, mask)


@kp.operation(_attention_operands("bf16"), shapes=[{"m": 9, "n": 70}], sweep=False)
def rescaled_window_attention(q, k, v):
    """Its keys and values are computed, so sound kernels may differ in them."""
    stop = k.shape[0] - q.shape[0] + np.arange(q.shape[0]) + 1
    return kp.attention(q, kp.bf16(k / 1.3), kp.bf16(v / 0.7), 0.25, (stop - 40, stop))


@rescaled_window_attention.sound
def rescaled_window_attention_kernel(q, k, v):
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    k, v = (k.float() * (1 / 1.3)).bfloat16(), (v.float() * (1 / 0.7)).bfloat16()
    return _flash(q, k, v, 0.25, (behind >= 0) & (behind < 40))
