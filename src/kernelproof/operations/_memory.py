"""The most memory that a case takes, from its shape alone. benchmarks/memory.py holds this to real peaks."""

import math
from functools import singledispatch
from typing import NamedTuple

from ._codec import Codes
from ._kv_batch import Read
from ._kv_store import Store
from ._operation import Shape
from ._shapes import Matrix


class Part(NamedTuple):
    """Elements of one kind, and the bytes that each takes in the runner and in a kernel's process on a CPU."""

    elements: int
    runner: int
    kernel: int


@singledispatch
def parts(shape: Shape, lean: bool) -> list[Part]:
    """A `lean` case is one of `large_shapes`, which has no bank, no strided copies and few calls."""
    m, n, k = (getattr(shape, name, None) for name in "mnk")
    if not (m and n and k):
        return [Part(shape.elements(), 120, 66)]
    weights = Part(n * k, 3, 5) if lean else Part(n * k, 12, 24)
    return [weights, Part(m * n, 70, 32), Part(m * k, 30, 22)]


@parts.register
def _(shape: Codes, lean: bool) -> list[Part]:
    return [Part(shape.elements(), *((11, 25) if lean else (30, 66)))]


@parts.register
def _(shape: Matrix, lean: bool) -> list[Part]:
    return [Part(shape.elements(), *((24, 10) if lean else (48, 26)))]


@parts.register
def _(shape: Store, lean: bool) -> list[Part]:
    return [Part(math.prod(shape.cache), 7, 13 if lean else 47), Part(math.prod(shape.source), 90, 90)]


@parts.register
def _(shape: Read, lean: bool) -> list[Part]:
    logits = max(new * length for new, length in zip(shape.new, shape.lengths, strict=True))
    return [
        Part(math.prod(shape.cache), *((2, 11) if lean else (4, 41))),
        Part(sum(shape.lengths) * shape.kv_heads * shape.head_size, 104, 12),
        Part(sum(shape.new) * shape.heads * shape.head_size, 70, 32),
        Part(len(shape.pages) * max(shape.pages), 16, 32),  # the block table
        Part(logits * shape.heads, 0, 18),  # the torch kernel holds a request's logits whole
    ]
