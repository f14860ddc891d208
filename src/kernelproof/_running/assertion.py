"""A result as the outcome of an ordinary test."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kernelproof._model.result import Result
from kernelproof._results.terminal import explain, printable


@dataclass(frozen=True)
class Asserted:
    """What one call of an assertion found."""

    result: Result
    notices: list[str]
    caveats: list[str]  # on how its run was narrowed
    place: Path  # the kernel's file


observers: list[Callable[[Asserted], None]] = []  # such as a pytest run that is to write a report


def require_pass(asserted: Asserted, head: str) -> None:
    """Raises AssertionError for any other verdict, and warns of what was left out."""
    __tracebackhide__ = True
    for observer in observers:
        observer(asserted)
    result, notices = asserted.result, list(asserted.notices)
    if result.verdict == "skipped":
        what = "not everything" if result.ran_on else "nothing"
        raise AssertionError(printable(f"No evidence: {what} was checked for {head}: {result.unchecked}"))
    if result.verdict != "pass":
        lines = [f"{result.verdict}: {head}", explain(result, has_report=False), *notices]
        raise AssertionError(printable("\n".join(lines)))
    if skipped := [each for each in result.cases if each.verdict == "skipped"]:
        notices.append(f"Skipped {len(skipped)} of {len(result.cases)} cases of {head}: {skipped[0].reason}")
    for notice in notices:
        warnings.warn(printable(notice), stacklevel=3)
