"""Diagnosing a kernel's failed cases, one after another, for every command.

A fault is named outright if just one mutant gives the wrong outputs of every failed case. Failing that, a few
cases are searched for other explanations. Leads are plain data, which a campaign stores and sends to workers.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from kernelproof._checks.elements import compare
from kernelproof._checks.location import patterns
from kernelproof._diagnosis.appearance import appearance
from kernelproof._diagnosis.judged_output import JudgedOutput
from kernelproof._diagnosis.races import race
from kernelproof._diagnosis.shared_operands import shared_operands
from kernelproof._model.case import Case
from kernelproof._model.job import Outcome
from kernelproof._model.result import VALUE_CHECKS, CaseResult
from kernelproof._results.clues import RACE, Rank
from kernelproof.operations._operation import Expected
from kernelproof.oracles._tape.dtypes import IN_BYTES, widen

from .cases import probe_of
from .prepared import PreparedCase

UNDIAGNOSED = "The diagnosis of this case raised"
_MISFITS = ("type", "dtype", "shape")
_INCONCLUSIVE = "?"  # is what a search found in a case with weak evidence that nothing fits
_MOST_ELEMENTS = 1 << 27
_MOST_SEARCHED = _MOST_NAMED = 3
_MOST_BANK_CASES = 2  # among the passed cases that are tried: they are all much alike
# Two kernels with one fault still sum in their own orders, so they agree closely, and on nearly all elements.
_CLOSE, _SHARE = 0.02, 0.9

Suspects = list[str] | None  # None until a case has wrong values
Passing = Callable[[list[str]], list[str]]  # `passing`, for one case


@dataclass(frozen=True)
class Leads:
    """What a kernel's failed cases on one contract have shown so far."""

    suspects: Suspects = None
    searched: Sequence[Sequence[str]] = ()  # for each searched case: its probe, its shape and what was found

    @property
    def found(self) -> set[str] | None:
        """Gives the explanations of the searched cases, or None before the first."""
        each_case = [found for *_, found in self.searched if found != _INCONCLUSIVE]
        return set("\n".join(each_case).splitlines()) - {""} if each_case else None

    @property
    def takes_weak(self) -> bool:
        """Says whether a case with few wrong values is still worth a search."""
        return sum(found == _INCONCLUSIVE for *_, found in self.searched) < _MOST_SEARCHED

    def wants(self, result: CaseResult) -> bool:
        """Says whether a search of this case could add something. Two that found the same may be enough."""
        searched = [each for each in self.searched if each[2] != _INCONCLUSIVE]
        if len(searched) == 2:
            (_, shape, found), (_, other_shape, other) = searched
            if found == other and (not found or shape == other_shape == str(result.shape)):
                return False
        is_new = all([*each[:2]] != [result.probe, str(result.shape)] for each in self.searched)
        return is_new and len(searched) < _MOST_SEARCHED

    def after(self, result: CaseResult, suspects: Suspects) -> "Leads":
        """Adds a case. One that was diagnosed ahead of its turn loses a search that it was not due."""
        if result.searched and not self.wants(result):
            result.searched, result.explanations = False, None
        left = [each for each in suspects or () if self.suspects is None or each in self.suspects]
        found = _INCONCLUSIVE if result.explanations is None else "\n".join(sorted(result.explanations))
        entry = result.probe, str(result.shape), found
        searched = (*self.searched, entry) if result.searched else self.searched
        return Leads(self.suspects if suspects is None else left, searched)


def diagnose(leads: Leads, prepared: PreparedCase, result: CaseResult, outcome: Outcome) -> Leads:
    """Gives the case's result its clues and explanations. A case with no wrong values costs nothing."""
    checks = {each.check for each in result.findings}
    if checks.isdisjoint(VALUE_CHECKS) or prepared.case.shape.elements() > _MOST_ELEMENTS:
        return leads
    try:
        with np.errstate(all="ignore"):
            return _diagnosed(leads, prepared, result, outcome) if checks.isdisjoint(_MISFITS) else leads
    except Exception as error:  # the verdict stands, and is worth more than its explanation
        result.notes.append(f"{UNDIAGNOSED} {type(error).__name__}: {error}")
        return leads.after(result, [])


def _diagnosed(leads: Leads, prepared: PreparedCase, result: CaseResult, outcome: Outcome) -> Leads:
    calls = ((run, _judged(prepared, run.outputs)) for run in outcome.runs)
    if not (first := next(((run, its) for run, its in calls if any(e.wrong.any() for e in its)), None)):
        return leads
    run, outputs = first
    result.clues, suspects = _clues(prepared, outputs), leads.suspects
    if words := race(outcome.runs, lambda each: _judged(prepared, each.outputs)):
        result.clues[RACE] = words
        return leads.after(result, [])
    if run is outcome.runs[0] and suspects != []:  # a later call, such as one on a view, clears no suspect
        if fitting := _fitting(suspects, prepared, outputs):
            result.explanations = (
                dict.fromkeys(fitting, int(Rank.AS_IT_STANDS)) if len(fitting) <= _MOST_NAMED else None
            )
            return replace(leads, suspects=fitting)
        # Kernels with one fault guard a subnormal scale in their own ways, so a misfit there clears none.
        if prepared.case.is_probe and probe_of(prepared.contract, prepared.case).underflows:
            return leads
        suspects = []
    is_due = leads.wants(result) and prepared.case.kind not in ("views", "state") and not result.known
    if is_due and (searched := _search(prepared, outputs, leads)):
        found, is_weak = searched
        is_tried = leads.suspects is None and suspects == []
        known = [] if is_tried or is_weak else _fitting(None, prepared, outputs)
        # The catalogue has the better words for a fault that both have.
        found |= dict.fromkeys(known, int(Rank.CATALOGUED))
        result.searched, result.explanations = True, found if found or not is_weak else None
    return leads.after(result, suspects)


def _judged(prepared: PreparedCase, returned: list[np.ndarray]) -> list[JudgedOutput]:
    outputs = prepared.standard.reference.unpacked(returned)
    wanted = _wanted(prepared, outputs)
    return list(map(JudgedOutput, wanted, outputs, _wrong(wanted, outputs)))


def _clues(prepared: PreparedCase, outputs: list[JudgedOutput]) -> dict[str, str]:
    """Gives what the wrong elements of the first wrong output look like, and what they share."""
    position = next(i for i, each in enumerate(outputs) if each.wrong.any())
    output, arguments = outputs[position], prepared.operands.arguments
    written = dict(zip(reversed(range(len(outputs))), reversed(prepared.job.in_place), strict=False))
    places = patterns(output.wrong, output.expected.axes)
    found = {
        "values": appearance(output, arguments[written[position]] if position in written else None),
        "operands": shared_operands(output, arguments),
        **{axis: f"lie, by {axis}, {words}" for axis, words in places.items()},
    }
    name = f"of {output.expected.name} " * (len(outputs) > 1)
    return {kind: name + words for kind, words in found.items() if words}


def _search(
    prepared: PreparedCase, outputs: list[JudgedOutput], leads: Leads
) -> tuple[dict[str, int], bool] | None:
    from kernelproof._diagnosis.search import search  # only now, since it imports torch

    contract, numerics = prepared.contract, prepared.contract.numerics
    if by_rule := prepared.standard.reference.by_rule:
        numerics = replace(numerics, scale_rule=next(iter(by_rule([each.got for each in outputs]))) or None)
    trace = partial(contract.operation.formula.trace, numerics=numerics)
    return search(trace, list(prepared.operands.arguments.values()), outputs, leads.found, leads.takes_weak)


def _fitting(suspects: Suspects, prepared: PreparedCase, judged: list[JudgedOutput]) -> list[str]:
    """Gives the suspects, or else the mutants, that give these outputs, unless the plain formula does."""
    wanted, outputs, wrong = ([getattr(e, name) for e in judged] for name in ("expected", "got", "wrong"))
    sound = {position: output for position, output in enumerate(outputs) if not wrong[position].any()}

    def reproduces(theirs: list[np.ndarray] | None) -> bool:
        if theirs is None:
            return False
        if not any(map(np.any, also_wrong := _wrong(_wanted(prepared, theirs), theirs))):
            return False  # sound codes are wrong beside another scale
        either = map(np.logical_or, wrong, also_wrong)
        count, agreeing = np.sum(list(map(_agreement, wanted, either, outputs, theirs)), axis=0)
        return bool(count and agreeing >= (_SHARE if prepared.contract.operation.sums else 1) * count)

    def fits(kernel: Any) -> bool:
        """Also tries the mutant with the kernel's scales, if those are sound or are nearly the mutant's."""
        if reproduces(theirs := _outputs(kernel, prepared)):
            return True
        if not _chooses(kernel, prepared):
            return False
        scales = sound | {i: outputs[i] for i, each in enumerate(theirs or ()) if _is_near(outputs[i], each)}
        return bool(scales) and reproduces(_outputs(kernel.given(_tensors(scales)), prepared))

    plain, variants = _kernels(suspects, prepared)
    fitting = [each.name for each in variants if fits(each.kernel)]
    return [] if fitting and fits(plain) else fitting


def _is_near(got: np.ndarray, theirs: np.ndarray) -> bool:
    """Says whether two float32 outputs differ in their last bits at most."""
    is_alike = got.dtype == theirs.dtype == np.float32 and got.shape == theirs.shape
    return is_alike and np.allclose(got, theirs, rtol=2.0**-22, atol=0, equal_nan=True)


def passing(suspects: list[str], prepared: PreparedCase) -> list[str]:
    """Gives the suspects that pass a case. A code is wrong only if so at both ends of the sound scales."""
    outputs = prepared.standard.reference.outputs
    scales = {i: each for i, each in enumerate(outputs) if each.low is not None and each.value.itemsize == 4}

    def wrong_of(kernel: Any) -> list[np.ndarray]:
        if (theirs := _outputs(kernel, prepared)) is None:
            return [np.ones(each.value.shape, bool) for each in outputs]
        return _wrong(_wanted(prepared, theirs), theirs)

    def passes(kernel: Any) -> bool:
        wrong = wrong_of(kernel)
        if _chooses(kernel, prepared) and not any(wrong[i].any() for i in scales):
            for end in ("low", "high"):
                other = kernel.given(_tensors({i: getattr(each, end) for i, each in scales.items()}))
                wrong = list(map(np.logical_and, wrong, wrong_of(other)))
        return not any(map(np.any, wrong))

    return [each.name for each in _kernels(suspects, prepared)[1] if passes(each.kernel)]


def name_fault(suspects: Suspects, passed: Iterable[tuple[Case, Passing]]) -> str | None:
    """Gives the only suspect that also passes the cases which the kernel passed."""
    bank_cases = 0
    for case, those_passing in passed:
        if not suspects:
            break
        bank_cases += case.kind == "bank"
        idle = case.kind == "refusal" or (case.kind == "bank" and bank_cases > _MOST_BANK_CASES)
        if not idle and case.shape.elements() <= _MOST_ELEMENTS:
            suspects = those_passing(suspects)
    return suspects[0] if suspects and len(suspects) == 1 else None


def _kernels(suspects: Suspects, prepared: PreparedCase) -> tuple[Any, list[Any]]:
    """Gives the kernel of the unchanged formula, and the suspects or else all faulty mutants."""
    from .mutants import mutants_of  # only now, since it imports torch

    plain, *others = mutants_of(prepared.contract, "cpu")
    faults = [each for each in others if each.kind != "sound" and each.by_value]
    return plain.kernel, [each for each in faults if suspects is None or each.name in suspects]


def _chooses(kernel: Any, prepared: PreparedCase) -> bool:
    return prepared.standard.reference.given is not None and hasattr(kernel, "given")


def _tensors(arrays: dict[int, np.ndarray]) -> dict[int, Any]:
    from kernelproof._execution.buffers import to_torch

    return {
        at: to_torch(x.astype(np.float32) if x.dtype in IN_BYTES.values() else x) for at, x in arrays.items()
    }


def _outputs(kernel: Any, prepared: PreparedCase) -> list[np.ndarray] | None:
    from kernelproof._execution.buffers import call_plainly

    outputs = call_plainly(kernel, prepared.job)
    return outputs and prepared.standard.reference.unpacked(outputs)


def _wanted(prepared: PreparedCase, outputs: list[np.ndarray]) -> Sequence[Expected]:
    reference = prepared.standard.reference
    return reference.given(outputs) if reference.given else reference.outputs


def _wrong(wanted: Sequence[Expected], outputs: list[np.ndarray]) -> list[np.ndarray]:
    return [compare(*pair, 0, None).wrong for pair in zip(wanted, outputs, strict=True)]


def _agreement(expected: Expected, wrong: np.ndarray, got: np.ndarray, theirs: np.ndarray) -> tuple[int, int]:
    """Counts the elements that either has wrong, and those of them on which the two agree."""
    y, m, r = (widen(each[wrong]) for each in (got, theirs, expected.value))
    with np.errstate(invalid="ignore"):
        # Beside a far larger right value all small ones are close, so their own size counts too.
        size = np.maximum(np.abs(y), np.median(np.abs(y[np.isfinite(y)])) if np.isfinite(y).any() else 0)
        close = np.abs(y - m) < _CLOSE * np.minimum(np.abs(y - r), 4 * size)
        close &= np.isfinite(y) & (expected.low is not None)
    same = (y == m) & ((np.signbit(y) == np.signbit(m)) | (expected.low is not None))
    return len(y), int((same | close | (np.isnan(y) & np.isnan(m))).sum())
