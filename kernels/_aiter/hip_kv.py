"""The HIP cache write and paged attention."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, hip_source, package
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel, Unavailable

_PARTITION = 256  # tokens
# Attention is built anew for each of these. They are those of the contract kv_read_aiter_hip.
_HEADS_PER_KV_HEAD, _HEAD_SIZE, _BLOCK_SIZE = 8, 128, 16


def kv_store(target: Target) -> Kernel:
    target.require_amd()
    if target.emulated:
        store = hip_source.load(target)
    else:
        store = package.operator(target, "reshape_and_cache_flash", "cache")

    def kernel(
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slot_mapping: Tensor,
        k_scale: float,
        v_scale: float,
    ) -> None:
        _validate.kv_store(k, v, k_cache, v_cache, slot_mapping)
        _check_caches(k_cache, v_cache, target)
        if v.dtype != k.dtype:
            raise ValueError(f"v is {v.dtype}, but AITER would read it as k's {k.dtype}")
        arguments.require_contiguous(3, k_cache=k_cache)
        arguments.require_contiguous(2, k=k, v=v)
        arguments.require_contiguous(slot_mapping=slot_mapping)
        scales = (arguments.scale_tensor(scale, k) for scale in (k_scale, v_scale))
        store(k, v, k_cache, v_cache, slot_mapping, "fp8", *scales)

    if target.emulated:
        return kernel
    token = torch.zeros((1, 1, _HEAD_SIZE), dtype=torch.bfloat16, device=target.device)
    slot = token.new_zeros(1, dtype=torch.int64)
    return package.warmed_up(kernel, token, token, _one_block(target), _one_block(target), slot, 1.0, 1.0)


def kv_read(target: Target) -> Kernel:
    target.require_amd()
    if target.emulated:
        raise Unavailable("no ROCm: AITER builds paged_attention_v1 with ROCm's own headers, for a real GPU")
    paged_attention = package.operator(target, "paged_attention_v1", "attention")

    def kernel(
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
        _check_caches(k_cache, v_cache, target)
        _check_decode(q, k_cache, query_start)
        arguments.require_contiguous(2, q=q)
        arguments.require_contiguous(1, k_cache=k_cache)
        arguments.require_contiguous(block_table=block_table, seq_lens=seq_lens, query_start=query_start)
        out = _validate.output(out, q.shape, q.dtype, q.device)
        longest = block_table.shape[1] * k_cache.shape[1]
        # For each request, head and partition: a partial result, and its float32 maximum and sum.
        partials = len(q) * q.shape[1] * -(-longest // _PARTITION)
        paged_attention(
            out=out,
            workspace_buffer=q.new_empty(partials * (q.shape[2] * q.itemsize + 8), dtype=torch.uint8),
            query=q,
            key_cache=k_cache,
            value_cache=v_cache,
            scale=softmax_scale,
            block_tables=block_table,
            cu_query_lens=query_start,
            context_lens=seq_lens,
            max_context_len=longest,
            alibi_slopes=None,
            kv_cache_dtype="fp8",
            kv_cache_layout="NHD",
            logits_soft_cap=0.0,
            k_scale=arguments.scale_tensor(k_scale, q),
            v_scale=arguments.scale_tensor(v_scale, q),
            partition_size=_PARTITION,
        )
        return out

    q = torch.zeros((1, _HEADS_PER_KV_HEAD, _HEAD_SIZE), dtype=torch.bfloat16, device=target.device)
    indices = (q.new_tensor(each, dtype=torch.int32) for each in ([[0]], [1], [0, 1]))
    return package.warmed_up(kernel, q, _one_block(target), _one_block(target), *indices, 1.0, 1.0, 1.0)


def _check_caches(k_cache: Tensor, v_cache: Tensor, target: Target) -> None:
    arguments.require_native_fp8("k_cache", k_cache, target)
    if k_cache.stride() != v_cache.stride():
        raise ValueError(
            f"v_cache has strides {v_cache.stride()}, but AITER uses k_cache's {k_cache.stride()}"
        )


def _check_decode(q: Tensor, k_cache: Tensor, query_start: Tensor) -> None:
    if q.dtype != torch.bfloat16:
        raise ValueError(f"q is {q.dtype}, but AITER's paged attention takes {torch.bfloat16}")
    if q.shape[2] % 64:
        raise ValueError(f"head_size is {q.shape[2]}, but AITER's paged attention needs a multiple of 64")
    if _PARTITION % k_cache.shape[1]:
        raise ValueError(
            f"block_size is {k_cache.shape[1]}, but must divide AITER's partition of {_PARTITION}"
        )
    if not bool((query_start.diff() == 1).all()):  # it skips other requests in silence
        raise ValueError("AITER's paged attention only decodes: each request must have one query")


def _one_block(target: Target) -> Tensor:
    zeros = torch.zeros((1, _BLOCK_SIZE, 1, _HEAD_SIZE), dtype=torch.uint8, device=target.device)
    return zeros.view(target.fp8)
