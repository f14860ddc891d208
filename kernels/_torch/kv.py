"""Store to and attention over a paged E4M3 KV cache."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import divide, matmul, narrow, widen


def _bits(x: Tensor) -> Tensor:
    """Gives a view that any torch can index, which FP8 is not."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def scatter(values: Tensor, cache: Tensor, slot_mapping: Tensor) -> None:
    """Writes each token that is not padding to its slot, rounded if the cache is E4M3."""
    # To filter out padded tokens would wait for the device. Instead each repeats a real token's write,
    # or writes slot 0 back as it is when there is no real token.
    tokens = torch.arange(len(values), device=values.device)
    tokens = torch.where(slot_mapping >= 0, tokens, slot_mapping.argmax())
    slots = slot_mapping[tokens]
    cache_bits, block_size = _bits(cache), cache.shape[1]
    new = _bits(values[tokens] if values.dtype == cache.dtype else narrow(values[tokens], cache.dtype))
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
    divide: Callable[[Tensor, float], Tensor] = divide,
) -> None:
    _validate.kv_store(k, v, k_cache, v_cache, slot_mapping)
    scatter(divide(k.float(), k_scale), k_cache, slot_mapping)
    scatter(divide(v.float(), v_scale), v_cache, slot_mapping)


def _times_reciprocal(values: Tensor, scale: float) -> Tensor:
    """Multiplies by the float32 reciprocal of the float32 scale."""
    return values * float(np.reciprocal(np.float32(scale)))


kv_store_reciprocal = partial(kv_store, divide=_times_reciprocal)


def gather(cache: Tensor, blocks: Tensor, length: int) -> Tensor:
    """Return the tokens of one request as float32 [kv_heads, length, D], touching no other slot."""
    positions, block_size = torch.arange(length, device=cache.device), cache.shape[1]
    codes = _bits(cache)[blocks[positions // block_size].long(), positions % block_size]
    return widen(codes.view(cache.dtype)).transpose(0, 1)


def attend(q: Tensor, keys: Tensor, values: Tensor, softmax_scale: float) -> Tensor:
    """Causal attention of one request's queries [Q, H, D], which are its last tokens."""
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
