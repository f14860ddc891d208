"""Store to and attention over a paged E4M3 KV cache. The caches may have any strides.

Sizes are arguments and not constants, since compiling for each shape would take most of a check's time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._triton.convert import store_e4m3, widen
from kernelproof.kernels._triton.launch import codes_argument, is_fnuz, launch

_STORE_BLOCK = 1 << 9


@triton.jit
def _cache_offset(
    strides: tl.tuple, block: tl.tensor, within: tl.tensor, head: tl.tensor, channel: tl.tensor
) -> tl.tensor:
    slot = block.to(tl.int64) * strides[0] + within.to(tl.int64) * strides[1]
    return slot + (head.to(tl.int64) * strides[2] + channel.to(tl.int64) * strides[3])


@triton.jit(do_not_specialize=["size", "blocks", "page", "kv_heads"])
def _store(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slot_mapping: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    size: tl.tensor,
    blocks: tl.tensor,
    page: tl.tensor,
    kv_heads: tl.tensor,
    head_size: tl.tensor,
    FNUZ: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slot_mapping + index // (kv_heads * head_size), index < size, -1)
    block, within, head, channel = slot // page, slot % page, index // head_size % kv_heads, index % head_size
    mask = (slot >= 0) & (block < blocks)
    keys = tl.div_rn(tl.load(k + index, mask).to(tl.float32), k_scale)
    store_e4m3(k_cache + _cache_offset(k_strides, block, within, head, channel), keys, mask, FNUZ)
    values = tl.div_rn(tl.load(v + index, mask).to(tl.float32), v_scale)
    store_e4m3(v_cache + _cache_offset(v_strides, block, within, head, channel), values, mask, FNUZ)


def kv_store(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    """Stores K and V with the software codec, so that every GPU writes the same bytes."""
    _validate.kv_store(k, v, k_cache, v_cache, slot_mapping)
    launch(
        _store,
        triton.cdiv(k.numel(), _STORE_BLOCK),
        k.contiguous(),
        v.contiguous(),
        k_cache.view(torch.uint8),
        v_cache.view(torch.uint8),
        slot_mapping.contiguous(),
        float(k_scale),
        float(v_scale),
        k_cache.stride(),
        v_cache.stride(),
        k.numel(),
        *k_cache.shape,
        FNUZ=is_fnuz(k_cache),
        BLOCK=_STORE_BLOCK,
    )


@triton.jit(do_not_specialize=["max_blocks", "splits", "page", "kv_heads", "sharing"])
def _read(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    block_table: tl.tensor,
    seq_lens: tl.tensor,
    query_start: tl.tensor,
    out: tl.tensor,
    softmax_scale: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    max_blocks: tl.tensor,
    splits: tl.tensor,
    page: tl.tensor,
    kv_heads: tl.tensor,
    head_size: tl.tensor,
    sharing: tl.tensor,
    FNUZ: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Attends for a request's rows, which `splits` programs divide. A row is a query in one head."""
    program = tl.program_id(0)
    split, kv_head = program % splits, program // splits % kv_heads
    request = (program // splits // kv_heads).to(tl.int64)
    first_query = tl.load(query_start + request)
    queries = tl.load(query_start + request + 1) - first_query
    length = tl.load(seq_lens + request)
    channel = tl.arange(0, BLOCK_D)[None, :]

    for first_row in range(split * BLOCK_ROWS, queries * sharing, splits * BLOCK_ROWS):
        row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        query = row // sharing
        head = kv_head * sharing + row % sharing
        index = ((first_query + query).to(tl.int64) * (kv_heads * sharing) + head) * head_size + channel
        wanted = (query < queries) & (channel < head_size)
        rows = tl.load(q + index, wanted, 0.0).to(tl.float32)
        last_seen = length - queries + query
        end = tl.minimum(tl.max(last_seen) + 1, length)

        # Every row sees position 0, so `peak` is finite from the first tile on.
        peak = tl.full((BLOCK_ROWS, 1), float("-inf"), tl.float32)
        total = tl.zeros((BLOCK_ROWS, 1), tl.float32)
        sums = tl.zeros((BLOCK_ROWS, BLOCK_D), tl.float32)
        for start in range(0, end, BLOCK_KV):
            positions = start + tl.arange(0, BLOCK_KV)
            position = positions[:, None]
            block = tl.load(block_table + request * max_blocks + position // page, position < end, 0)
            within, used = position % page, (position < end) & (channel < head_size)
            keys = tl.load(k_cache + _cache_offset(k_strides, block, within, kv_head, channel), used, 0.0)
            values = tl.load(v_cache + _cache_offset(v_strides, block, within, kv_head, channel), used, 0.0)

            logits = tl.dot(rows, tl.trans(widen(keys, FNUZ) * k_scale), input_precision="ieee")
            logits = tl.where(positions[None, :] <= last_seen, logits * softmax_scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(logits, axis=1, keep_dims=True))
            weights, decay = tl.exp(logits - new_peak), tl.exp(peak - new_peak)
            total = total * decay + tl.sum(weights, axis=1, keep_dims=True)
            sums = sums * decay + tl.dot(weights, widen(values, FNUZ), input_precision="ieee")
            peak = new_peak
        tl.store(out + index, (sums / total * v_scale).to(out.dtype.element_ty), wanted)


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
    _validate.kv_read(q, k_cache, v_cache, block_table, seq_lens, query_start)
    out = _validate.output(out, q.shape, q.dtype, q.device)
    (requests, max_blocks), (_, page, kv_heads, head_size) = block_table.shape, k_cache.shape
    sharing = q.shape[1] // kv_heads
    block_rows, block_kv = 16, 16
    # The lengths stay on the device, so the grid is sized for the mean request and longer ones loop.
    splits = triton.cdiv(len(q) * sharing, requests * block_rows)
    launch(
        _read,
        requests * kv_heads * splits,
        q.contiguous(),
        codes_argument(k_cache),
        codes_argument(v_cache),
        block_table.contiguous(),
        seq_lens.contiguous(),
        query_start.contiguous(),
        out,
        float(softmax_scale),
        float(k_scale),
        float(v_scale),
        k_cache.stride(),
        v_cache.stride(),
        max_blocks,
        splits,
        page,
        kv_heads,
        head_size,
        sharing,
        FNUZ=is_fnuz(k_cache),
        BLOCK_ROWS=block_rows,
        BLOCK_KV=block_kv,
        BLOCK_D=max(16, triton.next_power_of_2(head_size)),
        num_stages=1,
    )
    return out
