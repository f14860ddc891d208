"""A hunt and a replay, for a person at a terminal. Each function returns the exit status."""

import numpy as np

from kernelproof._model.result import CaseResult, Result
from kernelproof._results.terminal import case_lines, diagnosis_lines, say
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.selection import FAILED, HOLDS, NO_EVIDENCE
from kernelproof._text import counted

from .search import Hunt
from .shapes import is_open

_MOST_VALUES, _MOST_REASONS = 6, 3


def show_search(hunt: Hunt) -> int:
    passed, shapes = hunt.passed.total(), len(hunt.passed)
    for reason, count in hunt.skipped.most_common(_MOST_REASONS):
        say(f"Skipped {count} of {passed + hunt.skipped.total()} cases: {reason}", "yellow")
    if hunt.failure:
        say(f"Found a failure after {passed} cases that passed.", "bold red")
        return FAILED
    if hunt.unchecked or not passed:
        say(f"No evidence: {hunt.unchecked if passed else 'nothing was checked.'}", "bold red")
        return NO_EVIDENCE
    fixed = "" if is_open(hunt.target.contract) else " The contract fixes its shapes."
    say(f"No failure found: {passed} cases passed, at {counted(shapes, 'shape')}.{fixed}", "green")
    return HOLDS


def show_case(prepared: PreparedCase, result: CaseResult, tried: Result) -> int:
    if result.verdict == "skipped":
        say(f"No evidence: {result.id} was skipped: {result.reason}", "bold red")
        return NO_EVIDENCE
    if result.verdict == "pass":
        say(f"The case passes: {prepared.contract.name}, {result.id}.", "green")
        return HOLDS
    for name, value in prepared.operands.arguments.items():
        say(f"  {name}: {_describe(value)}")
    for line in (*diagnosis_lines(tried), *case_lines(result)):
        say(line)
    if result.known:
        say(f"Known failure: {result.reason}", "yellow")
    return HOLDS if result.known else FAILED


def _describe(value: np.ndarray | float) -> str:
    if not isinstance(value, np.ndarray):
        return repr(value)
    head, count = f"{value.dtype.name} {list(value.shape)}", np.count_nonzero(value)
    if not 0 < count <= _MOST_VALUES:
        return f"{head}, {count} of {value.size} not zero"
    places = ", ".join(f"{index.tolist()} = {float(value[*index]):.9g}" for index in np.argwhere(value))
    return f"{head}, {places}" + (", the rest zero" if count < value.size else "")
