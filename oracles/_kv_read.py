"""Causal softmax attention over a paged FP8 cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from . import _arguments as check
from ._envelope import TINY
from ._exact_softmax import ExactSoftmax
from ._formats import BF16, F32, F64, get_format
from ._rounding import round_exactly, round_to, undecided

_CHUNK = 1 << 19  # logits held at once
_RUN = 256


@dataclass(frozen=True)
class Attention:
    """Some queries of one request against one KV head, in float64. Keys and values are not yet scaled."""

    where: tuple[np.ndarray, np.ndarray]  # the token and head of each query
    queries: np.ndarray  # [Q, D]
    keys: np.ndarray  # [L, D]
    values: np.ndarray  # [L, D]
    visible: np.ndarray  # [Q, L]
    softmax_scale: float
    k_scale: float
    v_scale: float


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
    """Attention over `codes × scale`, rounded once to the dtype of `q`."""
    q = check.array("q", q, ("T", "H", "D"), F32, BF16)
    result = np.empty(q.shape, q.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        for part in split(
            q, k_cache, v_cache, block_table, seq_lens, query_start, softmax_scale, k_scale, v_scale, fmt
        ):
            result[part.where] = _attend(part, q.dtype)
    return result


def split(
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    block_table: np.ndarray,
    seq_lens: np.ndarray,
    query_start: np.ndarray,
    softmax_scale: float,
    k_scale: float,
    v_scale: float,
    fmt: str,
) -> Iterator[Attention]:
    row = get_format(fmt)
    tokens, heads, size = q.shape
    k_cache = check.codes("k_cache", k_cache, row, ("blocks", "block_size", "kv_heads", size))
    v_cache = check.codes("v_cache", v_cache, row, k_cache.shape)
    blocks, block_size, kv_heads, _ = k_cache.shape
    block_table = check.integers("block_table", block_table, ("R", "max_blocks"))
    seq_lens = check.integers("seq_lens", seq_lens, (len(block_table),))
    query_start = check.integers("query_start", query_start, (len(block_table) + 1,))
    scales = (
        check.scalar("softmax_scale", softmax_scale),
        check.scalar("k_scale", k_scale, least=TINY),
        check.scalar("v_scale", v_scale, least=TINY),
    )
    if heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is no multiple of the cache's {kv_heads}")
    if query_start[0] != 0 or query_start[-1] != tokens or (np.diff(query_start) < 0).any():
        raise ValueError(f"query_start must rise from 0 to {tokens}, not {query_start.tolist()}")
    group = heads // kv_heads
    for request, length in enumerate(seq_lens):
        first, end = query_start[request : request + 2]
        if not end - first <= length <= block_table.shape[1] * block_size:
            raise ValueError(
                f"seq_lens[{request}] is {length}: it must hold the request's {end - first} queries and fit "
                f"its {block_table.shape[1]} blocks of {block_size}"
            )
        if first == end:
            continue
        positions = np.arange(length)
        pages = block_table[request, positions // block_size]
        if (outside := pages[(pages < 0) | (pages >= blocks)]).size:
            raise ValueError(f"block_table[{request}] names block {outside[0]} of a cache with {blocks}")
        step = max(_CHUNK // (length * group), 1)
        for kv_head in range(kv_heads):
            keys, values = (row.values[c[pages, positions % block_size, kv_head]] for c in (k_cache, v_cache))
            for start in range(first, end, step):
                token, head = np.divmod(np.arange(start * group, min(start + step, end) * group), group)
                where = token, head + kv_head * group
                visible = positions <= (length - end + token)[:, None]
                yield Attention(where, q[where].astype(F64), keys, values, visible, *scales)


def softmax(logits: np.ndarray, error: np.ndarray, visible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights, and by how much each can change when every logit is off by up to its error.

    Changes are taken relative to the largest weight, so a mean o of values v moves by at most
    Σ change × |v - o|.
    """
    logits = np.where(visible, logits, -np.inf)
    top = np.arange(len(logits)), logits.argmax(axis=1)
    gaps = logits - logits[top][:, None]
    error = np.where(visible, error + error[top][:, None], 0.0)
    error[top] = 0.0
    weights = np.exp(gaps)
    change = np.exp(np.minimum(gaps + error, 50.0)) * -np.expm1(-error)
    least_total = np.exp(gaps - error).sum(axis=1, keepdims=True)
    return weights / weights.sum(axis=1, keepdims=True), change / least_total


def _weighted_mean(weights: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, int]:
    """And the most additions that a term goes through. Summing in runs keeps them few in a long request."""
    runs = [slice(start, start + _RUN) for start in range(0, len(values), _RUN)]
    sums = np.sum([weights[:, run] @ values[run] for run in runs], axis=0)
    totals = np.sum([weights[:, run].sum(axis=1, keepdims=True) for run in runs], axis=0)
    return sums / totals, min(len(values), _RUN) + len(runs)


def _attend(part: Attention, dtype: np.dtype) -> np.ndarray:
    size = part.keys.shape[1]
    scale = part.softmax_scale * part.k_scale  # exact, as both are float32
    # 2^-51 is four times float64's unit roundoff, which leaves room for any platform's exp.
    error = 2.0**-51 * ((size + 4) * abs(scale) * (np.abs(part.queries) @ np.abs(part.keys).T) + 4)
    weights, change = softmax(scale * (part.queries @ part.keys.T), error, part.visible)
    # A NaN must reach the queries that see it and no others, but 0 × NaN is NaN.
    unusable = ~np.isfinite(part.values)
    values = np.where(unusable, 0.0, part.values) * part.v_scale
    mean, depth = _weighted_mean(weights, values)
    mean[(part.visible @ unusable.astype(F64)) > 0] = np.nan
    spread = change + (depth + 4) * 2.0**-51 * weights + 2.0**-900 * part.visible
    radius = spread @ np.abs(values) + spread.sum(axis=1, keepdims=True) * np.abs(mean)
    low, high = round_to(mean - radius, dtype), round_to(mean + radius, dtype)
    result = round_to(mean + 0.0, dtype)
    redo = undecided(low, high) & (radius > 0)
    for query in np.flatnonzero(redo.any(axis=1)):
        seen = part.visible[query]
        exact = ExactSoftmax(part.queries[query], part.keys[seen], Fraction(scale))
        for d in np.flatnonzero(redo[query]):
            compare = partial(exact.compare, part.values[seen, d], Fraction(part.v_scale))
            result[query, d] = round_exactly(compare, low[query, d], high[query, d])
    return result
