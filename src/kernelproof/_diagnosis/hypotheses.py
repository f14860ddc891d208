"""The changes to a tape that are tried against a kernel's wrong values, the likeliest first."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import combinations, permutations

import torch

from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.oracles._tape.model import Step, Tape

from .evaluation import Changes, Evaluation
from .misreadings import interleaving, misreadings
from .slips import Slip, after, giving, slips

Hypothesis = tuple[str, Changes]
_PASSING_ON = ("round", "may_round", "may_store", "about", "provided")
_ORDINALS = ("first", "second", "third")
_INDEXED_ANEW = ("dot", "sum", "max", "gather", "attention")  # a kernel stores these, and reads them again


def hypotheses(plain: Evaluation) -> Iterator[Hypothesis]:
    tape = plain.tape
    operands = [i for i in sorted(tape.live) if tape.steps[i].op == "operand"]
    own = [i for i in sorted(tape.live) if _source(tape, i) == i]
    yield from in_steps(tape, own, partial(slips, plain))
    yield from in_steps(tape, operands, partial(_misread, tape))
    yield from _of_several_operands(plain, operands)
    stored = [i for i in sorted(tape.live) if tape.steps[i].op in ("constant", *_INDEXED_ANEW)]
    outputs = [i for i in tape.outputs if tape.origin(i, *_PASSING_ON) not in stored]
    yield from in_steps(tape, [*stored, *outputs], partial(_misread, tape))
    yield from _in_several_expressions(plain, own)


def in_steps(
    tape: Tape, indices: Iterable[int], of_step: Callable[[int], Iterable[Slip]]
) -> Iterator[Hypothesis]:
    """Makes each slip in all the steps of one expression, as a kernel's loop would."""
    for group in expressions(tape, indices):
        for words, changes in _shared_slips(group, of_step):
            yield f"{subject(tape, max(changes))} {_with_inputs(tape, max(changes), words)}", changes


def _shared_slips(group: list[int], of_step: Callable[[int], Iterable[Slip]]) -> Iterator[Hypothesis]:
    found: dict[tuple[str, int], dict[int, Callable[..., torch.Tensor]]] = {}
    for index in group:
        seen = Counter[str]()
        for words, function in of_step(index):
            seen[words] += 1
            found.setdefault((words, seen[words]), {})[index] = function
    return ((words, changes) for (words, _), changes in found.items())


def _in_several_expressions(plain: Evaluation, indices: list[int]) -> Iterator[Hypothesis]:
    """Makes one slip in all the steps of a kind, as a function that a kernel calls twice would."""
    tape = plain.tape
    for op in sorted({tape.steps[i].op for i in indices} - {"operand", "add", "multiply"}):
        for words, changes in _shared_slips(
            [i for i in indices if tape.steps[i].op == op], partial(slips, plain)
        ):
            if 1 < len(subjects := dict.fromkeys(f"`{tape.steps[i].text}`" for i in changes)) <= 3:
                plainly = re.sub(r"\$(\d)", lambda found: f"its {_ORDINALS[int(found[1])]} input", words)
                yield f"each of {' and '.join(subjects)} {plainly}", changes


def expressions(tape: Tape, indices: Iterable[int]) -> Iterator[list[int]]:
    """Yields the steps of each expression. Where a few of one torch operator differ, each comes alone too."""
    groups: dict[tuple[str, str], list[int]] = {}
    for index in indices:
        groups.setdefault((tape.steps[index].op, tape.steps[index].text), []).append(index)
    for group in groups.values():
        yield group
        if 1 < len(group) <= 4:
            yield from ([index] for index in group)


def subject(tape: Tape, index: int) -> str:
    """Names a step by its expression, and by its kind too where one torch operator is several steps."""
    step = tape.steps[index]
    kinds = {each.op for i, each in enumerate(tape.steps) if each.text == step.text and computes(tape, i)}
    if step.op == "constant" and kinds:
        return f"`{step.text}` (its {'mask' if 'where' in kinds and step.shape else 'constant'})"
    return f"`{step.text}`" + (f" (its {step.op})" if len(kinds) > 1 and computes(tape, index) else "")


def computes(tape: Tape, index: int) -> bool:
    return (
        bool(tape.steps[index].inputs) and _source(tape, index) == index and not tape.steps[index].kind.move
    )


def is_one(step: Step) -> bool:
    """Says whether it is the factor of 1 that torch's decompositions bring along."""
    return step.op == "constant" and not step.shape and step.detail == 1


def _source(tape: Tape, index: int) -> int:
    """Gives the step whose values this one only moves, rounds, negates or multiplies by 1."""
    step = tape.steps[index := tape.origin(index, *_PASSING_ON, "negate")]
    others = [each for each in step.inputs if not is_one(tape.steps[tape.origin(each)])]
    return _source(tape, others[0]) if step.op == "multiply" and len(others) == 1 else index


def _with_inputs(tape: Tape, index: int, words: str) -> str:
    def name(found: re.Match[str]) -> str:
        inputs = tape.steps[index].inputs
        if int(found[1]) >= len(inputs):
            return found[0]
        step = tape.steps[_source(tape, inputs[int(found[1])])]
        return f"its own {step.op}" if step.text == tape.steps[index].text else f"`{step.text}`"

    return re.sub(r"\$(\d)", name, words)


def _misread(tape: Tape, index: int) -> Iterator[Slip]:
    return ((words, after(function)) for words, function in misreadings(tape.steps[index].shape))


def _of_several_operands(plain: Evaluation, operands: list[int]) -> Iterator[Hypothesis]:
    tape, values = plain.tape, plain.values
    for one, other in combinations(operands, 2):
        if (shape := tape.steps[one].shape) != tape.steps[other].shape:
            continue
        both = f"{subject(tape, one)} and {subject(tape, other)}"
        yield f"{both} are swapped", {one: giving(values[other]), other: giving(values[one])}
        for used, unused in permutations((one, other)):
            yield (
                f"{subject(tape, used)} is read in place of {subject(tape, unused)}",
                {unused: giving(values[used])},
            )
        yield f"{both} are both left out", dict.fromkeys((one, other), after(torch.ones_like))
        for words, function in misreadings(shape):
            yield f"each of {both} {words}", dict.fromkeys((one, other), after(function))
    yield from _other_pairs(tape, operands)


def _other_pairs(tape: Tape, operands: list[int]) -> Iterator[Hypothesis]:
    """Yields those that take the last axis in another order, and put the results back in theirs."""
    size = (tape.steps[tape.outputs[0]].shape or (1,))[-1]
    if size % 2 or size < 4:
        return
    outputs = [i for i in tape.outputs if tape.steps[i].shape[-1:] == (size,)]
    wide = [i for i in operands if tape.steps[i].shape[-1:] == (size,)]
    like_outputs = [i for i in wide if any(tape.steps[i].shape == tape.steps[each].shape for each in outputs)]
    for words, order in (
        ("pairs the two halves of the last axis, where neighbours belong together", interleaving(size)),
        (
            "pairs neighbours in the last axis, where its two halves belong together",
            interleaving(size).argsort(),
        ),
    ):
        there, back = (
            after(partial(torch.index_select, dim=-1, index=each)) for each in (order, order.argsort())
        )
        for moved in dict.fromkeys(map(tuple, (wide, like_outputs, like_outputs[:1]))):
            yield f"it {words}", dict.fromkeys(moved, there) | dict.fromkeys(outputs, back)


def mistaken_inputs(plain: Evaluation) -> Iterator[Hypothesis]:
    """Yields those in which a step reads another value of the same shape."""
    tape, values = plain.tape, plain.values
    named = [i for i in sorted(tape.live) if tape.steps[i].op not in (*_PASSING_ON, "constant", "negate")]
    for index in (i for i in named if computes(tape, i)):
        for position, meant in enumerate(tape.steps[index].inputs):
            for other in named:
                fits = tape.steps[other].shape == tape.steps[meant].shape
                if fits and _source(tape, meant) != other != meant and other != index:
                    words = _with_inputs(tape, index, f"in place of ${position}")
                    change = partial(_with_input, position, values[other])
                    yield f"{subject(tape, index)} reads `{tape.steps[other].text}` {words}", {index: change}


def _with_input(position: int, value: torch.Tensor, step: Step, *inputs: torch.Tensor) -> torch.Tensor:
    return compute(step, *inputs[:position], value, *inputs[position + 1 :])
