"""Unified attention, for sinks and windows, and flash attention for the rest."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.choice import Choice
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel

_BLOCK_SIZE, _SPARE_PAGES = 16, 16
_UNUSED = ["aiter.ops.triton._triton_kernels.flash_attn_triton_amd.flash_attn_2"]
_GPT_OSS = {"heads": 8, "kv_heads": 1, "head_size": 64, "sinks": True}
_PREFILL = {"lengths": [33, 300], "queries": [33, 260], "heads": 2, "kv_heads": 1}
# The wrappers choose a kernel and its tile by the batch, so each label has a batch that leads to it.
_BATCHES: dict[str, dict[str, Any]] = {
    "unified-2d-decode": {**_GPT_OSS, "lengths": [17, 300], "window": 128},
    "unified-2d-mixed": {**_GPT_OSS, "lengths": [17, 300], "queries": [17, 5], "window": 128},
    "unified-2d-prefill": {**_GPT_OSS, **_PREFILL, "window": 128},
    "unified-2d-32-heads": {**_GPT_OSS, "lengths": [17, 200], "queries": [3, 1], "heads": 32},
    "unified-3d-decode": {**_GPT_OSS, "lengths": [17, 2100]},
    "unified-3d-mixed": {**_GPT_OSS, "lengths": [17, 530], "queries": [17, 4]},
    "unified-3d-few-segments": {**_GPT_OSS, "lengths": [530, *[3] * 7], "heads": 16, "kv_heads": 8},
    "flash-causal": {**_PREFILL, "head_size": 128},
    "flash-noncausal": {**_PREFILL, "head_size": 128, "causal": False},
    "flash-192-causal": {**_PREFILL, "head_size": 192, "value_size": 128},
    "flash-192-noncausal": {**_PREFILL, "head_size": 192, "value_size": 128, "causal": False},
}


def choices(architecture: str) -> Iterator[Choice]:
    for name, batch in _BATCHES.items():
        contract = "attention" if batch.get("sinks") else "attention_prefill"
        yield Choice(name, contract, {"shapes": [batch | {"dtype": "bf16"}], "layouts": ["contiguous"]})


def _takes_flash(target: Target) -> bool:
    if target.choice:
        return not _BATCHES[target.choice].get("sinks")
    return bool(target.shapes) and not target.has_sinks_or_window


def attention(target: Target) -> Kernel:
    if _takes_flash(target):
        modules = package.triton_modules("attention", "mha")
        attend = partial(_flash, package.operator(target, "flash_attn_varlen_func", *modules, absent=_UNUSED))
    else:
        modules = package.triton_modules("attention", "unified_attention")
        attend = partial(_unified, package.operator(target, "unified_attention", *modules))

    def kernel(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        softmax_scale: float,
        causal: bool,
        window: int,
        sinks: Tensor,
    ) -> Tensor:
        """Reads the lengths on the host, so it cannot be captured in a graph."""
        _validate.attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, window, sinks)
        arguments.require_contiguous(
            1, q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, sinks=sinks
        )
        present = None if sinks.isneginf().all() else sinks
        return attend((q, k, v), (cu_seqlens_q, cu_seqlens_k), softmax_scale, causal, window, present)

    return kernel


def _flash(
    flash_attention: Kernel,
    qkv: Sequence[Tensor],
    starts: Sequence[Tensor],
    scale: float,
    causal: bool,
    window: int,
    sinks: Tensor | None,
) -> Tensor:
    if window or sinks is not None:
        raise ValueError("AITER's flash attention has no sinks and no window")
    longest = (int(each.diff().max()) for each in starts)
    with arguments.refusing_large_tiles():
        return flash_attention(*qkv, *starts, *longest, softmax_scale=scale, causal=causal)


def _unified(
    unified_attention: Kernel,
    qkv: Sequence[Tensor],
    starts: Sequence[Tensor],
    scale: float,
    causal: bool,
    window: int,
    sinks: Tensor | None,
) -> Tensor:
    (q, k, v), (queries, lengths) = qkv, (each.diff() for each in starts)
    if not causal or v.shape != k.shape:
        raise ValueError("AITER's unified attention needs a causal mask, and values of the keys' size")
    (k_cache, v_cache, block_table), out = _paged(k, v, lengths), q.new_empty(q.shape)
    unified_attention(
        *(q, k_cache, v_cache, out, starts[0], int(queries.max()), lengths, int(lengths.max()), scale),
        causal=True,
        window_size=(window - 1, 0) if window else (-1, -1),
        block_table=block_table,
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        sinks=sinks,
    )
    return out


def _paged(k: Tensor, v: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives both caches and their table. The blocks run backward, and unused slots hold zeros.

    The table is wider than the longest request, as an engine's is. AITER reads it to the end of a tile.
    """
    pages = (lengths + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    blocks, positions = int(pages.sum()), torch.arange(int(lengths.max()), device=k.device)
    first_blocks = blocks - 1 - (pages.cumsum(0) - pages)
    table = (first_blocks[:, None] - positions[::_BLOCK_SIZE] // _BLOCK_SIZE).clamp(min=0)
    request, position = (positions < lengths[:, None]).nonzero(as_tuple=True)
    caches = k.new_zeros((2, blocks, _BLOCK_SIZE, *k.shape[1:]))
    caches[:, table[request, position // _BLOCK_SIZE], position % _BLOCK_SIZE] = torch.stack([k, v])
    return caches[0].clone(), caches[1].clone(), pad(table.int(), (0, _SPARE_PAGES))
