"""Steps that choose elements by computed values, on which sound kernels may disagree.

Where a choice is open and the kernel does not tell which it made, what follows from it is not judged.
"""

from dataclasses import dataclass

import numpy as np

from .bounds import Bounds, monotone, settle, where


@dataclass(frozen=True, eq=False)
class TopK:
    count: int
    ordered: bool = True  # the largest comes first
    usual: np.ndarray | None = None  # torch's choice, which holds where it is sound and a kernel returns none


def provided(x: Bounds, condition: Bounds) -> Bounds:
    """Gives x where the condition holds for every sound kernel."""
    shape = np.broadcast_shapes(x.value.shape, condition.value.shape)
    return monotone(lambda values: np.broadcast_to(values, shape), x).unjudged(condition.low != 1)


def free_unless(x: Bounds, condition: Bounds, low: float, high: float) -> Bounds:
    """Gives x where the condition holds, and else any value between the ends."""
    usual = np.where(np.isfinite(x.value), x.value, 0)
    return where(condition, x, Bounds(usual, np.array(low), np.array(high)))


def gather(x: Bounds, index: Bounds) -> Bounds:
    """Takes elements along the last axis."""
    places = _places(index, x)
    return monotone(lambda values: np.take_along_axis(values, places, -1), x).unjudged(
        index.low != index.high
    )


def scatter(target: Bounds, index: Bounds, source: Bounds) -> Bounds:
    """Replaces elements along the last axis."""

    def replaced(values: np.ndarray, new: np.ndarray) -> np.ndarray:
        values = values.copy()
        np.put_along_axis(values, places, new, -1)
        return values

    places = _places(index, target)
    # Of two writes to one place, either may be the last.
    in_doubt = (index.low != index.high).any(-1, keepdims=True)
    twice = (np.diff(np.sort(places), axis=-1) == 0).any(-1, keepdims=True)
    new = np.broadcast_to(source.value, places.shape)
    differ = (new != new[..., :1]).any(-1, keepdims=True)
    return monotone(replaced, target, source).unjudged(in_doubt | (twice & differ))


def largest(x: Bounds, count: int) -> Bounds:
    """Gives the largest values of the last axis in falling order, whichever way ties go."""
    return monotone(lambda values: np.sort(values, axis=-1)[..., : -count - 1 : -1], x)


def topk(x: Bounds, detail: TopK, chosen: np.ndarray | None) -> Bounds:
    """Gives the indices of the largest values of the last axis: a kernel's own, where they are sound."""
    x = settle(x)
    rows, size = x.value.shape[:-1], x.value.shape[-1]
    order = np.argsort(-x.value, axis=-1, kind="stable")
    told = chosen is not None and chosen.size % (x.value.size // size) == 0
    for proposal in (detail.usual, chosen if told else None):
        if proposal is not None and (proposal := proposal.reshape(*rows, -1)).shape[-1] <= size:
            order = _adopted(x, order, proposal.astype(np.int64), detail.ordered)
    result = Bounds.point(order[..., : detail.count].astype(np.float64))
    unknown = np.isnan(x.low + x.high).any(axis=-1, keepdims=True)
    return result.unjudged(unknown if told else unknown | _could_differ(x, order, detail))


def _adopted(x: Bounds, order: np.ndarray, proposal: np.ndarray, ordered: bool) -> np.ndarray:
    """Moves the proposed indices to the front of each row where they are a sound choice.

    They keep their own order if that is sound too.
    """
    size, count = order.shape[-1], proposal.shape[-1]
    rank = np.full(order.shape, count)
    np.put_along_axis(rank, proposal.clip(0, size - 1), np.arange(count), -1)
    members = rank < count
    valid = ((proposal >= 0) & (proposal < size)).all(-1) & (members.sum(-1) == count)
    sound = valid & (np.where(members, x.high, np.inf).min(-1) >= np.where(members, -np.inf, x.low).max(-1))
    as_given, by_value = np.lexsort((-x.value, rank)), np.lexsort((-x.value, ~members))
    low, high = (np.take_along_axis(end, as_given, -1) for end in (x.low, x.high))
    in_order = (high >= _most_from_here_on(low)).all(-1) | (not ordered)
    return np.where(
        np.expand_dims(sound, -1), np.where(np.expand_dims(in_order, -1), as_given, by_value), order
    )


def _could_differ(x: Bounds, order: np.ndarray, detail: TopK) -> np.ndarray:
    """Says for each place whether another index could soundly stand there."""
    low, high = (np.take_along_axis(end, order, -1) for end in (x.low, x.high))
    # Whether some element before each boundary between places may be no larger than one after it.
    crossed = np.minimum.accumulate(low, axis=-1)[..., :-1] <= _most_from_here_on(high)[..., 1:]
    crossed = np.pad(crossed, [(0, 0)] * (order.ndim - 1) + [(1, 1)])
    if not detail.ordered:
        return crossed[..., detail.count, None]
    return (crossed[..., :-1] | crossed[..., 1:])[..., : detail.count]


def _most_from_here_on(values: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(values[..., ::-1], axis=-1)[..., ::-1]


def _places(index: Bounds, of: Bounds) -> np.ndarray:
    return np.nan_to_num(index.value).clip(0, of.value.shape[-1] - 1).astype(np.int64)
