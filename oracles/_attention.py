"""Softmax attention over a ragged batch, with sinks and a sliding window."""

from operator import index

import numpy as np

from . import _arguments as check
from ._formats import BF16, F16, F32, get_format
from ._tape import values as kp
from ._tape.oracle import results_of
from ._tape.values import Value


def formula(
    q: Value,
    k: Value,
    v: Value,
    cu_seqlens_q: np.ndarray,
    cu_seqlens_k: np.ndarray,
    softmax_scale: Value,
    causal: np.ndarray,
    window: np.ndarray,
    sinks: Value,
    *,
    variant: str | None = None,
) -> Value:
    """Gives the attention of each request, whose queries are its last tokens."""
    _check_requests(q.shape[0], k.shape[0], cu_seqlens_q, cu_seqlens_k, bool(causal), int(window))
    queries = np.diff(cu_seqlens_q)
    first, stop = (np.repeat(each, queries) for each in (cu_seqlens_k[:-1], cu_seqlens_k[1:]))
    if causal:
        stop = stop - np.repeat(cu_seqlens_q[1:], queries) + np.arange(q.shape[0]) + 1
    if window:
        first = np.maximum(first, stop - window)
    allows = ("truncated-weights", "scaled-queries", *([variant] if variant else []))
    return kp.attention(q, k, v, softmax_scale, (first, stop), sinks=sinks, allows=allows)


def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cu_seqlens_q: np.ndarray,
    cu_seqlens_k: np.ndarray,
    softmax_scale: float,
    causal: bool,
    window: int,
    sinks: np.ndarray,
) -> np.ndarray:
    """Gives the attention, rounded once to the dtype of `q`. 0 means no window, and -∞ no sink."""
    q = check.array("q", q, ("T", "H", "D"), BF16, F16)
    k = check.array("k", k, ("N", "kv_heads", q.shape[2]), q.dtype)
    starts = check.integers("cu_seqlens_q", cu_seqlens_q, ("R + 1",))
    return results_of(
        formula,
        get_format("e4m3"),
        q=q,
        k=k,
        v=check.array("v", v, (*k.shape[:2], "E"), q.dtype),
        cu_seqlens_q=starts,
        cu_seqlens_k=check.integers("cu_seqlens_k", cu_seqlens_k, starts.shape),
        softmax_scale=check.scalar("softmax_scale", softmax_scale),
        causal=np.array(bool(causal)),
        window=np.array(index(window)),
        sinks=check.array("sinks", sinks, (q.shape[1],), F32),
    )[0]


def _check_requests(
    tokens: int, keys: int, q_starts: np.ndarray, k_starts: np.ndarray, causal: bool, window: int
) -> None:
    for name, starts, end in (("cu_seqlens_q", q_starts, tokens), ("cu_seqlens_k", k_starts, keys)):
        if starts[0] != 0 or starts[-1] != end or (np.diff(starts) < 0).any():
            raise ValueError(f"{name} must rise from 0 to {end}, not {starts.tolist()}")
    if window < 0 or (window and not causal):
        raise ValueError(f"window must be 0 for none, or positive under a causal mask, not {window}")
    queries, lengths = np.diff(q_starts), np.diff(k_starts)
    for request in np.flatnonzero(lengths < (queries if causal else queries > 0)):
        raise ValueError(
            f"request {request} has {queries[request]} queries and {lengths[request]} keys, so some see none"
        )
