"""The write to a paged E4M3 KV cache, and attention over it."""

import itertools
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._registry import RECIPROCAL
from kernelproof.kernels._torch.arithmetic import divide, indexable, matmul, narrow, widen


def over_scale(values: Tensor, scale: float, variant: str | None) -> Tensor:
    """Divides in float32, or multiplies by the float32 scale's reciprocal if the variant asks for that."""
    if variant in RECIPROCAL:
        return values.float() * float(np.reciprocal(np.float32(scale)))
    return divide(values.float(), scale)


def scatter(values: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    """Writes each token that is not padding to its slot, rounded if the cache is E4M3."""
    # To filter out padded tokens would wait for the device. Instead each repeats a real token's write,
    # or writes slot 0 back as it is when there is no real token.
    tokens = torch.arange(len(values), device=values.device)
    tokens = torch.where(slot_mapping >= 0, tokens, slot_mapping.argmax())
    slots = slot_mapping[tokens]
    cache_bits, block_size = indexable(cache), cache.shape[1]
    new = indexable(values[tokens] if values.dtype == cache.dtype else narrow(values[tokens], cache.dtype))
    new = torch.where(slots[:, None, None] >= 0, new, cache_bits[0, 0])
    slots = slots.clamp(min=0)
    cache_bits[slots // block_size, slots % block_size] = new


def kv_store(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: float,
    v_scale: float,
    *,
    variant: str | None = None,
) -> None:
    _validate.kv_store(k, v, k_cache, v_cache, slot_mapping)
    scatter(over_scale(k, k_scale, variant), k_cache, slot_mapping)
    scatter(over_scale(v, v_scale, variant), v_cache, slot_mapping)


kv_store_reciprocal = partial(kv_store, variant="reciprocal")


def gather(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """Gives the tokens of one request as float32 [kv_heads, length, D], touching no other slot."""
    positions, block_size = torch.arange(length, device=cache.device), cache.shape[1]
    codes = indexable(cache)[blocks[positions // block_size].long(), positions % block_size]
    return widen(codes.view(cache.dtype)).transpose(0, 1)


def attend(q: Tensor, keys: Tensor, values: Tensor, softmax_scale: float) -> Tensor:
    """Gives the causal attention of one request's queries [Q, H, D], which are its last tokens."""
    (queries, heads, _), (kv_heads, length, head_size) = q.shape, keys.shape
    rows = q.transpose(0, 1).reshape(kv_heads, -1, head_size)
    logits = matmul(rows, keys.mT).view(heads, queries, length) * softmax_scale
    future = q.new_ones((queries, length), dtype=torch.bool).triu(length - queries + 1)
    weights = logits.masked_fill(future, -torch.inf).softmax(dim=2)
    return matmul(weights.view(kv_heads, -1, length), values).view(heads, queries, -1).transpose(0, 1)


def kv_read(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    softmax_scale: float,
    k_scale: float,
    v_scale: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Reads the lengths on the host, so it cannot be captured in a graph."""
    _validate.kv_read(q, k_cache, v_cache, block_table, seq_lens, query_start)
    out = _validate.output(out, q.shape, q.dtype, q.device)
    spans = itertools.pairwise(query_start.tolist())
    for blocks, length, (start, stop) in zip(block_table, seq_lens.tolist(), spans, strict=True):
        if start < stop:
            keys = gather(k_cache, blocks, length) * k_scale
            values = gather(v_cache, blocks, length) * v_scale
            out[start:stop] = attend(q[start:stop].float(), keys, values, softmax_scale)
    return out
