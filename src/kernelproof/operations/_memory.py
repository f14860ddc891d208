"""The most memory that a case takes, from its shape alone. benchmarks/memory.py holds this to real peaks."""

import math
from functools import singledispatch
from typing import NamedTuple

from ._codec import Codes
from ._kv_batch import Read
from ._kv_store import Store
from ._operation import Shape
from ._shapes import Matrix, Product


class Part(NamedTuple):
    """Elements of one kind, and the bytes that each takes in the runner and in a CPU kernel's process."""

    elements: int
    runner: int
    kernel: int


@singledispatch
def parts(shape: Shape, lean: bool) -> list[Part]:
    """A `lean` case is there for its size alone, with no bank, no strided copies and few calls.

    This is for the operations that a formula defines, which keep bounds on every value on the way.
    """
    m, n, k = (getattr(shape, name, None) for name in "mnk")
    if not (m and n and k):
        return [Part(shape.elements(), *((90, 10) if lean else (100, 50)))]
    return [Part(n * k, *((19, 4) if lean else (36, 16))), Part(m * n, 130, 32), Part(m * k, 90, 22)]


@parts.register
def _(shape: Product, lean: bool) -> list[Part]:
    m, n, k = shape.m, shape.n or 1, shape.k or 1
    return [Part(n * k, *((2, 4) if lean else (12, 24))), Part(m * n, 80, 32), Part(m * k, 40, 22)]


@parts.register
def _(shape: Codes, lean: bool) -> list[Part]:
    return [Part(shape.elements(), *((9, 22) if lean else (30, 66)))]


@parts.register
def _(shape: Matrix, lean: bool) -> list[Part]:
    return [Part(shape.elements(), *((5, 8) if lean else (12, 26)))]


@parts.register
def _(shape: Store, lean: bool) -> list[Part]:
    return [
        Part(math.prod(shape.cache), *((5, 8) if lean else (7, 47))),
        Part(math.prod(shape.source), 90, 90),
    ]


@parts.register
def _(shape: Read, lean: bool) -> list[Part]:
    logits = max(new * length for new, length in zip(shape.new, shape.lengths, strict=True))
    return [
        Part(math.prod(shape.cache), *((2, 7) if lean else (4, 41))),
        Part(sum(shape.lengths) * shape.kv_heads * shape.head_size, 104, 12),
        Part(sum(shape.new) * shape.heads * shape.head_size, 70, 32),
        Part(len(shape.pages) * max(shape.pages), 16, 32),  # the block table
        Part(logits * shape.heads, 0, 18),  # the torch kernel holds a request's logits whole
    ]
