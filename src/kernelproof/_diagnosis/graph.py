"""A tape as the search reads it: with no idle steps, and with its steps grouped and named by expression."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from kernelproof.oracles._tape.dtypes import is_integer
from kernelproof.oracles._tape.model import Step, Tape

Expression = list[int]  # the steps that one place in the source records, one for each time that it runs
_IDLE = ("may_round", "may_store", "about", "provided")  # these only widen an envelope
_VIEWS = ("reshape", "strided", "transpose")  # which have the text of the expression that reads them


class Graph:
    """Ends each output in a step of its own, which stands for the kernel's store."""

    def __init__(self, tape: Tape, output_names: Sequence[str]) -> None:
        self.tape = _simplified(tape, output_names)
        self.steps, self.outputs, self.live = self.tape.steps, self.tape.outputs, sorted(self.tape.live)
        # By an output that is written in place: its operand.
        self.in_place = dict(zip(reversed(self.outputs), reversed(tape.in_place), strict=False))
        self.readers, self._ops = defaultdict[int, list[int]](list), defaultdict[str, Counter[str]](Counter)
        for index in self.live:
            for each in dict.fromkeys(self.steps[index].inputs):
                self.readers[each].append(index)
            if self.computes(index):
                self._ops[self.steps[index].text][self.steps[index].op] += 1
        self.operands = self.of_kind("operand")
        self._names: dict[int, str] = {}
        shapes = [each.shape for each in self.steps if each.op == "operand"]
        shapes += [self.steps[each].shape for each in self.outputs]
        # A kernel that takes a wrong size or stride most often takes one of these.
        self.sizes = tuple(sorted({size for shape in shapes for size in shape if size > 1}))
        self.strides = sorted({math.prod(shape[axis:]) for shape in shapes for axis in range(1, len(shape))})

    def of_kind(self, *ops: str) -> list[int]:
        return [index for index in self.live if self.steps[index].op in ops]

    def shape(self, index: int) -> tuple[int, ...]:
        return self.steps[index].shape

    def size(self, index: int) -> int:
        return math.prod(self.shape(index))

    def computes(self, index: int) -> bool:
        """Says whether the step does more than move, round or negate its input."""
        step = self.steps[index]
        return bool(step.inputs) and not step.kind.move and step.op not in ("round", "negate")

    def is_value(self, index: int) -> bool:
        """Says whether a kernel would hold this step's result in a variable of its own."""
        step = self.steps[index]
        if index in self.outputs:  # which may differ from what the kernel goes on to compute with
            return any(each.op != "round" for each in self.tape.readers(self.tape.origin(index)))
        if step.op == "negate":  # a minimum is the negated maximum of its negated inputs
            return self._is_inner_maximum(step.inputs[0])
        if step.op == "strided":
            return self.size(index) < self.size(step.inputs[0])
        if step.op == "round":
            return step.is_fp8
        if step.dtype is not None and step.dtype.kind == "b":
            return False
        return not self._is_inner_maximum(index) and (not step.kind.move or step.op == "index")

    def values(self) -> list[int]:
        return [index for index in self.live if self.is_value(index) and self.size(index)]

    def expressions(self, indices: Iterable[int]) -> list[Expression]:
        """Groups the steps that a loop or a function repeats. Those of a pair come one by one too."""
        alike: dict[tuple[str, str], list[int]] = {}
        for index in indices:
            alike.setdefault((self.steps[index].op, self.name(index)), []).append(index)
        found = []
        for group in alike.values():
            # One torch operator may record several steps of a kind each time that it runs.
            runs = math.gcd(*self._ops[self.steps[group[0]].text].values())
            each_run = len(group) // runs if runs and not len(group) % runs else 1
            for expression in (group[first::each_run] for first in range(each_run)):
                found += [expression, *([each] for each in expression if len(expression) == 2)]
        return found

    def name(self, index: int) -> str:
        """Names a step by its source text, and says which part of that it is where the text has several."""
        if index not in self._names:
            self._names[index] = self._name(index)
        return self._names[index]

    def name_of_input(self, index: int, position: int) -> str:
        source = self.tape.origin(self.steps[index].inputs[position], "round", "negate")
        step = self.steps[source]
        if step.text != self.steps[index].text:
            return f"`{step.text}`"
        return f"its own {step.op}"

    def _name(self, index: int) -> str:
        step = self.steps[index]
        if index in self.outputs:
            return f"the output `{step.text}`"
        if step.op in _VIEWS:
            viewed = index
            while self.steps[viewed].op in _VIEWS:
                viewed = self.steps[viewed].inputs[0]
            text = self.steps[viewed].text
            return f"`{text}`" if text == step.text else f"`{text}` in `{step.text}`"
        part = ""
        if step.op == "constant" and self._ops[step.text]:
            part = "mask" if step.dtype == bool else "integers" if is_integer(step.dtype) else "constant"
        elif self.computes(index) and len(self._ops[step.text]) > 1 and not self.ends_its_text(index):
            part = step.op
        return f"`{step.text}`" + f" (its {part})" * bool(part)

    def ends_its_text(self, index: int) -> bool:
        """Says whether no later step of the same torch operator computes with this one."""
        text = self.steps[index].text
        own = (each for each in self.readers[index] if self.steps[each].text == text)
        return all(not self.computes(each) and self.ends_its_text(each) for each in own)

    def _is_inner_maximum(self, index: int) -> bool:
        step = self.steps[index]
        readers = [self.steps[each] for each in self.readers[index]]
        return step.op in ("maximum", "max") and all((r.op, r.text) == ("negate", step.text) for r in readers)


def _simplified(tape: Tape, output_names: Sequence[str]) -> Tape:
    """Drops the steps that change no value, and the repeats of a view."""
    steps, places, views = list[Step](), list[int](), dict[object, int]()
    for old in tape.steps:
        step = replace(old, inputs=tuple(places[each] for each in old.inputs))
        passed = step.inputs[:1] if step.op in (*_IDLE, "reshape") or _is_a_slice(step) else ()
        if step.op == "multiply":  # torch's decompositions bring factors of 1 along
            passed = tuple(each for each in step.inputs if not _is_one(steps[each]))
        if len(passed) == 1 and steps[passed[0]].shape == step.shape:
            places.append(passed[0])
            continue
        key = (step.op, step.inputs, step.shape, step.detail) if step.op in _VIEWS else len(steps)
        places.append(views.setdefault(key, len(steps)))
        steps += [step] if places[-1] == len(steps) else []
    for output, name in zip(tape.outputs, output_names, strict=True):
        steps.append(Step("reshape", (places[output],), tape.steps[output].shape, None, None, name))
    return replace(tape, steps=tuple(steps), outputs=tuple(range(len(steps) - len(tape.outputs), len(steps))))


def _is_a_slice(step: Step) -> bool:
    return step.op == "index" and all(each is ... or isinstance(each, slice) for each in step.detail)


def _is_one(step: Step) -> bool:
    return step.op == "constant" and not step.shape and step.detail == 1
