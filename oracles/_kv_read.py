"""Causal softmax attention over a paged FP8 cache."""

from typing import Any

import numpy as np

from . import _arguments as check
from ._envelope import TINY
from ._formats import BF16, F16, F32, get_format
from ._tape import values as kp
from ._tape.oracle import results_of
from ._tape.values import Value


def formula(
    q: Value,
    k_cache: Value,
    v_cache: Value,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray,
    softmax_scale: Value,
    k_scale: Value,
    v_scale: Value,
    *,
    variant: str | None = None,
) -> Value:
    (block, slot), visible = locate_keys(block_table, seq_lens, query_start, k_cache.shape[1])
    k, v = (cache[block, slot] for cache in (k_cache, v_cache))
    return kp.attention(q, k, v, softmax_scale, visible, k_scale, v_scale, allows=variant)


def locate_keys(
    block_table: np.ndarray, seq_lens: np.ndarray, query_start: np.ndarray, block_size: int
) -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Gives the block and slot of each key, and each query's first key and the one past its last.

    The keys of all requests are numbered one after another, and a request's queries are its last tokens.
    """
    queries = np.diff(query_start)
    lengths = np.where(queries > 0, seq_lens, 0)
    ends = np.cumsum(lengths)
    request = np.repeat(np.arange(len(lengths)), lengths)
    page, slot = np.divmod(np.arange(ends[-1]) - (ends - lengths)[request], block_size)
    first = np.repeat(ends - lengths, queries)
    stop = np.repeat(ends - query_start[1:], queries) + np.arange(query_start[-1]) + 1
    return (block_table[request, page], slot), (first, stop)


def kv_read(
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray,
    softmax_scale: float,
    k_scale: float,
    v_scale: float,
    *,
    fmt: str = "e4m3",
) -> np.ndarray:
    """Gives attention over `codes × scale`, rounded once to the dtype of `q`."""
    q, fp8 = check.array("q", q, ("T", "H", "D"), F32, BF16, F16), get_format(fmt)
    k_cache = check.codes("k_cache", k_cache, fp8, ("blocks", "block_size", "kv_heads", q.shape[2]))
    v_cache = check.codes("v_cache", v_cache, fp8, k_cache.shape)
    requests = checked_requests(len(q), k_cache, block_table, seq_lens, query_start)
    if q.shape[1] % k_cache.shape[2]:
        raise ValueError(f"q has {q.shape[1]} heads, which is no multiple of the cache's {k_cache.shape[2]}")
    return results_of(
        formula,
        fp8,
        q=q,
        k_cache=k_cache.view(fp8.dtype),
        v_cache=v_cache.view(fp8.dtype),
        **requests,
        softmax_scale=check.scalar("softmax_scale", softmax_scale),
        k_scale=check.scalar("k_scale", k_scale, least=TINY),
        v_scale=check.scalar("v_scale", v_scale, least=TINY),
    )[0]


def checked_requests(
    tokens: int, cache: np.ndarray, block_table: np.ndarray, lengths: np.ndarray, starts: np.ndarray
) -> dict[str, Any]:
    """Gives the three integer operands by name, if they describe these tokens and stay inside the cache."""
    blocks, block_size = cache.shape[:2]
    block_table = check.integers("block_table", block_table, ("R", "max_blocks"))
    lengths = check.integers("seq_lens", lengths, (len(block_table),))
    starts = check.integers("query_start", starts, (len(block_table) + 1,))
    if starts[0] != 0 or starts[-1] != tokens or (np.diff(starts) < 0).any():
        raise ValueError(f"query_start must rise from 0 to {tokens}, not {starts.tolist()}")
    for request, (row, length, queries) in enumerate(zip(block_table, lengths, np.diff(starts), strict=True)):
        if not queries <= length <= len(row) * block_size:
            raise ValueError(
                f"seq_lens[{request}] is {length}: it must hold the request's {queries} queries and fit "
                f"its {len(row)} blocks of {block_size}"
            )
        pages = row[: -(-length // block_size) if queries else 0]
        if (outside := pages[(pages < 0) | (pages >= blocks)]).size:
            raise ValueError(f"block_table[{request}] names block {outside[0]} of a cache with {blocks}")
    return {"block_table": block_table, "seq_lens": lengths, "query_start": starts}
