"""What a kernel is held to on the operands of a formula."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np

from kernelproof.oracles._rounding import bits
from kernelproof.oracles._tape.dtypes import is_integer, name_of, widen
from kernelproof.oracles._tape.evaluate import KernelOutputs, Output, evaluate
from kernelproof.oracles._tape.model import Step, Tape
from kernelproof.oracles._tape.unjudged import vanishes_in_amax

from .._operation import Arguments, Expected, Formula, Numerics, Reference


@dataclass(frozen=True)
class OutputSpec:
    """What a built-in operation calls one of its outputs, and whether a contract may count its codes."""

    name: str
    axes: tuple[str, ...] = ()  # by default, those that follow from its rank
    bitwise: bool = False  # where no element has a choice, it has no envelope and must match bit for bit
    enveloped: tuple[str, ...] = ()  # the variants that keep an envelope all the same, to bound their codes


def expect(formula: Formula, arguments: Arguments, numerics: Numerics) -> Reference:
    """Gives what a kernel is held to, under each scale rule that the formula and the contract allow."""
    operands = list(arguments.values())
    if not formula.scale_rules:
        return expect_of(formula.trace(operands, numerics), operands, numerics)
    rules = [numerics.scale_rule] if numerics.scale_rule else formula.scale_rules
    tapes = {rule: formula.trace(operands, replace(numerics, scale_rule=rule)) for rule in rules}
    choice = _RuleChoice({rule: _Expectation(tape, operands, numerics) for rule, tape in tapes.items()})
    return _under_rules(choice.first.outputs, choice.by_rule)


def expect_of(tape: Tape, operands: Sequence[Any], numerics: Numerics) -> Reference:
    """Gives what a kernel is held to by one tape."""
    expectation = _Expectation(tape, operands, numerics)
    return Reference(expectation.outputs, expectation.given if expectation.reused else None)


class _Expectation:
    """What one tape expects. Nothing is evaluated until it is asked for."""

    def __init__(self, tape: Tape, operands: Sequence[Any], numerics: Numerics) -> None:
        self.tape, self._operands, self._accumulator = tape, operands, numerics.accumulator
        positions = {tape.chosen_at(position): position for position in reversed(range(len(tape.outputs)))}
        # This maps the step of each output on which others depend to its position among the outputs.
        self.reused = {
            i: at for i, at in positions.items() if tape.readers(i) or i in tape.scales or i in tape.choices
        }
        self._memo: dict[bytes, tuple[Expected, ...]] = {}

    @cached_property
    def outputs(self) -> tuple[Expected, ...]:
        """Gives the outputs, with the codes for the oracle's own scales, which most kernels share."""
        found = self._expected({index: None for index in self.reused if self.tape.is_scale(index)})
        if all(map(self.tape.is_scale, self.reused)):
            self._memo = {self._key_of([each.value for each in found]): found}
        return found

    def given(self, theirs: list[np.ndarray]) -> tuple[Expected, ...]:
        if (key := self._key_of(theirs)) not in self._memo:
            self._memo.clear()
            chosen = {i: theirs[at].reshape(self.tape.steps[i].shape) for i, at in self.reused.items()}
            self._memo[key] = self._expected(chosen)
        return self._memo[key]

    def scales(self) -> dict[int, Expected]:
        """Gives the block scales by their positions, which is quicker than all of `given`."""
        tape = self.tape
        positions = [at for i, at in self.reused.items() if i in tape.block_scales or tape.steps[i].is_fp8]
        found = self.of_steps(tape.steps, [tape.outputs[at] for at in positions]) if positions else ()
        return dict(zip(positions, found, strict=True))

    def of_steps(self, steps: tuple[Step, ...], outputs: Iterable[int]) -> tuple[Expected, ...]:
        """Gives what is expected of some of these steps, on the same operands."""
        tape = replace(self.tape, steps=steps, outputs=tuple(outputs), in_place=())
        return _expected(tape, evaluate(tape, self._operands, self._accumulator))

    @cached_property
    def _vanishes(self) -> bool:
        return vanishes_in_amax(self.tape, self._operands, self._accumulator)

    def _expected(self, chosen: KernelOutputs) -> tuple[Expected, ...]:
        found = _expected(self.tape, evaluate(self.tape, self._operands, self._accumulator, chosen))
        return tuple(
            _any_number(each, self.tape) if each.unjudged is not None and self._vanishes else each
            for each in found
        )

    def _key_of(self, theirs: Sequence[np.ndarray]) -> bytes:
        return b"".join(theirs[position].tobytes() for position in self.reused.values())


class _RuleChoice:
    """What a formula expects under each of its scale rules, among which a kernel's outputs choose."""

    def __init__(self, expectations: dict[str, _Expectation]) -> None:
        self._expectations, self.first = expectations, next(iter(expectations.values()))
        index = _only_difference([each.tape for each in expectations.values()])
        # This is the step of a returned block scale, if the rules change no other step.
        self._scale_step = index if index in self.first.reused else None
        self._scales: dict[str, dict[int, Expected]] = {}

    def by_rule(self, theirs: list[np.ndarray]) -> dict[str, tuple[Expected, ...]]:
        """Gives the outputs under each rule that a kernel's scales fit, or else under the nearest."""
        if len(self._expectations) == 1:
            return dict.fromkeys(self._expectations, self.first.given(theirs))
        scales = self._scales = self._scales or self._evaluate_scales()
        misses = {rule: _outside(its.values(), [theirs[at] for at in its]) for rule, its in scales.items()}
        likely = [rule for rule in misses if not misses[rule]] or [min(misses, key=misses.__getitem__)]
        is_judged = all(each.unjudged is None for rule in likely for each in scales[rule].values())
        if self._scale_step is not None and is_judged:  # all else follows from the kernel's own scales
            return dict.fromkeys(likely, self._expectations[likely[0]].given(theirs))
        found = {rule: self._expectations[rule].given(theirs) for rule in likely}
        return dict(sorted(found.items(), key=lambda pair: len(found) > 1 and _outside(pair[1], theirs)))

    def _evaluate_scales(self) -> dict[str, dict[int, Expected]]:
        """Gives each rule's scales. Where the steps before them are the same, those are evaluated once."""
        expectations, first = self._expectations, self.first
        if (index := self._scale_step) is None:
            return {rule: each.scales() for rule, each in expectations.items()}
        steps = (*first.tape.steps[:index], *(each.tape.steps[index] for each in expectations.values()))
        found = first.of_steps(steps, range(index, len(steps)))
        return {rule: {first.reused[index]: each} for rule, each in zip(expectations, found, strict=True)}


def _only_difference(tapes: list[Tape]) -> int | None:
    """Gives the step of the tapes' one block scale, if they differ in nothing but its rule."""
    first, *others = tapes
    if len(first.block_scales) != 1:
        return None
    (scale,) = first.block_scales

    def is_same(index: int, a: Step, b: Step) -> bool:
        has_same_form = (a.op, a.inputs, a.shape, a.dtype) == (b.op, b.inputs, b.shape, b.dtype)
        return has_same_form and (index == scale or np.array_equal(a.detail, b.detail))

    for tape in others:
        if (len(tape.steps), tape.outputs) != (len(first.steps), first.outputs):
            return None
        if not all(map(is_same, count(), first.steps, tape.steps)):
            return None
    return scale


def _outside(expected: Iterable[Expected], theirs: Sequence[np.ndarray]) -> int:
    return sum(int(np.count_nonzero(wrong)) for wrong in map(Expected.outside, expected, theirs))


def _under_rules(
    outputs: tuple[Expected, ...], by_rule: Callable[[list[np.ndarray]], dict[str, tuple[Expected, ...]]]
) -> Reference:
    return Reference(outputs, lambda theirs: next(iter(by_rule(theirs).values())), by_rule)


def expect_named(
    results: Sequence[OutputSpec], formula: Formula, arguments: Arguments, numerics: Numerics
) -> Reference:
    """Gives the reference with named outputs.

    If one is bitwise, a kernel's own element becomes the reference wherever it is sound.
    """
    plain = expect(formula, arguments, numerics)
    named = partial(_named, numerics.variant)
    outputs = tuple(map(named, results, plain.outputs))
    adopts = any(each.bitwise for each in results)

    def adopted(found: tuple[Expected, ...], theirs: list[np.ndarray]) -> tuple[Expected, ...]:
        return tuple(map(Expected.adopting, found, theirs)) if adopts else found

    def given(theirs: list[np.ndarray]) -> tuple[Expected, ...]:
        return adopted(tuple(map(named, results, plain.given(theirs))) if plain.given else outputs, theirs)

    def by_rule(theirs: list[np.ndarray]) -> dict[str, tuple[Expected, ...]]:
        assert plain.by_rule
        found = plain.by_rule(theirs).items()
        return {rule: adopted(tuple(map(named, results, each)), theirs) for rule, each in found}

    if plain.by_rule:
        return _under_rules(outputs, by_rule)
    return Reference(outputs, given if adopts or plain.given else None)


def _named(variant: str | None, result: OutputSpec, expected: Expected) -> Expected:
    expected = replace(expected, name=result.name, axes=result.axes or expected.axes)
    if variant in result.enveloped:
        return (
            replace(expected, low=expected.value, high=expected.value) if expected.low is None else expected
        )
    if expected.low is None or expected.high is None:
        return expected
    if result.bitwise and np.array_equal(bits(expected.low), bits(expected.high)):
        return replace(expected, low=None, high=None)
    return expected


def _any_number(expected: Expected, tape: Tape) -> Expected:
    """Allows anything but NaN where the formula itself breaks down on a tiny amax."""
    if expected.unjudged is None or expected.low is None or expected.high is None:
        return expected
    if is_integer(expected.value.dtype):
        return expected
    dtype, unjudged = expected.value.dtype, expected.unjudged
    most = tape.fmt.max if dtype.itemsize == 1 else np.inf
    value, low, high = (each.copy() for each in (expected.value, expected.low, expected.high))
    value[np.isnan(widen(value))], low[unjudged], high[unjudged] = np.array([0, -most, most]).astype(dtype)
    return replace(expected, value=value, low=low, high=high, signed_zero=False, unjudged=None)


def _expected(tape: Tape, outputs: list[Output]) -> tuple[Expected, ...]:
    expected, returned = [], len(outputs) - len(tape.in_place)
    for position, (index, output) in enumerate(zip(tape.outputs, outputs, strict=True)):
        rank, ends = len(tape.steps[index].shape), output.envelope
        axes = ("row", "column")[:rank] if rank < 3 else tuple(f"axis {i} index" for i in range(rank))
        name = "result" if returned == 1 else f"result {position} ({name_of(ends.value.dtype)})"
        is_exact = ends.low is ends.high
        expected.append(
            Expected(
                name if position < returned else tape.steps[tape.in_place[position - returned]].text,
                axes,
                ends.value,
                None if is_exact else ends.low,
                None if is_exact else ends.high,
                output.written,
                signed_zero=tape.has_signed_zero(index),
                unjudged=output.unjudged if output.unjudged.any() else None,
            )
        )
    return tuple(expected)
