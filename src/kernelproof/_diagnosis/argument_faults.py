"""Faults in the indices, lengths and Python numbers of a call.

These are built into a tape, so the reference is traced anew for each fault.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, combinations
from typing import Any

import numpy as np
import torch

from kernelproof._errors import InputError

from .address_faults import index_faults, stride_faults
from .evaluation import Evaluation, Outputs, work_of
from .graph import Graph
from .hypotheses import Hypothesis, Program, in_turn
from .regions import TILES

_WORK_OF_TRACING = 30  # in evaluations


def wrong_arguments(program: Program) -> list[Iterator[Hypothesis]]:
    """Gives the faults in the values of each such operand, and those in its addresses, as separate lists."""
    graph, found = program.graph, []
    arrays = {at: x for at, x in enumerate(program.operands) if isinstance(x, np.ndarray) and x.size}
    integers = {at: x for at, x in arrays.items() if x.dtype.kind == "i"}
    for at, x in enumerate(program.operands):
        if isinstance(x, tuple):
            found.append(_as_hypotheses(program, at, _of_numbers(x)))
        elif at in integers:
            others = {graph.name(i): y for i, y in integers.items() if i != at and y.shape == x.shape}
            found += [
                _as_hypotheses(program, at, e) for e in (_of_integers(graph, x, others), _misread(graph, x))
            ]
        elif at in arrays and x.dtype == bool:
            masks = {"is taken to be true": x | True, "is taken to be false": x & False, "is inverted": ~x}
            found.append(_as_hypotheses(program, at, chain(masks.items(), _misread(graph, x))))
    return found


def _as_hypotheses(
    program: Program, position: int, faults: Iterable[tuple[str, Any]]
) -> Iterator[Hypothesis]:
    own: Any = program.operands[position]
    for words, changed in faults:
        if isinstance(own, np.ndarray):
            words, changed = f"{program.graph.name(position)} {words}", np.array(changed, own.dtype)
        if not np.array_equal(changed, own):
            yield words, partial(_traced_anew, program, position, changed)


def _traced_anew(program: Program, position: int, changed: Any) -> Outputs:
    program.plain.work += _WORK_OF_TRACING * work_of(program.graph.tape)
    operands = [*program.operands[:position], changed, *program.operands[position + 1 :]]
    try:
        with torch.inference_mode(False):  # since a reference may keep the tensors that it makes
            tape = program.trace(operands)
        other = Evaluation(tape, operands)
    except (InputError, RuntimeError, IndexError, ValueError):  # they may now be out of range
        return None
    outputs = [other.values[each] for each in other.tape.outputs]
    return (
        outputs
        if [x.shape for x in outputs] == list(map(program.graph.shape, program.graph.outputs))
        else None
    )


def _of_numbers(numbers: tuple[float, ...]) -> Iterator[tuple[str, tuple[float, ...]]]:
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


def _of_integers(graph: Graph, x: np.ndarray, others: dict[str, np.ndarray]) -> Iterator[tuple[str, Any]]:
    """Yields wrong indices or lengths, the likeliest first. A negative entry stays, as a mark of padding."""

    def padded(y: Any) -> np.ndarray:
        return np.where(x < 0, x, y)

    products = {a * b for a, b in combinations(graph.sizes, 2)}
    limits = sorted(each for each in {*graph.sizes, *products, int(x.max()) + 1} if each > x.max())
    sizes = [each for each in dict.fromkeys((*TILES[2:7], *graph.sizes, *TILES[:2])) if each <= x.max()]
    yield "is one too high", padded(x + 1)
    yield "is one too low", padded(np.maximum(x - 1, 0))
    yield "is taken to be 0", padded(0)
    if x.min() < 0:
        yield "has its negative entries taken for 0", np.maximum(x, 0)
        yield "has its zeros taken for negative entries", np.where(x == 0, x.min(), x)
        yield from (("has its negative entries counted from the end", x % each) for each in limits[:6])
    if x.ndim:
        at = np.broadcast_to(np.arange(x.shape[-1]), x.shape)
        yield from (("is taken to count up from 0", y) for y in (np.arange(x.size).reshape(x.shape), at))
        yield "is taken to count up from its first entry", padded((x[..., :1] + at) % limits[0])
        yield "is taken to count up from its first entry", padded((x[..., :1] + at) % limits[len(limits) > 1])
    yield "is taken to be its largest everywhere", np.full_like(x, x.max())
    for name, y in others.items():
        yield f"is replaced by {name}", y
        yield f"has {name} added to it", x + y
        yield f"has {name} taken from it", x - y
    for size in sizes if x.ndim < 2 else ():
        yield f"is rounded up to a multiple of {size}", padded(-(-x // size) * size)
        yield f"is rounded down to a multiple of {size}", padded(x // size * size)
    yield "is one too high", padded(np.minimum(x + 1, x.max()))
    yield "is doubled", padded(2 * x)
    yield "is halved", padded(x // 2)
    if x.ndim:
        yield "is taken to be its running total", x.cumsum(-1)
        yield "is taken to be the differences of its entries", np.diff(x, prepend=0)
        yield "is taken to be sorted", np.sort(x)
        yield "is taken for its inverse permutation", np.argsort(x, axis=None).reshape(x.shape)
    for size in sizes:
        yield f"is taken modulo {size}", padded(x % size)
        yield f"is capped at {size}", np.minimum(x, size)


def _misread(graph: Graph, x: np.ndarray) -> Iterator[tuple[str, Any]]:
    for words, function in in_turn(stride_faults(graph, x.shape, None), index_faults(graph, x.shape)):
        yield f"is read {words}", function(torch.tensor(x).long(), outside=0).numpy()
