"""Faults that connect the right steps wrongly: one value taken for another, or a step in the wrong place."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations, product

import torch

from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.oracles._tape.model import Step

from .arithmetic_faults import grouped_functions, replayed
from .evaluation import Changes, OnTensors, Outputs, StepFunction, after
from .graph import Expression, Graph
from .hypotheses import Hypothesis, Program

Shape = tuple[int, ...]
_SIDES = {"add": "term", "multiply": "factor", "quotient": "divisor", "divide": "divisor", "maximum": "bound"}
_LAGS = {0: "", -1: " of the iteration before", 1: " of the next iteration"}


@cache
def _broadcast_as(shape: Shape, wanted: Shape) -> Shape | None:
    """Gives the shape in which a value broadcasts to the wanted one, as a kernel would line it up."""
    long, wanted_long = ([size for size in each if size > 1] for each in (shape, wanted))
    if math.prod(shape) == math.prod(wanted) and long[-1:] == wanted_long[-1:]:
        return wanted
    for each in (shape, (*shape, 1), tuple(long), (*long, 1)):
        if len(each) <= len(wanted) and all(
            a in (1, b) for a, b in zip(each[::-1], wanted[::-1], strict=False)
        ):
            return each
    return None


def _reading(
    program: Program, index: int, wanted: Shape, is_latest: bool = True
) -> Callable[[], torch.Tensor] | None:
    """Gives the function that reads a value in a shape for the wanted one."""
    graph, plain = program.graph, program.plain
    if (shape := _broadcast_as(graph.shape(index), wanted)) is not None:
        return lambda: (plain.latest if is_latest else plain.values)[index].reshape(shape)
    return None


def _paired(steps: Expression, others: Expression, lag: int = 0) -> list[tuple[int, int]]:
    """Pairs each step of an expression with that of another in the same iteration, or one beside it."""
    if len(others) == 1:
        return [] if lag else [(each, others[0]) for each in steps]
    if len(steps) == 1:  # it lies after the loop
        return [(steps[0], others[lag - 1])] if lag < 1 else []
    if len(steps) != len(others):
        return []
    return [(each, others[at + lag]) for at, each in enumerate(steps) if 0 <= at + lag < len(others)]


def _with_input(position: int, read: Callable[[], torch.Tensor]) -> StepFunction:
    def step_with_it(step: Step, *inputs: torch.Tensor) -> torch.Tensor:
        mistaken = read().expand(inputs[position].shape)
        return compute(step, *inputs[:position], mistaken, *inputs[position + 1 :])

    return step_with_it


def _giving(read: Callable[[], torch.Tensor]) -> StepFunction:
    return lambda step, *inputs: read()


def _may_stand_for(graph: Graph, other: int, meant: int) -> bool:
    """Says whether it is worth a try. A plain number in the place of a tensor is fitted instead."""
    return other != meant and (graph.steps[other].op != "constant" or graph.size(other) == graph.size(meant))


def mistaken_values(program: Program) -> Iterator[Hypothesis]:
    """Yields the faults in which two values are swapped, or all readers of one take another."""
    graph = program.graph
    values = graph.expressions(graph.values())
    for one, other in combinations(values, 2):
        pairs = [pair for pair in _paired(one, other) if graph.size(pair[0]) == graph.size(pair[1])]
        if pairs and not any(min(pair) in graph.tape.sources(max(pair)) for pair in pairs[:1]):
            changes = _replacing(program, [*pairs, *(pair[::-1] for pair in pairs)], is_latest=False)
            yield f"{graph.name(one[0])} and {graph.name(other[0])} are swapped", changes
    for meant, other, (lag, when) in product(values, values, _LAGS.items()):
        if changes := _replacing(program, _paired(meant, other, lag)):
            yield f"{graph.name(meant[0])} is replaced by {graph.name(other[0])}{when}", changes
    yield from _mistaken_pointers(program)


def _mistaken_pointers(program: Program) -> Iterator[Hypothesis]:
    """Yields the same for operands of different sizes, such as the scales of rows and those of columns."""
    graph = program.graph
    for one, other in combinations(graph.operands, 2):
        if 0 < graph.size(one) != graph.size(other) > 0 and len(graph.shape(one)) == len(graph.shape(other)):
            first, second = (_from_memory_of(program, *each) for each in ((one, other), (other, one)))
            yield f"{graph.name(one)} and {graph.name(other)} are swapped", first | second
            yield f"{graph.name(one)} is replaced by {graph.name(other)}", first
            yield f"{graph.name(other)} is replaced by {graph.name(one)}", second


def _replacing(program: Program, pairs: list[tuple[int, int]], is_latest: bool = True) -> Changes:
    graph = program.graph
    pairs = [(meant, other) for meant, other in pairs if _may_stand_for(graph, other, meant)]
    reads = {meant: _reading(program, other, graph.shape(meant), is_latest) for meant, other in pairs}
    return {meant: _giving(read) for meant, read in reads.items() if read}


def _from_memory_of(program: Program, meant: int, other: int) -> dict[int, StepFunction]:
    """Gives the change that reads an operand through the pointer of one with another size."""
    flat = program.plain.values[other].flatten()
    return {meant: lambda step, x: flat[torch.arange(x.numel()) % len(flat)].view(x.shape)}


def mistaken_inputs(program: Program) -> Iterator[Hypothesis]:
    """Yields the faults in which just one of a value's readers takes another."""
    graph = program.graph
    values = graph.expressions(graph.values())
    for readers in graph.expressions(graph.live):
        last = graph.steps[readers[-1]]
        for position, meant in enumerate(last.inputs):
            is_shared = len(graph.readers[meant]) > 1 or last.inputs.count(meant) > 1
            for others, (lag, when) in product(values if is_shared else (), _LAGS.items()):
                changes: dict[int, StepFunction] = {}
                for reader, other in _paired(readers, others, lag):
                    own = graph.steps[reader].inputs[position : position + 1]
                    if own and other != reader and _may_stand_for(graph, other, own[0]):
                        read = _reading(program, other, graph.shape(own[0]))
                        changes |= {reader: _with_input(position, read)} if read else {}
                if changes:
                    words = f"reads {graph.name(others[0])}{when} in place of {graph.name(meant)}"
                    yield f"{_name_as_reader(graph, readers[-1])} {words}", changes


def _name_as_reader(graph: Graph, index: int) -> str:
    """Names a view by the expression that reads through it."""
    is_view = graph.steps[index].kind.move and index not in graph.outputs
    return f"`{graph.steps[index].text}`" if is_view else graph.name(index)


@dataclass(frozen=True)
class _Operation:
    """What a run of steps does to one value, such as a factor, a mask or an activation."""

    words: str
    sources: Expression
    results: Expression
    # Takes the number of the iteration and the shape of another value, and gives the function for that.
    applying: Callable[[int, Shape], OnTensors | None]

    def left_out(self, program: Program) -> Changes:
        return _replacing(program, list(zip(self.results, self.sources, strict=True)))


def _operations(program: Program) -> Iterator[_Operation]:
    graph = program.graph

    def with_sides(steps: Expression, main: int, turn: int, shape: Shape) -> OnTensors | None:
        step = graph.steps[steps[turn]]
        reads = [_reading(program, each, shape) for at, each in enumerate(step.inputs) if at != main]
        if not all(reads):
            return None
        return lambda x: compute(step, *(sides := [f() for f in reads if f])[:main], x, *sides[main:])

    def function(paths: list[tuple[int, list[int]]], turn: int, shape: Shape) -> OnTensors:
        return replayed(program, *paths[turn])

    for steps in graph.expressions(graph.of_kind(*_SIDES, "where", "softmax")):
        step = graph.steps[steps[-1]]
        mains = {"where": (1, 2), "add": (0, 1), "multiply": (0, 1)}.get(step.op, (0,))
        for main in (each for each in mains if graph.size(step.inputs[each]) == graph.size(steps[-1])):
            words = f"the {'mask' if step.op == 'where' else step.op} of `{step.text}`"
            if step.op in _SIDES:
                words = f"the {_SIDES[step.op]} {graph.name_of_input(steps[-1], 1 - main)}"
                words = (
                    f"the {_SIDES[step.op]} of `{step.text}`"
                    if "its own" in words or step.op == "maximum"
                    else words
                )
            sources = [graph.steps[each].inputs[main] for each in steps]
            yield _Operation(words, sources, steps, partial(with_sides, steps, main))
    for group in grouped_functions(graph):
        sources, results = (list(each) for each in zip(*group, strict=True))
        paths = [(source, path) for (source, _), path in group.items()]
        if graph.steps[results[0]].op not in _SIDES or len(paths[0][1]) > 1:
            yield _Operation(
                f"the function of {graph.name(results[0])}", sources, results, partial(function, paths)
            )


def misplaced_operations(program: Program) -> Iterator[Hypothesis]:
    """Yields the faults that apply an operation to another value, instead of its own or as well."""
    graph = program.graph
    targets = graph.expressions(each for each in graph.values() if graph.steps[each].op != "constant")
    for operation in _operations(program):
        turns, left_out = {each: at for at, each in enumerate(operation.results)}, operation.left_out(program)
        source = graph.name(graph.tape.origin(operation.sources[-1], "round", "negate"))
        for target in reversed(targets):  # of a chain that fits anywhere, the end is named first
            pairs = [(own, other) for own, other in _paired(target, operation.results) if own != other]
            functions = {own: operation.applying(turns[other], graph.shape(own)) for own, other in pairs}
            if added := {own: after(function) for own, function in functions.items() if function}:
                name = graph.name(target[0])
                owner = "before it" if name == source else f"to {source}"
                yield f"{name} gets {operation.words}, which belongs {owner}", {**added, **left_out}
                yield f"{name} also gets {operation.words}", added


def left_out_of_one_path(program: Program) -> Iterator[Hypothesis]:
    """Yields the faults in which a value is computed a second time for one reader, with a step left out."""
    graph, plain = program.graph, program.plain
    held = {i: _giving(partial(plain.values.__getitem__, i)) for i in graph.of_kind("sum", "max")}

    def outputs(changes: Changes, value: int, reader: int) -> Outputs:
        if not (values := plain.changed(changes)):
            return None
        position = graph.steps[reader].inputs.index(value)
        return plain.outputs({reader: _with_input(position, lambda: values[value])})

    operations = [each for each in _operations(program) if len(each.results) == 1]
    for value in (each for each in graph.live if len(graph.readers[each]) > 1):
        sources = graph.tape.sources(value)
        for operation, reader in product(operations, graph.readers[value]):
            if operation.results[0] in sources:
                words = f"{graph.name(reader)} computes its input anew, and leaves out {operation.words}"
                for changes in (left_out := operation.left_out(program), {**held, **left_out}):
                    yield words, partial(outputs, changes, value, reader)


def pairs_left_out(program: Program) -> Iterator[Hypothesis]:
    """Yields the faults that leave out two operations."""
    graph = program.graph
    for one, other in combinations(graph.operands, 2):
        for neutral in (torch.ones_like, torch.zeros_like):
            both = dict.fromkeys((one, other), after(neutral))
            yield f"{graph.name(one)} and {graph.name(other)} are both left out", both
    for first, second in combinations(_operations(program), 2):
        if first.results != second.results:
            changes = {**first.left_out(program), **second.left_out(program)}
            yield f"{first.words} and {second.words} are both left out", changes
