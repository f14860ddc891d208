"""MLA decoding in two stages, and the fused cache write of MLA."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, mla_arguments, package
from kernelproof.kernels._aiter.choice import Choice
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel

# AITER leaves the number of splits to its caller, and compiles for each.
_SPLITS = {"splits1": 1, "splits7": 7, "splits32": 32}
_FEW_SPLITS, _MANY_SPLITS, _LONG = 4, 32, 2048
_SHAPE = {"lengths": [1, 9, 64, 231], "heads": 16, "block_size": 16}


def choices(architecture: str) -> Iterator[Choice]:
    return (Choice(name, "mla_decode", {"shapes": [_SHAPE]}) for name in _SPLITS)


def mla_decode(target: Target) -> Kernel:
    modules = package.triton_modules("attention", "mla_decode_rope")
    decode = package.operator(target, "decode_attention_fwd_grouped_rope", *modules)

    def kernel(
        q: Tensor,
        kv_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        query_start: Tensor,
        softmax_scale: float,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Gives AITER each query as a request of its own. It reads the lengths on the host."""
        _validate.mla_decode(q, kv_cache, block_table, seq_lens, query_start, fp8=())
        arguments.require_contiguous(1, q=q, kv_cache=kv_cache)
        (tokens, heads, size), rows = q.shape, mla_arguments.rows(kv_cache)
        latent = size - _validate.ROPE
        out = _validate.output(out, (tokens, heads, latent), q.dtype, q.device)
        request = torch.repeat_interleave(query_start.diff())
        lengths = (seq_lens - query_start[1:])[request] + torch.arange(1, tokens + 1, device=q.device)
        splits = _SPLITS.get(target.choice or "", _MANY_SPLITS if lengths.max() > _LONG else _FEW_SPLITS)
        starts, slots = mla_arguments.slots(block_table[request], lengths, kv_cache.shape[1])
        decode(
            *(q, rows, rows[..., :latent], out, starts, slots),
            k_pe_tokens=None,
            kv_lora_rank=latent,
            rotary_dim=_validate.ROPE,
            cos_sin_cache=None,
            positions=None,
            attn_logits=q.new_empty((tokens, heads, splits, latent + 1), dtype=torch.float32),
            num_kv_splits=splits,
            sm_scale=softmax_scale,
        )
        return out

    return kernel


def mla_store(target: Target) -> Kernel:
    return _store(target, fp8=False)


def mla_store_fp8(target: Target) -> Kernel:
    target.require_triton_fp8()
    return _store(target, fp8=True)


def _store(target: Target, fp8: bool) -> Kernel:
    """Loads the cache write. AITER rotates the keys of tokens that have a query, so it is given none."""
    modules = package.triton_modules("fusions", "fused_kv_cache")
    rotate_and_store = package.operator(target, "fused_qk_rope_cat_and_cache_mla", *modules)

    def kernel(
        kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, scale: float = 1.0
    ) -> None:
        _validate.mla_store(kv_c, k_pe, kv_cache, slot_mapping, fp8=fp8)
        arguments.require_contiguous(slot_mapping=slot_mapping)
        arguments.require_powers_of_two(1, latent=kv_c.shape[1])
        rotate_and_store(
            *(kv_c[:0, None], k_pe[:0, None], kv_c[:, None], k_pe[:, None]),
            kv_cache=mla_arguments.rows(kv_cache),
            slot_mapping=slot_mapping,
            pos=torch.zeros_like(slot_mapping),
            cos=k_pe.new_ones((1, _validate.ROPE)),
            sin=k_pe.new_zeros((1, _validate.ROPE)),
            k_scale=arguments.scale_tensor(scale, kv_c),
            is_neox=False,
            apply_scale=fp8,
        )

    return kernel
