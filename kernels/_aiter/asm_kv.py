"""Paged attention in assembly, over an FP8 cache."""

import math

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, asm_binaries, package
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel

_HEAD_SIZE = 128
_PACKED = 16  # codes that lie together in AITER's layout
_MOST_QUERIES = 4  # in a request; the binaries take any more for one
_PRECISIONS = {"kv_read_aiter_asm_hp": 1, "kv_read_aiter_asm_uhp": 2}  # AITER's high_precision, by contract


def kv_read(target: Target) -> Kernel:
    target.require_amd()
    precision = next((_PRECISIONS[name] for name in target.lineage if name in _PRECISIONS), 0)
    binaries = asm_binaries.table(target.architecture)
    if target.emulated:
        attend = asm_binaries.launcher(binaries)
    else:
        attend = package.operator(target, "pa_fwd_asm", "attention").pa_fwd_asm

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
        """Copies the caches into AITER's layout, and reads the queries' counts on the host."""
        _validate.kv_read(q, k_cache, v_cache, block_table, seq_lens, query_start)
        arguments.native_fp8("k_cache", k_cache, target)
        arguments.dense(q=q, block_table=block_table, seq_lens=seq_lens, query_start=query_start)
        blocks, block_size, kv_heads, head_size = k_cache.shape
        if head_size != _HEAD_SIZE:
            raise ValueError(f"head_size is {head_size}, but AITER's assembly needs {_HEAD_SIZE}")
        arguments.powers_of_two(_PACKED, block_size=block_size)
        keys = k_cache.unflatten(3, (-1, _PACKED)).permute(0, 2, 3, 1, 4).contiguous()
        values = v_cache.unflatten(1, (-1, _PACKED)).permute(0, 3, 1, 4, 2).contiguous()
        fewest_queries, most_queries = map(int, query_start.diff().aminmax())
        if fewest_queries < 1 or most_queries > _MOST_QUERIES:
            raise ValueError(f"AITER's assembly needs from 1 to {_MOST_QUERIES} queries in each request")
        binary = asm_binaries.choose(binaries, q, keys, most_queries, precision)
        # AITER has a scale for each token, and fixes the softmax scale, so the keys' scales take that up.
        k_scales, v_scales = (
            torch.full((blocks, kv_heads, block_size), scale, dtype=torch.float32, device=q.device)
            for scale in (k_scale * softmax_scale * math.sqrt(head_size), v_scale)
        )
        return attend(
            *(q, keys, values, block_table, seq_lens, block_table.shape[1]),
            max_qlen=most_queries,
            K_QScale=k_scales,
            V_QScale=v_scales,
            out_=_validate.output(out, q.shape, q.dtype, q.device),
            qo_indptr=query_start if most_queries > 1 else None,
            high_precision=precision,
            kernelName=binary.name,
        )

    if target.emulated:
        return kernel
    q = torch.zeros((1, 8, _HEAD_SIZE), dtype=torch.bfloat16, device=target.device)
    cache = q.new_zeros((1, _PACKED, 1, _HEAD_SIZE), dtype=torch.uint8).view(target.fp8)
    indices = (q.new_tensor(each, dtype=torch.int32) for each in ([[0]], [1], [0, 1]))
    return package.built(kernel, q, cache, cache, *indices, 1.0, 1.0, 1.0)
