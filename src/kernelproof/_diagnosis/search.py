"""The search for the changes to a tape that give a kernel's wrong values on one case."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from kernelproof._errors import InputError
from kernelproof._model.result import IN_PART
from kernelproof.oracles._tape.model import Tape

from .evaluation import Changes, Evaluation, work_of
from .hypotheses import Hypothesis, computes, expressions, hypotheses, is_one, mistaken_inputs, subject
from .judged_output import JudgedOutput
from .misreadings import TILES, misreadings
from .resemblance import Fit, Resemblance
from .slips import after

_MOST_WORK = 1 << 30  # for each part of a search: a second or two
_LEAST_TRIALS = 100
_WORK_OF_TRACING = 20  # in evaluations
# An explanation's rank is lower the less it leaves to be fitted.
_AS_IT_STANDS, _WITH_A_VALUE, _WITH_A_NUMBER, _WITH_ANY_NUMBER = range(4)
_Found = Iterator[tuple[str, int, Fit]]


def search(
    trace: Callable[[Sequence[Any]], Tape], operands: Sequence[Any], outputs: Sequence[JudgedOutput]
) -> dict[str, int] | None:
    """Gives each explanation with its rank. Gives None if the case is too large, or tells too little."""
    with torch.no_grad():
        if not (resemblance := Resemblance(outputs)).is_telling:
            return None
        tape = trace(operands)
        alike = [tape.steps[each].shape for each in tape.outputs] == [each.got.shape for each in outputs]
        if not alike or work_of(tape) * _LEAST_TRIALS > _MOST_WORK:
            return None
        plain = Evaluation(tape, operands)
        if resemblance.share([plain.values[each] for each in tape.outputs]) > 0.5:
            return None  # float32 torch is wrong in the same way, so any idle change would fit
        found: dict[str, int] = {}
        parts: list[Callable[[Evaluation, Resemblance], _Found]]
        parts = [partial(_listed, each) for each in (hypotheses, mistaken_inputs)]
        parts += [partial(_misread_integers, trace, operands), _fitted]
        for part in parts:
            plain.work = 0
            for words, rank, fit in part(plain, resemblance):
                found[words] = min(rank + IN_PART * (fit == "part"), found.get(words, 2 * IN_PART))
            if _AS_IT_STANDS in found.values():
                break
    return found


def _listed(
    of_tape: Callable[[Evaluation], Iterator[Hypothesis]], plain: Evaluation, resemblance: Resemblance
) -> _Found:
    for words, changes in of_tape(plain):
        if plain.work > _MOST_WORK:
            return
        if fit := resemblance.fit(plain.outputs(changes)):
            yield words, _AS_IT_STANDS, fit


def _misread_integers(
    trace: Callable[[Sequence[Any]], Tape],
    operands: Sequence[Any],
    plain: Evaluation,
    resemblance: Resemblance,
) -> _Found:
    """Indices and lengths are built into a tape, so each change to them takes another."""
    shapes = [plain.values[each].shape for each in plain.tape.outputs]
    for words, position, changed in _other_integers(plain.tape, operands):
        if plain.work > _MOST_WORK:
            return
        plain.work += _WORK_OF_TRACING * work_of(plain.tape)
        others = [*operands[:position], changed, *operands[position + 1 :]]
        try:
            other = Evaluation(trace(others), others)
        except (InputError, RuntimeError, IndexError, ValueError):  # they may now be out of range
            continue
        theirs = [other.values[each] for each in other.tape.outputs]
        if [each.shape for each in theirs] == shapes and (fit := resemblance.fit(theirs)):
            yield f"`{plain.tape.steps[position].text}` {words}", _AS_IT_STANDS, fit


def _other_integers(tape: Tape, operands: Sequence[Any]) -> Iterator[tuple[str, int, np.ndarray]]:
    integers = {
        position: each
        for position, each in enumerate(operands)
        if isinstance(each, np.ndarray) and each.dtype.kind == "i" and each.ndim and each.size
    }
    for position, x in integers.items():
        yield "is one too high", position, np.where(x < 0, x, x + 1)
        yield "is one too low", position, np.where(x < 1, x, x - 1)
        yield "is taken to be 0", position, np.minimum(x, 0)
        yield "is taken to be its largest everywhere", position, np.full_like(x, x.max())
        yield "is taken to count up from 0", position, np.arange(x.size, dtype=x.dtype).reshape(x.shape)
        for tile in (each for each in TILES[2:7] if x.ndim == 1 and each < x.max()):  # such as lengths
            yield f"is rounded down to a multiple of {tile}", position, x // tile * tile
            yield f"is rounded up to a multiple of {tile}", position, -(-x // tile) * tile
    for position, x in integers.items():
        for words, function in misreadings(x.shape):
            if not words[-1].isdigit() and (y := function(torch.tensor(x).double())).isfinite().all():
                yield words, position, y.numpy().astype(x.dtype)


def _fitted(plain: Evaluation, resemblance: Resemblance) -> _Found:
    """Fits a factor and a term to each expression. Of those that fit in one chain, the last is named."""
    tape = plain.tape
    given = {i for i, step in enumerate(tape.steps) if not step.inputs and not is_one(step)}
    steps = [i for i in sorted(tape.live, reverse=True) if i in given or computes(tape, i)]
    for is_factor in (True, False):
        explained: set[int] = set()
        for group in expressions(tape, steps):
            if plain.work > _MOST_WORK or explained.issuperset(group):
                continue
            value = plain.values[group[0]]
            unit = 1.0 if is_factor else float(value.nan_to_num(0, 0, 0).abs().mean()) or 1.0
            number = _solved(plain, resemblance, partial(_moved, group, is_factor), unit)
            if not number or not (fit := resemblance.fit(plain.outputs(_moved(group, is_factor, number)))):
                continue
            explained |= tape.sources(*group) if fit == "whole" else set()
            name = subject(tape, group[0])
            if is_factor and not value.ndim and not tape.steps[group[0]].inputs:
                yield f"{name} is taken to be {float(value) * (1 + number):.3g}", _WITH_A_VALUE, fit
            if is_factor:
                factor = f"{1 + number:.3g}" if abs(number) > 0.05 else f"{1 + float(f'{number:.1e}'):.8g}"
                yield f"{name} is {factor} times what it should be", _WITH_A_NUMBER, fit
                yield f"{name} is off by a factor that all its elements share", _WITH_ANY_NUMBER, fit
            else:
                yield f"{name} has {number:.2g} added to it", _WITH_A_NUMBER, fit
                yield f"{name} is off by a term that all its elements share", _WITH_ANY_NUMBER, fit


def _moved(group: list[int], is_factor: bool, number: float) -> Changes:
    return dict.fromkeys(group, after(lambda x: x * (1 + number) if is_factor else x + number))


def _solved(
    plain: Evaluation, resemblance: Resemblance, changes: Callable[[float], Changes], unit: float
) -> float | None:
    """Gives the number that comes nearest to the kernel's values, by Gauss-Newton steps from zero."""

    def misses(number: float) -> np.ndarray:
        theirs = plain.outputs(changes(number) if number else {})
        values = resemblance.got * np.nan if theirs is None else resemblance.at_wrong(theirs)
        return np.nan_to_num((values - resemblance.got) * resemblance.weights, posinf=0, neginf=0)

    number = 0.0
    for turn in range(5):
        now, step = misses(number), max(abs(unit + number), unit / 1024) / 8
        slope = (misses(number + step) - now) / step
        if not (steepness := slope @ slope) or not np.isfinite(steepness):
            return None
        if (slope @ now) ** 2 < steepness * (now @ now) / 8:  # little of what is left lies this way
            return number - float(slope @ now / steepness) if turn else None
        number -= float(slope @ now / steepness)
    return number
