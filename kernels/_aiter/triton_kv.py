"""The fused cache write and unified attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel

_LEAST_DOT = 16  # the least K of `tl.dot`; a decode step takes the block size for its tile


def kv_store(target: Target) -> Kernel:
    """Loads the cache write. AITER always rotates keys, here by an angle of zero.

    Even that loses -0, and turns the partner of an infinity or a NaN into NaN. So those elements alone are
    stored again, with the codes that the operator's value path gives them.
    """
    target.require_triton_fp8()
    modules = package.triton_modules("fusions", "fused_kv_cache")
    rotate_and_store = package.operator(target, "fused_qk_rope_reshape_and_cache", *modules)

    def store(k: Tensor, v: Tensor, caches: Sequence[Tensor], slots: Tensor, scales: Sequence[float]) -> None:
        rotate_and_store(
            q=k,
            k=k,
            v=v,
            key_cache=caches[0],
            value_cache=caches[1],
            slot_mapping=slots,
            pos=torch.zeros_like(slots),
            cos=k.new_ones((1, k.shape[2])),
            sin=k.new_zeros((1, k.shape[2])),
            k_scale=arguments.scale_tensor(scales[0], k),
            v_scale=arguments.scale_tensor(scales[1], k),
            is_neox=False,
            flash_layout=True,
            output_zeros=False,
        )

    def undo_rotation(k: Tensor, k_cache: Tensor, slots: Tensor, scale: float) -> None:
        partner = k.unflatten(2, (-1, 2)).flip(3).flatten(2)
        changed = (~partner.isfinite() | (k == 0) & k.signbit()) & (slots >= 0)[:, None, None]
        token, head, channel = changed.nonzero(as_tuple=True)
        if len(token):
            size = k_cache.shape[1]
            scratch = [k_cache.new_empty((-(-len(k) // size), *k_cache.shape[1:])) for _ in "kv"]
            store(k, k, scratch, torch.arange(len(k), device=k.device), (scale, scale))
            codes = scratch[1].view(torch.uint8).flatten(0, 1)[token, head, channel]
            k_cache.view(torch.uint8)[slots[token] // size, slots[token] % size, head, channel] = codes

    def kernel(
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slot_mapping: Tensor,
        k_scale: float,
        v_scale: float,
    ) -> None:
        """Looks for keys to store again on the host, so it cannot be captured in a graph."""
        _validate.kv_store(k, v, k_cache, v_cache, slot_mapping)
        arguments.require_contiguous(slot_mapping=slot_mapping)
        arguments.require_powers_of_two(1, block_size=k_cache.shape[1])
        arguments.require_powers_of_two(2, head_size=k.shape[2])
        store(k, v, (k_cache, v_cache), slot_mapping, (k_scale, v_scale))
        undo_rotation(k, k_cache, slot_mapping, k_scale)

    return kernel


def kv_read(target: Target) -> Kernel:
    target.require_triton_fp8()
    modules = package.triton_modules("attention", "unified_attention")
    unified_attention = package.operator(target, "unified_attention", *modules)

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
        """Reads the longest request's lengths on the host, so it cannot be captured in a graph."""
        _validate.kv_read(q, k_cache, v_cache, block_table, seq_lens, query_start)
        out = _validate.output(out, q.shape, q.dtype, q.device)
        arguments.require_contiguous(
            1, q=q, block_table=block_table, seq_lens=seq_lens, query_start=query_start
        )
        arguments.require_powers_of_two(_LEAST_DOT, block_size=k_cache.shape[1])
        unified_attention(
            q=q,
            k=k_cache,
            v=v_cache,
            out=out,
            cu_seqlens_q=query_start,
            max_seqlen_q=int(query_start.diff().max()),
            seqused_k=seq_lens,
            max_seqlen_k=int(seq_lens.max()),
            softmax_scale=softmax_scale,
            causal=True,
            window_size=(-1, -1),
            block_table=block_table,
            softcap=0,
            q_descale=None,
            k_descale=arguments.scale_tensor(k_scale, q),
            v_descale=arguments.scale_tensor(v_scale, q),
        )
        return out

    return kernel
