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
    """The detail of the step. Query t sees those keys from first[t] up to stop[t] that mask[t] allows."""

    first: np.ndarray
    stop: np.ndarray
    mask: np.ndarray | None
    freedoms: AttentionFreedoms


def attention(at: Any, *inputs: Bounds) -> Bounds:
    """Takes q, k and v, and the scales of the logits, of k and of v, and perhaps each head's sink."""
    step = at.step
    value, low, high = (np.full(step.shape, np.nan) for _ in range(3))
    for where, part in _parts(step.detail, *map(settle, inputs)):
        value[where] = attend(part, step.dtype)
        if at.bounded:
            low[where], high[where] = sound_range(part, step.detail.freedoms, at.accumulator)
    if step.detail.freedoms.truncated_result:
        low, high = (
            np.minimum(low, _truncated(low, step.dtype)),
            np.maximum(high, _truncated(high, step.dtype)),
        )
    return rounded(Bounds(value, np.minimum(low, value), np.maximum(high, value)), step.dtype, None, at.ieee)


def _truncated(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    nearest = round_to(x, dtype)
    below = np.nextafter(nearest, np.zeros_like(nearest))
    return np.where(np.abs(nearest.astype(x.dtype)) > np.abs(x), below, nearest).astype(x.dtype)


def logits_at_once(step: Any) -> int:
    """Gives the number of logits in the largest request."""
    sizes = (len(tokens) * (keys.stop - keys.start) for tokens, keys in _requests(step.detail))
    return max(sizes, default=0) * step.shape[1]


def _parts(
    detail: Attention,
    q: Bounds,
    k: Bounds,
    v: Bounds,
    scale: Bounds,
    k_scale: Bounds,
    v_scale: Bounds,
    sinks: Bounds | None = None,
) -> Iterator[tuple[tuple[np.ndarray, np.ndarray], QueryBlock]]:
    """Yields the token and head of some queries, and those queries with their keys and values."""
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
            part = QueryBlock(q.value[where], held_k, held_v, visible, *scales, *slacks)
            yield where, part if sinks is None else _with_sinks(part, sinks, where[1])


def _bands(detail: Attention, group: int) -> Iterator[tuple[range, slice]]:
    """Yields a few queries of a request at a time, with the keys that any of them sees."""
    for tokens, keys in _requests(detail):
        rows = min(max(_CHUNK // ((keys.stop - keys.start) * group), 1), _MOST_TOKENS)
        for start in tokens[::rows]:
            band = range(start, min(start + rows, tokens.stop))
            if (least := int(detail.first[band].min())) < (most := int(detail.stop[band].max())):
                yield band, slice(least, most)


def _with_sinks(part: QueryBlock, sinks: Bounds, heads: np.ndarray) -> QueryBlock:
    """A sink is one more key, whose logit is given and whose value is zero. One of -∞ is not seen."""

    def extended(x: Any) -> Any:
        return None if x is None else np.pad(x, ((0, 1), (0, 0)))

    if not (present := sinks.value[heads] != -np.inf).any():
        return part
    return replace(
        part,
        keys=extended(part.keys),
        values=extended(part.values),
        k_slack=extended(part.k_slack),
        v_slack=extended(part.v_slack),
        visible=np.column_stack([part.visible, present]),
        sinks=np.where(present, sinks.value[heads], 0.0),
        sink_slack=np.where(present, _radius(sinks)[heads], 0.0),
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
    positions = np.arange(keys.start, keys.stop)
    window = (detail.first[tokens, None] <= positions) & (positions < detail.stop[tokens, None])
    return window if detail.mask is None else window & detail.mask[tokens, keys]


def _slack(x: Bounds, *scales: Bounds) -> np.ndarray | None:
    """Gives how far a kernel's x may be from its value, with any doubt in its scales moved into it."""
    stretch = np.prod([1 + _radius(each) / np.abs(each.value) for each in scales if not each.is_point])
    return None if x.is_point and stretch == 1 else _radius(x) + x.magnitude * (stretch - 1)


def _radius(x: Bounds) -> np.ndarray:
    return np.maximum(x.high - x.value, x.value - x.low)
