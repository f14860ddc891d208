"""Faults in the indices, lengths and Python numbers of a call. These are built into a tape, so each takes
a tape of its own.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, combinations, permutations
from typing import Any

import numpy as np
import torch

from kernelproof._errors import InputError

from .address_faults import index_faults, stride_faults
from .evaluation import Evaluation, Outputs, work_of
from .graph import Graph
from .hypotheses import Hypothesis, Program
from .regions import TILES

_WORK_OF_TRACING = 30  # in evaluations


def wrong_arguments(program: Program) -> Iterator[Hypothesis]:
    graph = program.graph
    arrays = {at: x for at, x in enumerate(program.operands) if isinstance(x, np.ndarray) and x.size}
    integers = {at: x for at, x in arrays.items() if x.dtype.kind in "ib"}
    found = chain(
        (
            (at, *each)
            for at, x in enumerate(program.operands)
            if isinstance(x, tuple)
            for each in _numbers(x)
        ),
        _of_values(graph, integers),
        _of_two(graph, {at: x for at, x in integers.items() if x.dtype != bool}),
        _of_addresses(graph, integers),
    )
    for position, words, changed in found:
        own = program.operands[position]
        if not np.array_equal(changed, own):
            is_array = isinstance(own, np.ndarray)
            changed = np.asarray(changed).astype(own.dtype) if is_array else changed
            yield (
                f"{graph.name(position)} " * is_array + words,
                partial(_traced_anew, program, position, changed),
            )


def _traced_anew(program: Program, position: int, changed: Any) -> Outputs:
    program.plain.work += _WORK_OF_TRACING * work_of(program.graph.tape)
    operands = [*program.operands[:position], changed, *program.operands[position + 1 :]]
    try:
        other = Evaluation(program.trace(operands), operands)
    except (InputError, RuntimeError, IndexError, ValueError):  # they may now be out of range
        return None
    outputs = [other.values[each] for each in other.tape.outputs]
    return (
        outputs
        if [x.shape for x in outputs] == list(map(program.graph.shape, program.graph.outputs))
        else None
    )


def _numbers(numbers: tuple[float, ...]) -> Iterator[tuple[str, tuple[float, ...]]]:
    for at, number in enumerate(numbers):
        for other in (0.0, 1.0, math.inf):
            yield (
                f"the argument {number:g} is taken to be {other:g}",
                (*numbers[:at], other, *numbers[at + 1 :]),
            )
    for first, second in combinations(range(len(numbers)), 2):
        order = {first: second, second: first}
        swapped = tuple(numbers[order.get(at, at)] for at in range(len(numbers)))
        yield f"the arguments {numbers[first]:g} and {numbers[second]:g} are swapped", swapped


def _of_values(graph: Graph, integers: dict[int, np.ndarray]) -> Iterator[tuple[int, str, np.ndarray]]:
    for at, x in integers.items():
        if x.dtype == bool:
            yield at, "is taken to be true", np.ones_like(x)
            yield at, "is taken to be false", np.zeros_like(x)
            yield at, "is inverted", ~x
            continue
        yield at, "is one too high", np.where(x < 0, x, x + 1)
        yield at, "is one too high", np.where(x < 0, x, np.minimum(x + 1, x.max()))
        yield at, "is one too low", np.where(x < 1, x, x - 1)
        yield at, "is taken to be 0", np.minimum(x, 0)
        yield at, "is taken to be its largest everywhere", np.full_like(x, x.max())
        if x.min() < 0:
            yield at, "has its negative entries taken for 0", np.maximum(x, 0)
            yield at, "has its zeros taken for negative entries", np.where(x == 0, x.min(), x)
            products = {a * b for a, b in combinations(graph.sizes, 2)}
            for size in sorted(each for each in {*graph.sizes, *products} if each > x.max())[:8]:
                yield at, "has its negative entries counted from the end", x % size
        if x.ndim:
            yield at, "is taken to count up from 0", np.arange(x.size).reshape(x.shape)
            yield at, "is taken to count up from 0", np.broadcast_to(np.arange(x.shape[-1]), x.shape)
            yield at, "is taken to count up from its first entry", x[..., :1] + np.arange(x.shape[-1])
            yield at, "is taken to be its running total", x.cumsum(-1)
            yield at, "is taken to be the differences of its entries", np.diff(x, prepend=0)
            yield at, "is taken to be sorted", np.sort(x)
            yield at, "is taken for its inverse permutation", np.argsort(x, axis=None).reshape(x.shape)
    for at, x in ((at, x) for at, x in integers.items() if x.dtype != bool):
        yield at, "is doubled", np.where(x < 0, x, 2 * x)
        yield at, "is halved", x // 2
        for size in (each for each in dict.fromkeys((*TILES[1:8], *graph.sizes)) if each <= x.max()):
            yield at, f"is taken modulo {size}", np.where(x < 0, x, x % size)
            yield at, f"is rounded down to a multiple of {size}", np.where(x < 0, x, x // size * size)
            yield at, f"is rounded up to a multiple of {size}", np.where(x < 0, x, -(-x // size) * size)
            yield at, f"is capped at {size}", np.minimum(x, size)


def _of_two(graph: Graph, integers: dict[int, np.ndarray]) -> Iterator[tuple[int, str, np.ndarray]]:
    for (at, x), (other, y) in permutations(integers.items(), 2):
        if x.shape == y.shape:
            yield at, f"is replaced by {graph.name(other)}", y
            yield at, f"has {graph.name(other)} added to it", x + y
            yield at, f"has {graph.name(other)} taken from it", x - y


def _of_addresses(graph: Graph, integers: dict[int, np.ndarray]) -> Iterator[tuple[int, str, np.ndarray]]:
    """Yields the misreadings of each operand in turn, so that a long list keeps none from being tried."""
    found = [
        (rank, at, words, function)
        for at, x in integers.items()
        for faults in (index_faults(graph, x.shape), stride_faults(graph, x.shape, None))
        for rank, (words, function) in enumerate(faults)
    ]
    for _, at, words, function in sorted(found, key=lambda each: each[:2]):
        yield at, f"is read {words}", function(torch.tensor(integers[at]).long(), outside=0).numpy()
