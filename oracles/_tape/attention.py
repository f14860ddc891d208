"""Softmax attention over a ragged batch, as one step that ends in a rounding point."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from .._rounding import round_to
from .attention_range import AttentionFreedoms, sound_range
from .attention_value import QueryBlock, attend
from .bounds import Bounds, settle
from .roundings import rounded

_CHUNK = 1 << 19  # logits held at once
_MOST_TOKENS = 64  # in a band, so that few of its logits are masked


@dataclass(frozen=True, eq=False)
class Attention:
    """The step's detail. Query t sees the keys from first[t] up to stop[t] that mask[t] allows."""

    first: np.ndarray
    stop: np.ndarray
    mask: np.ndarray | None
    freedoms: AttentionFreedoms


def attention(at: Any, *inputs: Bounds) -> Bounds:
    """Gives the range from q, k, v, the scales of the logits, of k and of v, and any sinks."""
    step = at.step
    value, low, high = (np.full(step.shape, np.nan) for _ in range(3))
    for where, block in _query_blocks(step.detail, *map(settle, inputs)):
        value[where] = attend(block, step.dtype)
        if at.bounded:
            low[where], high[where] = sound_range(block, step.detail.freedoms, at.accumulator)
    if step.detail.freedoms.truncated_result:
        low, high = (
            np.minimum(low, _truncated(low, step.dtype)),
            np.maximum(high, _truncated(high, step.dtype)),
        )
    return rounded(Bounds(value, np.minimum(low, value), np.maximum(high, value)), step.dtype, None, at.ieee)


def _truncated(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds toward zero."""
    nearest = round_to(x, dtype)
    below = np.nextafter(nearest, np.zeros_like(nearest))
    return np.where(np.abs(nearest.astype(x.dtype)) > np.abs(x), below, nearest).astype(x.dtype)


def logits_at_once(step: Any) -> int:
    """Gives the number of logits in the largest request."""
    sizes = (len(tokens) * (keys.stop - keys.start) for tokens, keys in _requests(step.detail))
    return max(sizes, default=0) * step.shape[1]


def _query_blocks(
    detail: Attention,
    q: Bounds,
    k: Bounds,
    v: Bounds,
    scale: Bounds,
    k_scale: Bounds,
    v_scale: Bounds,
    sinks: Bounds | None = None,
) -> Iterator[tuple[tuple[np.ndarray, np.ndarray], QueryBlock]]:
    """Yields each block of queries, after the tokens and heads at which its results belong."""
    kv_heads = k.value.shape[1]
    group, scales = (
        q.value.shape[1] // kv_heads,
        (scale.value.item(), k_scale.value.item(), v_scale.value.item()),
    )
    q_slack, k_slack, v_slack = _slack(q, scale, k_scale), _slack(k), _slack(v, v_scale)
    for tokens, keys in _bands(detail, group):
        token, head = np.divmod(np.arange(tokens.start * group, tokens.stop * group), group)
        visible = _visible(detail, token, keys)
        for kv_head in range(kv_heads):
            where, own = (token, head + kv_head * group), (keys, kv_head)
            held_k, held_v = (np.ascontiguousarray(each.value[own]) for each in (k, v))
            slacks = _taken(q_slack, where), _taken(k_slack, own), _taken(v_slack, own)
            block = QueryBlock(q.value[where], held_k, held_v, visible, *scales, *slacks)
            yield where, block if sinks is None else _with_sinks(block, sinks, where[1])


def _bands(detail: Attention, group: int) -> Iterator[tuple[range, slice]]:
    """Yields a few queries of a request at a time, with the keys that any of them sees."""
    for tokens, keys in _requests(detail):
        rows = min(max(_CHUNK // ((keys.stop - keys.start) * group), 1), _MOST_TOKENS)
        for start in tokens[::rows]:
            band = range(start, min(start + rows, tokens.stop))
            if (least := int(detail.first[band].min())) < (most := int(detail.stop[band].max())):
                yield band, slice(least, most)


def _with_sinks(block: QueryBlock, sinks: Bounds, heads: np.ndarray) -> QueryBlock:
    """Adds each head's sink as one more key, with the given logit and a value of zero. -∞ is no sink."""

    def extended(x: Any) -> Any:
        return None if x is None else np.pad(x, ((0, 1), (0, 0)))

    if not (present := sinks.value[heads] != -np.inf).any():
        return block
    return replace(
        block,
        keys=extended(block.keys),
        values=extended(block.values),
        k_slack=extended(block.k_slack),
        v_slack=extended(block.v_slack),
        visible=np.column_stack([block.visible, present]),
        sinks=np.where(present, sinks.value[heads], 0.0),
        sink_slack=np.where(present, sinks.radius[heads], 0.0),
    )


def _taken(slack: np.ndarray | None, key: Any) -> np.ndarray | None:
    return None if slack is None else slack[key]


def _requests(detail: Attention) -> Iterator[tuple[range, slice]]:
    """Yields each run of queries whose keys overlap, with those keys. Queries that see none are left out."""
    first, stop = detail.first, detail.stop
    apart = (first[1:] >= stop[:-1]) | (stop[1:] <= first[:-1])
    for start, end in pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(first)]):
        if (least := int(first[start:end].min())) < (most := int(stop[start:end].max())):
            yield range(start, end), slice(least, most)


def _visible(detail: Attention, tokens: np.ndarray, keys: slice) -> np.ndarray:
    """Says for each of these tokens which of these keys it sees."""
    positions = np.arange(keys.start, keys.stop)
    window = (detail.first[tokens, None] <= positions) & (positions < detail.stop[tokens, None])
    return window if detail.mask is None else window & detail.mask[tokens, keys]


def _slack(x: Bounds, *scales: Bounds) -> np.ndarray | None:
    """Gives how far a kernel's x may be from its value, counting the uncertainty of its scales as x's."""
    stretch = np.prod([1 + each.radius / np.abs(each.value) for each in scales if not each.is_point])
    return None if x.is_point and stretch == 1 else x.radius + x.magnitude * (stretch - 1)
