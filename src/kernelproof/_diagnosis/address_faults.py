"""Faults that read or write the wrong elements of a tensor: a wrong index, stride, offset or mask."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import combinations, pairwise, product

import numpy as np
import torch
import torch.nn.functional as F

from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.oracles._tape.model import Step

from .evaluation import OnTensors, StepFunction, after
from .graph import Graph
from .hypotheses import DETAIL, Hypothesis, Program, StepFault, in_turn
from .regions import TILES, padded_sizes, regions

# Its words follow "is read" or "is written". Its function takes a tensor and what lies outside that.
Addressing = tuple[str, OnTensors]
_MOST_PERIODS = 14


def wrong_loads(program: Program, index: int) -> Iterator[StepFault]:
    graph, step = program.graph, program.graph.steps[index]
    given = program.operands[step.detail] if step.op == "operand" else None
    is_plain = isinstance(given, np.ndarray) and given.shape == step.shape
    strides = tuple(each // given.itemsize for each in given.strides) if is_plain else None  # type: ignore[union-attr]
    indices = ((f"is read {words}", partial(f, outside=0.0)) for words, f in index_faults(graph, step.shape))
    # NaN stands for anything that may lie outside, but it spoils every sum that it enters.
    layouts = product(stride_faults(graph, step.shape, strides), (math.nan, 0.0))
    layouts_read = ((f"is read {words}", partial(f, outside=outside)) for (words, f), outside in layouts)
    masks = _masked_regions(step.shape if step.op == "operand" else (), graph.sizes)
    zeros = ((f"is read as 0 {words}", partial(torch.masked_fill, mask=m, value=0.0)) for words, m in masks)
    return ((words, after(function)) for words, function in in_turn(indices, layouts_read, zeros))


def wrong_second_loads(program: Program, index: int) -> Iterator[StepFault]:
    """Yields the faults of just this step's load of an operand, which other steps read rightly."""
    graph, inputs = program.graph, program.graph.steps[index].inputs

    def loading(operand: int, load: StepFunction, step: Step, *values: torch.Tensor) -> torch.Tensor:
        wrong = load(graph.steps[operand], program.plain.values[operand]).expand(graph.shape(operand))
        return compute(step, *(wrong if i == operand else x for i, x in zip(inputs, values, strict=True)))

    for operand in (each for each in graph.operands if each in inputs and len(graph.readers[each]) > 1):
        for words, load in wrong_loads(program, operand):
            yield f"has its own load of {graph.name(operand)}, which {words}", partial(loading, operand, load)


def wrong_stores(program: Program, index: int) -> Iterator[StepFault]:
    """Yields the faults of an output's store. What is not written keeps its old contents, or is NaN or 0."""
    graph, new = program.graph, program.plain.values[index]
    old = program.plain.values[graph.in_place[index]] if index in graph.in_place else None
    for words, mask in _masked_regions(new.shape, (*graph.sizes, *program.first_wrong)):
        if old is None:
            yield f"is zero {words}", after(partial(torch.masked_fill, mask=mask, value=0.0))
        left = torch.tensor(math.nan) if old is None else old
        yield f"is not written {words}", after(partial(left.where, mask))
    before = torch.full_like(new, math.nan) if old is None else old
    is_new = ((new != before) & ~new.isnan()).flatten().numpy()

    def scattered(function: OnTensors, y: torch.Tensor) -> torch.Tensor:
        places = function(torch.arange(y.numel()).view(y.shape), outside=-1).flatten().numpy()
        result, stored = before.flatten().numpy().copy(), is_new & (places >= 0)
        result[places[stored]] = y.flatten().numpy()[stored]  # of several writes to one place, the last stays
        return torch.from_numpy(result).view(y.shape)

    for words, function in (*index_faults(graph, new.shape), *stride_faults(graph, new.shape, None)):
        yield f"is written {words}", after(partial(scattered, function))


def lost_writes(program: Program, index: int) -> Iterator[StepFault]:
    """Yields the faults of an output that concern all of it."""
    graph = program.graph
    if str(graph.steps[graph.steps[index].inputs[0]].dtype) in ("uint8", "int8"):
        yield "has its nibbles swapped", after(lambda y: y % 16 * 16 + y % 256 // 16)
    if index in graph.in_place:
        old = program.plain.values[graph.in_place[index]]
        yield "is never written", after(lambda y: old)
        yield "is added to, and not replaced", after(lambda y: (old + y).where(y != old, old))
        yield "is zeroed where it should be left alone", after(lambda y: y.where(y != old, 0))


def wrong_repeats(program: Program, index: int) -> Iterator[StepFault]:
    """Yields the faults of a view that repeats elements, as one does that gives each head its KV head."""
    step = program.graph.steps[index]
    long = [axis for axis, size in enumerate(step.shape) if size > 1 and step.op == "strided"]
    for first, second in pairwise(long):
        if (step.detail[0][first] == 0) != (step.detail[0][second] == 0):
            wrong, right = ("%", "//") if step.detail[0][first] else ("//", "%")
            words = f"is repeated by i {wrong} n, where i {right} n is right"
            yield words, after(partial(_swapped_back, first, second))


def _masked_regions(shape: Sequence[int], sizes: tuple[int, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    for axis, size in enumerate(shape):
        for words, mask in regions(size, sizes):
            yield f"along axis {axis} {words}", mask.view(-1, *[1] * len(shape[axis + 1 :]))


def index_faults(graph: Graph, shape: Sequence[int]) -> Iterator[Addressing]:
    def along(axis: int) -> Iterator[Addressing]:
        for words, index in _index_maps(shape[axis], graph.sizes):
            yield f"along axis {axis} {words}", partial(_selected, axis, index)

    return in_turn(*map(along, range(len(shape))))


def _selected(axis: int, index: torch.Tensor, x: torch.Tensor, outside: float) -> torch.Tensor:
    if index.max() < x.shape[axis]:
        return x.index_select(axis, index)
    return F.pad(x, (0, 0) * (x.ndim - axis - 1) + (0, 1), value=outside).index_select(axis, index)


@lru_cache(maxsize=64)
def _index_maps(size: int, sizes: tuple[int, ...]) -> list[tuple[str, torch.Tensor]]:
    """Gives each distinct map once, under its plainest words. The index `size` lies outside."""
    found = {tuple(range(size)): ("", torch.arange(size))}
    for words, index in _maps(size, sizes) if size > 1 else ():
        index = index.where((index >= 0) & (index < size), size)
        found.setdefault(tuple(index.tolist()), (words, index))
    return list(found.values())[1:]


def _maps(size: int, sizes: tuple[int, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    at = torch.arange(size)
    yield "always at its first index", at * 0
    yield "always at its last index", at * 0 + size - 1
    yield "in reverse", at.flip(0)
    for words, shifted in (("at i + 1", at + 1), ("at i - 1", at - 1)):
        yield from ((words, each) for each in (shifted % size, shifted.clamp(0, size - 1), shifted))
    if size % 2 == 0:
        yield "with its halves swapped", at.roll(size // 2)
        yield "in its first half twice", at % (size // 2)
        yield "in its second half twice", at % (size // 2) + size // 2
        yield "with each pair of neighbours swapped", at ^ 1
        yield "with its two halves interleaved", interleaving(size)
        yield "at its even indices first, and then the odd ones", interleaving(size).argsort()
    divisors = (each for each in range(2, min(size, 256)) if not size % each)
    periods = [each for each in dict.fromkeys((*TILES, *sizes, *divisors)) if each < size]
    for period in periods[:_MOST_PERIODS]:
        tiles, inside = at // period, at % period
        yield f"at the first index of each tile of {period}", tiles * period
        yield f"at i % {period}", inside
        yield f"at i // {period}", tiles
        yield f"at i + {period}", (at + period) % size
        yield f"at i - {period}", (at - period) % size
        yield f"at an index that stops at {period - 1}", at.clamp(max=period - 1)
        if period <= 8:
            yield from (
                (f"at i * {period}", each) for each in (at * period % size, (at * period).clamp(max=size - 1))
            )
        if size % period:
            continue
        yield f"with i // n and i % n swapped, for n = {period}", inside * (size // period) + tiles
        yield f"in reverse within each tile of {period}", at + period - 1 - 2 * inside
        if period % 2 == 0:
            start, order = tiles * period, interleaving(period)
            yield f"with the halves swapped in each tile of {period}", start + (inside + period // 2) % period
            yield f"with the halves interleaved in each tile of {period}", start + order[inside]
            yield f"at the even indices first in each tile of {period}", start + order.argsort()[inside]


def interleaving(size: int) -> torch.Tensor:
    """Gives the indices that take an element from each half in turn."""
    return torch.arange(size).reshape(2, -1).T.flatten()


def stride_faults(graph: Graph, shape: Sequence[int], own: Sequence[int] | None) -> Iterator[Addressing]:
    """Yields the ways to address with other strides a tensor that has its `own`, or else is contiguous."""
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    own, long = own or dense, [axis for axis, size in enumerate(shape) if size > 1]

    def with_strides(changed: dict[int, int], offset: int = 0) -> OnTensors:
        return partial(_restrided, own, [changed.get(axis, each) for axis, each in enumerate(own)], offset)

    if any(own[axis] != dense[axis] for axis in long):
        yield "as if it were contiguous", with_strides(dict(enumerate(dense)))
    for first, second in combinations(long, 2):
        words = f"as if axes {first} and {second} were swapped"
        yield from ((words, partial(each, first, second)) for each in (_swapped, _swapped_back))
        if shape[first] != shape[second]:
            yield words, with_strides({first: own[second], second: own[first]})
    for offset in (1, -1) if long[1:] else ():
        yield f"one element too {'late' if offset > 0 else 'early'}", with_strides({}, offset)
    for axis in long if long[1:] or own != dense else ():
        right = own[axis]
        near = (right - 1, right + 1, 2 * right, right // 2, 1, *padded_sizes(right).values())
        others = (*graph.sizes, *graph.strides, *near) if right > 1 else (2,)
        for stride in sorted(each for each in set(others) if 0 < each != right and each <= 8 * right + 64):
            words = f"with a wrong stride along axis {axis}{DETAIL}: {stride} for {right}"
            yield words, with_strides({axis: stride})
            if outer := {each: own[each] // right * stride for each in long if own[each] > right > 0}:
                yield words, with_strides({axis: stride} | outer)


def _swapped(first: int, second: int, x: torch.Tensor, outside: float = 0.0) -> torch.Tensor:
    return x.reshape(x.transpose(first, second).shape).transpose(first, second)


def _swapped_back(first: int, second: int, x: torch.Tensor, outside: float = 0.0) -> torch.Tensor:
    return x.transpose(first, second).reshape(x.shape)


def _restrided(
    own: Sequence[int], strides: Sequence[int], offset: int, x: torch.Tensor, outside: float
) -> torch.Tensor:
    span = max(sum((size - 1) * s for size, s in zip(x.shape, each, strict=True)) for each in (own, strides))
    memory, once = x.new_full((span + 3,), outside), tuple(slice(None if each else 1) for each in own)
    memory.as_strided(x[once].shape, own, 1).copy_(x[once])
    return memory.as_strided(x.shape, strides, 1 + offset)


def wrong_pairs(program: Program) -> Iterator[Hypothesis]:
    """Yields the faults that take the last axis in another order, and put the results back in theirs."""
    graph = program.graph
    size = (graph.shape(graph.outputs[0]) or (1,))[-1]
    outputs = [i for i in graph.outputs if graph.shape(i)[-1:] == (size,)]
    wide = [i for i in graph.operands if graph.shape(i)[-1:] == (size,)]
    like_outputs = [i for i in wide if any(graph.shape(i) == graph.shape(each) for each in outputs)]
    widths = {size, size // 2, *graph.sizes, *(2 * each for each in graph.sizes)}
    for width in sorted(each for each in widths if 4 <= each <= size and each % 2 == 0):
        at, pairs = torch.arange(size), interleaving(width)
        orders = [torch.cat([pairs, at[width:]])]
        orders += [at // width * width + pairs[at % width]] if width < size and not size % width else []
        for order in orders:
            for words, there in (
                ("pairs the two halves of the last axis, where neighbours belong together", order),
                ("pairs neighbours in the last axis, where its two halves belong together", order.argsort()),
            ):
                load, store = (
                    after(partial(_selected, -1, each, outside=0.0)) for each in (there, there.argsort())
                )
                for moved in dict.fromkeys(map(tuple, (wide, like_outputs, like_outputs[:1]))):
                    yield f"it {words}", dict.fromkeys(moved, load) | dict.fromkeys(outputs, store)
