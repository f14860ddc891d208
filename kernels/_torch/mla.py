"""The cache write and the decoding of multi-head latent attention."""

import itertools

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import widen
from kernelproof.kernels._torch.kv import attend, gather, over_scale, scatter


def mla_store(kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
    _validate.mla_store(kv_c, k_pe, kv_cache, slot_mapping, fp8=False)
    scatter(torch.cat([kv_c, k_pe], 1)[:, None], kv_cache[:, :, None], slot_mapping)


def mla_store_fp8(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    scale: float,
    *,
    variant: str | None = None,
) -> None:
    _validate.mla_store(kv_c, k_pe, kv_cache, slot_mapping, fp8=True)
    rows = over_scale(torch.cat([kv_c, k_pe], 1), scale, variant)
    scatter(rows[:, None], kv_cache[:, :, None], slot_mapping)


def mla_decode(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    softmax_scale: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    requests = block_table, seq_lens, query_start
    _validate.mla_decode(q, kv_cache, *requests, fp8=())
    return _decode(q, kv_cache, requests, softmax_scale, 1.0, out)


def mla_decode_fp8(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    softmax_scale: float,
    kv_scale: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    requests = block_table, seq_lens, query_start
    _validate.mla_decode(q, kv_cache, *requests, fp8=("kv_cache",))
    return _decode(q, kv_cache, requests, softmax_scale, kv_scale, out)


def mla_decode_fp8_q(
    q: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    query_start: Tensor,
    softmax_scale: float,
    kv_scale: float,
    q_scale: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    requests = block_table, seq_lens, query_start
    _validate.mla_decode(q, kv_cache, *requests, fp8=("kv_cache", "q"))
    return _decode(q, kv_cache, requests, softmax_scale * q_scale, kv_scale, out)


def _decode(
    q: Tensor,
    kv_cache: Tensor,
    requests: tuple[Tensor, Tensor, Tensor],
    softmax_scale: float,
    kv_scale: float,
    out: Tensor | None,
) -> Tensor:
    """Reads the lengths on the host, so it cannot be captured in a graph."""
    (block_table, seq_lens, query_start), latent = requests, q.shape[2] - _validate.ROPE
    out = _validate.output(out, (*q.shape[:2], latent), torch.bfloat16, q.device)
    spans = itertools.pairwise(query_start.tolist())
    for blocks, length, (start, stop) in zip(block_table, seq_lens.tolist(), spans, strict=True):
        if start < stop:
            rows = gather(kv_cache[:, :, None], blocks, length) * kv_scale
            out[start:stop] = attend(widen(q[start:stop]), rows, rows[..., :latent], softmax_scale)
    return out
