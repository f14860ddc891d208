"""What the families of faults are given and what they yield, and how a step's fault spreads over a tape."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, zip_longest
from typing import Any, TypeVar

from kernelproof.oracles._tape.model import Tape

from .evaluation import Changes, Evaluation, Outputs, StepFunction
from .graph import Expression, Graph

# In a fault's words, what follows this holds only for the case at hand, such as a stride's number.
DETAIL = "\0"
StepFault = tuple[str, StepFunction]  # in its words, $0 and $1 stand for the step's inputs
FaultsOfStep = Callable[[int], Iterable[StepFault]]
Hypothesis = tuple[str, Changes | Callable[[], Outputs]]  # a sentence, and the way to its outputs
_T = TypeVar("_T")
_INPUT = re.compile(r"\$(\d)")
_ORDINALS = ("first", "second", "third")
_MOST_LISTED = 4  # expressions that share a fault


@dataclass(frozen=True)
class Program:
    """A formula or reference on the operands of one case."""

    graph: Graph
    plain: Evaluation
    operands: Sequence[Any]
    trace: Callable[[Sequence[Any]], Tape]
    first_wrong: tuple[int, ...]  # the indices, along any axis, at which the kernel's wrong elements start


def in_each_expression(graph: Graph, indices: Iterable[int], faults: FaultsOfStep) -> Iterator[Hypothesis]:
    """Makes each fault in all the steps of one expression, as a kernel's loop would."""
    for expression in graph.expressions(indices):
        for words, changes in _shared(expression, faults):
            yield _sentence(graph, max(changes), words), changes


def in_several_expressions(
    graph: Graph, indices: Iterable[int], faults: FaultsOfStep
) -> Iterator[Hypothesis]:
    """Makes one fault in all the expressions of a kind, or in two, as a line that was copied would."""
    indices = list(indices)
    for op in dict.fromkeys(graph.steps[each].op for each in indices):
        for words, changes in _shared([each for each in indices if graph.steps[each].op == op], faults):
            expressions = graph.expressions(changes) if len(changes) > 1 else []
            pairs = combinations(expressions, 2) if len(expressions) <= 2 * _MOST_LISTED else ()
            groups = [tuple(changes), *(tuple(sorted({*one, *other})) for one, other in pairs)]
            for group in dict.fromkeys(groups):
                names = list(dict.fromkeys(map(graph.name, group)))
                if list(group) not in expressions and len(group) > 1 and len(names) <= _MOST_LISTED:
                    subject = f"each of {' and '.join(names)}" if names[1:] else names[0]
                    plainly = _INPUT.sub(lambda found: f"its {_ORDINALS[int(found[1])]} input", words)
                    yield f"{subject} {plainly}", {each: changes[each] for each in group}


def in_some_iterations(graph: Graph, indices: Iterable[int], faults: FaultsOfStep) -> Iterator[Hypothesis]:
    """Makes each fault in only some of a loop's iterations, such as those that start a chunk."""
    loops = [each for each in graph.expressions(indices) if len(each) > 2]
    found = [(loop, list(_shared(loop, faults))) for loop in loops]
    periods = (each for each in (16, 8, 32, 64, 4, 128, 2) if each < max(map(len, loops), default=0))
    parts = {"in its first iteration": slice(1), "in its last iteration": slice(-1, None)}
    parts |= {"in all but its first iteration": slice(1, None), "in all but its last iteration": slice(-1)}
    for period in periods:
        parts[f"in the first iteration of each new chunk of {period}"] = slice(period, None, period)
        parts[f"in the iterations past the first {period}"] = slice(period, None)
    for when, part in parts.items():
        for loop, shared in found:
            for words, changes in shared:
                if some := {each: changes[each] for each in loop[part] if each in changes}:
                    yield f"{_sentence(graph, max(changes), words)} {when}", some


def in_turn(*lists: Iterable[_T]) -> Iterator[_T]:
    """Takes one from each list in turn, so that each has its likeliest tried before the work is spent."""
    return (each for row in zip_longest(*lists) for each in row if each is not None)


def _shared(steps: Expression, faults: FaultsOfStep) -> Iterator[tuple[str, Changes]]:
    """Yields each fault once, in all of these steps that can have it."""
    found: dict[tuple[str, int], dict[int, StepFunction]] = {}
    for index in steps:
        seen = Counter[str]()
        for words, function in faults(index):
            seen[words] += 1
            found.setdefault((words, seen[words]), {})[index] = function
    return ((words, changes) for (words, _), changes in found.items())


def _sentence(graph: Graph, index: int, words: str) -> str:
    return f"{graph.name(index)} {_INPUT.sub(lambda found: graph.name_of_input(index, int(found[1])), words)}"
