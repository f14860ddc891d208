"""Faults of paged KV caches from public bug reports."""

import torch
from diagnosis.reported_faults import FP8, fault, randn

from kernelproof.kernels import _torch as sound


@fault("flashinfer-ai/flashinfer#4979", "kv_read")
def no_kv_scales(*operands):
    """Both scales of the cache are ignored."""
    return sound.kv_read(*operands[:-2], 1.0, 1.0)


@fault("tile-ai/TileOPs#1268", "kv_read")
def past_the_page(q, k_cache, v_cache, block_table, *rest):
    """A tile of two pages reads on into the physically next page."""
    table = block_table.clone()
    table[:, 1::2] = (table[:, :-1:2] + 1) % len(k_cache)
    return sound.kv_read(q, k_cache, v_cache, table, *rest)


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


@fault("vllm-project/vllm#29887", "kv_store")
def no_head_offset(k, v, k_cache, v_cache, *rest):
    """Every head is written to the place of the first."""
    sound.kv_store(k[:, -1:], v[:, -1:], k_cache[:, :, :1], v_cache[:, :, :1], *rest)


def scaled_store(k, v, k_cache, v_cache, slots, k_scale, v_scale):
    page, place = slots // k_cache.shape[1], slots % k_cache.shape[1]
    k_cache[page, place] = (k.float() / k_scale).clamp(-448, 448).to(FP8)
    v_cache[page, place] = (v.float() / v_scale).clamp(-448, 448).to(FP8)
    return k_cache, v_cache


def store_example():
    caches = (randn(5, 8, 3, 24, dtype=FP8) for _ in range(2))
    scales = torch.tensor([0.021]), torch.tensor([0.034])
    return randn(27, 3, 24), randn(27, 3, 24), *caches, torch.randperm(40)[:27], *scales


@fault("sgl-project/sglang#26852", scaled_store, store_example)
def values_at_the_key_scale(k, v, k_cache, v_cache, slots, k_scale, v_scale):
    """The values are quantized with the keys' scale."""
    return scaled_store(k, v, k_cache, v_cache, slots, k_scale, k_scale)
