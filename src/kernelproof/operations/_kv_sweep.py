"""The sweep of attention, paged or not, which puts many lengths or query counts in one batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, groupby, islice

from ._operation import Shape
from ._requests import RequestsShape
from ._sweep import ALWAYS, Dimension, SweepSizes, affordable, dimensions

_Geometry = tuple[tuple[str, object], ...]
_MOST_REQUESTS = 64  # in a batch of lengths, so that a limit on the batch hides none of them
_EDGE_BUDGET, _DENSE_BUDGET = 1 << 21, 1 << 23  # elements of K
_EDGES_ALWAYS = 27  # the lengths around each power of two up to 1024, and below the other usual tiles
_FEW_LOGITS, _MANY_LOGITS = 1 << 18, 1 << 23
_REQUEST_BUDGET = 1 << 11  # requests times KV heads


@dimensions.register
def _(
    first: RequestsShape, own: Sequence[RequestsShape], further: Sequence[RequestsShape]
) -> list[Dimension]:
    shapes = [*own, *further]
    lengths = frozenset(length for shape in shapes for length in shape.lengths)
    queries = frozenset(count for shape in shapes for count in shape.query_counts)
    requests = frozenset(len(shape.lengths) for shape in shapes)
    found = [
        Dimension(
            "queries", queries, False, partial(_query_counts, own, shapes), lambda s: max(s.query_counts)
        ),
        Dimension("requests", requests, True, partial(_request_counts, shapes), lambda s: len(s.lengths)),
    ]
    if any(map(_has_history, shapes)):  # otherwise a length is a query count
        along = partial(_lengths, own, shapes)
        found.insert(0, Dimension("lengths", lengths, True, along, lambda s: max(s.lengths)))
    return [replace(each, is_batched=True) for each in found]


def _lengths(own: Sequence[RequestsShape], shapes: Sequence[RequestsShape], sizes: SweepSizes) -> list[Shape]:
    """Gives the edges at each geometry of the contract's shapes, and the lengths between at the cheapest.

    A kernel may have another path for several queries, so the cheapest prefill gets the edges too.
    """
    fewest = min(count for shape in shapes for count in shape.query_counts)
    chosen = {(geometry, fewest): _edges(base, sizes) for geometry, base in _geometries(own).items()}
    if sizes.between:
        cheapest = _cheapest(shapes)
        stride = -(-sum(sizes.between) * _width(cheapest) // _DENSE_BUDGET) | 1
        chosen[_geometry(cheapest), fewest] = [*sizes.edges, *sizes.between[stride - 1 :: stride]]
        if prefills := [shape for shape in shapes if max(shape.query_counts) > 1 and _has_history(shape)]:
            base = _cheapest(prefills)
            several = min(count for count in base.query_counts if count > 1)
            chosen.setdefault((_geometry(base), several), _edges(base, sizes))
    return [
        _batch(_geometries(shapes)[geometry], batch, [queries] * len(batch))
        for (geometry, queries), lengths in chosen.items()
        for batch in _in_batches([length for length in lengths if length >= queries])
    ]


def _query_counts(
    own: Sequence[RequestsShape], shapes: Sequence[RequestsShape], sizes: SweepSizes
) -> list[Shape]:
    """Gives a few counts at each geometry that prefills, and many at the cheapest, with edges for lengths."""
    prefills = [shape for shape in shapes if max(shape.query_counts) > 1] or list(shapes)
    cheapest = min(prefills, key=lambda shape: (shape.head_size < 8, shape.heads, shape.head_size))
    ragged = any(length % 2 for shape in shapes if _has_history(shape) for length in shape.lengths)
    batches = []
    for geometry, base in _geometries([*(shape for shape in own if shape in prefills), cheapest]).items():
        budget, always = (_MANY_LOGITS, ALWAYS) if geometry == _geometry(cheapest) else (_FEW_LOGITS, 0)
        counts = affordable(sizes.edges, lambda count: count * max(count, 256), budget // base.heads, always)
        for batch in _in_batches(counts):
            ends = cycle((255, 127, 511, 257, 63) if ragged else (0,))
            batches.append(_batch(base, list(map(max, batch, ends)), batch))
    return batches


def _request_counts(shapes: Sequence[RequestsShape], sizes: SweepSizes) -> list[Shape]:
    """Gives batches of many sizes, which are made of the contract's shortest requests."""
    base = _cheapest(shapes)
    every = sorted({pair for shape in shapes for pair in zip(shape.lengths, shape.query_counts, strict=True)})
    short = [pair for pair in every[:8] if pair[0] <= 32] or every[:1]
    cost = base.kv_heads * (1 + short[-1][0] * base.head_size // (1 << 13))
    counts = affordable(sizes.edges, lambda count: count * cost, _REQUEST_BUDGET, always=2)
    return [_batch(base, *map(list, zip(*islice(cycle(short), count), strict=True))) for count in counts]


def _edges(base: RequestsShape, sizes: SweepSizes) -> list[int]:
    return affordable(sizes.edges, lambda length: length, _EDGE_BUDGET // _width(base), _EDGES_ALWAYS)


def _cheapest(shapes: Sequence[RequestsShape]) -> RequestsShape:
    return min(shapes, key=lambda shape: (shape.head_size < 8, _width(shape), shape.heads))


def _in_batches(sizes: Sequence[int]) -> Iterator[list[int]]:
    """Yields batches that each end below a power of two, as a kernel may choose its path by the longest."""
    for _, group in groupby(sorted(set(sizes)), lambda size: min(max(size.bit_length(), 7), 12)):
        while batch := list(islice(group, _MOST_REQUESTS)):
            yield batch


def _batch(base: RequestsShape, lengths: list[int], queries: list[int]) -> Shape:
    new = queries if max(queries) > 1 else None
    return type(base).model_validate(dict(_geometry(base), lengths=lengths, queries=new))


def _geometries(shapes: Sequence[RequestsShape]) -> dict[_Geometry, RequestsShape]:
    return {_geometry(shape): shape for shape in shapes}


def _geometry(shape: RequestsShape) -> _Geometry:
    return tuple((key, each) for key, each in shape if key not in ("lengths", "queries", "blocks"))


def _width(shape: RequestsShape) -> int:
    return shape.kv_heads * shape.head_size


def _has_history(shape: RequestsShape) -> bool:
    """Says whether some request attends to tokens of an earlier call."""
    return shape.lengths != shape.query_counts
