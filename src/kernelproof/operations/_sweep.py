"""The dimensions of an operation that a sweep can vary, and the shapes that it takes along each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, singledispatch
from operator import attrgetter
from typing import Any, TypeVar

from ._codec import DecodeShape
from ._kv_store import KvStoreShape
from ._operation import Shape

_T = TypeVar("_T")
# Each is an edge of some tile, with the side of it to take: the last size below, the edge or the first above.
# The likeliest to show a fault come first, since large operands leave time for only the first few.
_EDGES = (
    (1, 0),
    (512, 1),
    (256, -1),
    (512, -1),
    *((edge, -1) for edge in (128, 64, 32, 16, 384, 192, 96, 48, 320, 448)),
    *((edge, side) for side in (1, 0) for edge in (16, 32, 64, 128, 256)),
    (512, 0),
    (1024, -1),
    (1024, 1),
    *((edge, side) for edge in (4, 8) for side in (-1, 0, 1)),
    (2, 0),
    *((edge, -1) for edge in range(80, 512, 16)),
    *((edge, 1) for edge in (48, 96, 192, 320, 384, 448)),
    *((edge, -1) for edge in (768, 640, 1536, 2048)),
    (1024, 0),
    (2048, 1),
    (4096, -1),
    (4096, 1),
)
# A call that holds many sizes also gets every size to past 512, and those beside the edges of larger tiles.
_BETWEEN = (
    *range(1, 529),
    *range(543, 1024, 16),
    *(n + side for n in range(640, 4097, 128) for side in (-1, 1)),
)
ALWAYS = 4  # sizes that are taken whatever they cost
_BUDGET = 1 << 26  # of work along one dimension, in elements
_TERMS_PER_ELEMENT = 128  # so many terms of a product cost about as much as one element of an operand
_ROOMY = 8  # a dimension of this size has an inside as well as two ends


@dataclass(frozen=True)
class SweepSizes:
    """The sizes to try: those at the edges of tiles, the likeliest first, and those between them."""

    edges: tuple[int, ...]
    between: tuple[int, ...] = ()

    @classmethod
    def in_steps(cls, step: int, allowed: Callable[[int], bool]) -> "SweepSizes":
        """Gives the allowed multiples of `step` that lie nearest the edges, and the others between them."""
        nearest = ((edge + side + (step - 1) * (side >= 0)) // step * step for edge, side in _EDGES)
        edges = dict.fromkeys(size for size in nearest if size and allowed(size))
        others = (size for size in _BETWEEN if size % step == 0 and size not in edges)
        return cls(tuple(edges), tuple(filter(allowed, others)))


@dataclass(frozen=True)
class Dimension:
    """One size of an operation's shapes that a sweep varies."""

    name: str
    declared: frozenset[int]  # the sizes that the contract's shapes have
    counts_tokens: bool  # it changes from call to call in serving, whatever the model
    shapes: Callable[[SweepSizes], list[Shape]]
    size_of: Callable[[Any], int]  # the largest size that a shape has along it
    counts_rows: bool = False  # it counts a batch's rows, and a large batch is cheap enough for every probe
    is_batched: bool = False  # its shapes are batches of requests, too costly for any but the swept probe


def affordable(items: Iterable[_T], cost: Callable[[_T], int], budget: int, always: int = ALWAYS) -> list[_T]:
    """Gives the first few items, and each later one that still fits in the budget."""
    taken: list[_T] = []
    for item in items:
        if len(taken) < always or cost(item) <= budget:
            taken.append(item)
            budget -= cost(item)
    return taken


@singledispatch
def dimensions(first: Shape, own: Sequence[Shape], further: Sequence[Shape]) -> list[Dimension]:
    """Gives the dimensions of a contract with these `shapes` and `probe_shapes`. `first` tells their type."""
    shapes = [*own, *further]
    return [_named(name, shapes, name in first.token_counts) for name in type(first).model_fields]


@dimensions.register
def _(first: KvStoreShape, own: Sequence[KvStoreShape], further: Sequence[KvStoreShape]) -> list[Dimension]:
    bases = [shape.model_copy(update={"blocks": None}) for shape in (*own, *further)]
    declared = frozenset(shape.tokens for shape in bases)
    return [
        Dimension(
            "tokens", declared, True, partial(_along, "tokens", bases, roomy=2), attrgetter("tokens"), True
        )
    ]


@dimensions.register
def _(first: DecodeShape, own: Sequence[DecodeShape], further: Sequence[DecodeShape]) -> list[Dimension]:
    """Gives two dimensions: the size of the last axis, and the rows of a matrix."""
    shapes = [shape.complete() for shape in (*own, *further)]
    matrices = [shape for shape in shapes if shape.rank == 2]

    def along(axis: int, among: list[DecodeShape], sizes: SweepSizes) -> list[Shape]:
        base = min(among, key=lambda shape: shape.elements() // shape.dims[axis])
        lists = ([*base.dims[:axis], size, *base.dims[axis:][1:]] for size in sizes.edges)
        return affordable((base.model_copy(update={"size": each}) for each in lists), _work, _BUDGET)

    def dimension(name: str, axis: int, among: list[DecodeShape]) -> Dimension:
        declared, rows = frozenset(shape.dims[axis] for shape in among), axis == 0
        return Dimension(name, declared, rows, partial(along, axis, among), lambda s: s.dims[axis], rows)

    return [dimension("size", -1, shapes), *([dimension("rows", 0, matrices)] if matrices else [])]


def _named(name: str, shapes: Sequence[Shape], counts_tokens: bool) -> Dimension:
    complete = [shape.complete() for shape in shapes]
    declared = {getattr(shape, name) for shape in complete}
    if any(getattr(shape, name) is None for shape in shapes):  # the bank's matrices have many sizes
        declared.add(max(declared) * 2)
    along = partial(_along, name, complete)
    return Dimension(name, frozenset(declared), counts_tokens, along, attrgetter(name), counts_tokens)


def _along(name: str, shapes: Sequence[Shape], sizes: SweepSizes, roomy: int = _ROOMY) -> list[Shape]:
    """Gives the cheapest of the shapes whose other dimensions are roomy, with each of the sizes in turn."""

    def resized(shape: Shape, size: int) -> Shape:
        return shape.model_copy(update={name: size})

    def merit(shape: Shape) -> tuple[int, int]:
        others = [size for key, size in shape if key != name and isinstance(size, int)]
        return -min([roomy, *others]), _work(resized(shape, 256))

    base = min(shapes, key=merit)
    return affordable((resized(base, size) for size in sizes.edges), _work, _BUDGET)


def _work(shape: Shape) -> int:
    return shape.elements() + shape.terms() // _TERMS_PER_ELEMENT
