"""Naming a fault: the one mutant that gives a kernel's wrong outputs in every failed case."""

from typing import Any

import numpy as np

from kernelproof._checks.elements import compare
from kernelproof._checks.figures import as_float64
from kernelproof._execution.messages import Outcome
from kernelproof._results.model import CaseResult
from kernelproof.operations._operation import Expected

from .setting import Setting

_VALUE_CHECKS = ("envelope", "byte_identical", "code_distance")
_MOST_ELEMENTS = 1 << 27
# Two kernels with one fault still sum in their own orders, so they agree closely, and on nearly all elements.
_CLOSE, _SHARE = 0.02, 0.9


class Diagnosis:
    def __init__(self) -> None:
        self._suspects: list[Any] | None = None
        self._passed: Setting | None = None

    @property
    def fault(self) -> str | None:
        """None unless exactly one fits, and it passes a case that the kernel passes."""
        if not self._suspects or len(self._suspects) > 1:
            return None
        if self._passed and not _passes(self._suspects[0], self._passed):
            return None
        return str(self._suspects[0].name)

    def observe(self, setting: Setting, result: CaseResult, outcome: Outcome) -> None:
        if self._suspects == [] or setting.case.shape.elements() > _MOST_ELEMENTS:
            return
        if result.verdict == "pass" and outcome.runs:
            self._passed = self._passed or setting
            if self._suspects and len(self._suspects) > 1:  # two faults may differ only where one is harmless
                self._suspects = [each for each in self._suspects if _passes(each, setting)]
        if not any(each.check in _VALUE_CHECKS for each in result.findings):
            return
        if self._suspects is None:
            from .variants import variants_of  # only now, since it imports torch

            variants = variants_of(setting.contract, "cpu")
            self._suspects = [each for each in variants if each.kind != "sound" and each.by_value]
        outputs = outcome.runs[0].outputs
        self._suspects = [
            each for each in self._suspects if _reproduces(_outputs(each, setting), outputs, setting)
        ]


def _outputs(suspect: Any, setting: Setting) -> list[np.ndarray] | None:
    from kernelproof._execution.buffers import call_plainly

    return call_plainly(suspect.kernel, setting.job.arguments, setting.job.in_place)


def _passes(suspect: Any, setting: Setting) -> bool:
    theirs, wanted = _outputs(suspect, setting), setting.standard.reference.outputs
    return theirs is not None and not any(
        compare(*pair, 0, None).wrong.any() for pair in zip(wanted, theirs, strict=True)
    )


def _reproduces(theirs: list[np.ndarray] | None, outputs: list[np.ndarray], setting: Setting) -> bool:
    if theirs is None:
        return False
    wanted = setting.standard.reference.outputs
    wrong, agreeing = np.sum(
        [_agreement(*each) for each in zip(wanted, outputs, theirs, strict=True)], axis=0
    )
    return bool(wrong and agreeing >= (_SHARE if setting.contract.operation.sums else 1) * wrong)


def _agreement(expected: Expected, got: np.ndarray, theirs: np.ndarray) -> tuple[int, int]:
    """Of the elements that either has wrong: how many, and on how many the two agree."""
    wrong = compare(expected, got, 0, None).wrong | compare(expected, theirs, 0, None).wrong
    y, m, r = (as_float64(each[wrong]) for each in (got, theirs, expected.value))
    with np.errstate(invalid="ignore"):
        close = (np.abs(y - m) < _CLOSE * np.abs(y - r)) & np.isfinite(y) & (expected.low is not None)
    same = (y == m) & ((np.signbit(y) == np.signbit(m)) | (expected.low is not None))
    return len(y), int((same | close | (np.isnan(y) & np.isnan(m))).sum())
