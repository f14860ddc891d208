"""Attention over a ragged batch, with sinks and a sliding window."""

from itertools import pairwise

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import matmul


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    softmax_scale: float,
    causal: bool,
    window: int,
    sinks: Tensor,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Reads the lengths on the host, so it cannot be captured in a graph."""
    _validate.attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, window, sinks)
    out = _validate.output(out, (*q.shape[:2], v.shape[2]), q.dtype, q.device)
    heads, kv_heads = q.shape[1], k.shape[1]
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for (start, stop), (first, end) in (each for each in spans if each[0][0] < each[0][1]):
        queries, length = stop - start, end - first
        rows = q[start:stop].float().transpose(0, 1).reshape(kv_heads, -1, q.shape[2])
        keys, values = (each[first:end].float().transpose(0, 1) for each in (k, v))
        logits = matmul(rows, keys.mT).view(heads, queries, length) * softmax_scale
        if causal:
            seen = q.new_ones((queries, length), dtype=torch.bool).tril(length - queries)
            logits = logits.where(seen.triu(length - queries - window + 1) if window else seen, -torch.inf)
        weights = torch.cat([logits, sinks[:, None, None].expand(-1, queries, 1)], 2).softmax(2)[..., :-1]
        mixed = matmul(weights.reshape(kv_heads, -1, length), values)
        out[start:stop] = mixed.view(heads, queries, -1).transpose(0, 1)
    return out
