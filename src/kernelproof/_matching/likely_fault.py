"""What a kernel has likely done wrong, where no one mutant explains all its cases."""

import numpy as np

from kernelproof._checks.elements import compare
from kernelproof._model.case import Case
from kernelproof._model.result import Result
from kernelproof._running.diagnosis import narrow
from kernelproof._running.runner import Answer
from kernelproof.oracles._rounding import bits, ordinals
from kernelproof.oracles._tape.dtypes import is_integer, widen

from .probes import EXAMPLE, OTHER_NUMBERS

_MOST_NAMED = 3
_OF_RANGE = (
    "tiny",
    "small",
    "large",
    "huge",
    "outliers",
    "zeros",
    "magnitude",
    "unequal",
    "far-from",
    "numbers",
)


def most_telling(result: Result, cases: list[Case]) -> Case | None:
    """Gives the example if many of its elements are wrong, or else the case in which the most are."""
    counts = {
        case.id: each.figure or 0
        for case in result.cases
        for each in case.findings
        if each.check == "envelope"
    }
    wrong = [case for case in cases if case.id in counts]
    if wrong and wrong[0].name == EXAMPLE and counts[wrong[0].id] >= 8:
        return wrong[0]
    return max(wrong, key=lambda case: counts[case.id], default=None)


def likely_fault(result: Result, answer: Answer) -> str | None:
    """Gives a sentence, from the kernel's answer on the most telling case."""
    words = _words(result, answer) if answer.result.wrong else None
    return words and f"Likely fault: {words}."


def _words(result: Result, answer: Answer) -> str | None:
    suspects = narrow(None, answer.prepared, answer.result, answer.outcome) or []
    if 0 < len(suspects) <= _MOST_NAMED:
        return " or ".join(suspects)
    failed = [case.id for case in result.cases if case.findings]
    if all(OTHER_NUMBERS in each for each in failed) and not any("ties" in each for each in failed[:1]):
        return "it ignores a float argument, and has the example's value built in"
    words = _from_the_errors(answer)
    if words and all(any(word in each for word in _OF_RANGE) for each in failed):
        words += "; since ordinary values pass, look for a clamp, an epsilon, or a step with too little range"
    elif words and not any(EXAMPLE in each for each in failed):
        words += "; the example's own values hide it"
    return words


def _from_the_errors(answer: Answer) -> str | None:
    """Describes the first wrong output."""
    reference, outputs = answer.prepared.standard.reference, answer.outcome.runs[0].outputs
    for expected, got in zip(
        reference.given(outputs) if reference.given else reference.outputs, outputs, strict=True
    ):
        if not (wrong := compare(expected, got, 0, None).wrong).any():
            continue
        before = answer.prepared.operands.arguments.get(expected.name)
        if before is not None and np.array_equal(bits(before)[wrong], bits(got)[wrong]):
            return f"it does not write all of `{expected.name}`"
        y, r = widen(got[wrong]), widen(expected.value[wrong])
        if not np.isfinite(y).all():
            return "it overflows, divides zero by zero, or leaves elements unwritten"
        steps = np.abs(ordinals(got[wrong]) - ordinals(expected.value[wrong]))
        if steps.max() == 1 and len(y) >= 8 and (np.abs(y) < np.abs(r)).all():
            return "it truncates where the reference rounds"
        with np.errstate(all="ignore"):
            ratios, finite = y / r, np.nan_to_num(widen(expected.value), posinf=0, neginf=0)
            if len(y) >= 8 and abs((factor := np.median(ratios)) - 1) > 10 * np.std(ratios):
                return f"its values are {factor:.4g} times the right ones"
        is_small = np.median(np.abs(y - r)) < 2**-6 * np.sqrt(np.mean(finite**2))
        if steps.max() == 1 or (is_small and not is_integer(got.dtype)):
            return "a step is less precise than the reference's, or a small term is missing"
        return "it reads, masks, scales or leaves out the wrong elements"
    return None
