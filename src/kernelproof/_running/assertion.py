"""A result as the outcome of an ordinary test."""

import warnings

from kernelproof._model.result import Result
from kernelproof._results.terminal import explain, printable


def require_pass(result: Result, notices: list[str], head: str) -> None:
    """Raises AssertionError for any other verdict, and warns of what was left out."""
    __tracebackhide__ = True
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
