"""Naming a fault: the one mutant that gives a kernel's wrong outputs in every failed case.

Suspects are kept as names, so that a campaign can store them and send them to a worker.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from kernelproof._checks.elements import compare
from kernelproof._checks.figures import as_float64
from kernelproof._model.case import Case
from kernelproof._model.job import Outcome
from kernelproof._model.result import CaseResult
from kernelproof.operations._operation import Expected
from kernelproof.oracles._tape.dtypes import IN_BYTES

from .cases import probe_of
from .prepared import PreparedCase

_VALUE_CHECKS = ("envelope", "byte_identical", "code_distance")
_MOST_ELEMENTS = 1 << 27
_MOST_BANK_CASES = 2  # among the passed cases that are tried: they are all much alike
# Two kernels with one fault still sum in their own orders, so they agree closely, and on nearly all elements.
_CLOSE, _SHARE = 0.02, 0.9

Suspects = list[str] | None  # None until a case has wrong values
Passing = Callable[[list[str]], list[str]]  # `passing`, for one case


def narrow(suspects: Suspects, prepared: PreparedCase, result: CaseResult, outcome: Outcome) -> Suspects:
    """Those that fit this case too."""
    wrong_values = any(each.check in _VALUE_CHECKS for each in result.findings)
    if suspects == [] or not wrong_values or prepared.case.shape.elements() > _MOST_ELEMENTS:
        return suspects
    outputs = prepared.standard.reference.unpacked(outcome.runs[0].outputs)
    wanted = _wanted(prepared, outputs)
    wrong = _wrong(wanted, outputs)
    if not any(map(np.any, wrong)):  # only a later call is wrong, such as one on a view
        return suspects
    sound = {position: output for position, output in enumerate(outputs) if not wrong[position].any()}

    def reproduces(kernel: Any) -> bool:
        if (theirs := _outputs(kernel, prepared)) is None:
            return False
        if not any(map(np.any, also_wrong := _wrong(_wanted(prepared, theirs), theirs))):
            return False  # sound codes are wrong beside another scale
        either = map(np.logical_or, wrong, also_wrong)
        count, agreeing = np.sum(list(map(_agreement, wanted, either, outputs, theirs)), axis=0)
        return bool(count and agreeing >= (_SHARE if prepared.contract.operation.sums else 1) * count)

    def fits(kernel: Any) -> bool:
        """A quantizer may choose its scale, and which of its codes are wrong follows from that choice."""
        if reproduces(kernel):
            return True
        return bool(sound) and _chooses(kernel, prepared) and reproduces(kernel.given(_tensors(sound)))

    fitting = [each.name for each in _variants(suspects, prepared) if fits(each.kernel)]
    # Kernels with one fault guard a subnormal scale in their own ways, so a misfit there clears no suspect.
    underflows = prepared.case.is_probe and probe_of(prepared.contract, prepared.case).underflows
    return suspects if underflows and not fitting else fitting


def passing(suspects: list[str], prepared: PreparedCase) -> list[str]:
    """A quantizer's code counts as wrong only if it is so at both ends of the sound scales too."""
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

    return [each.name for each in _variants(suspects, prepared) if passes(each.kernel)]


def name_fault(suspects: Suspects, passed: Iterable[tuple[Case, Passing]]) -> str | None:
    """The only suspect that also passes the cases which the kernel passed."""
    bank_cases = 0
    for case, those_passing in passed:
        if not suspects:
            break
        bank_cases += case.kind == "bank"
        idle = case.kind == "refusal" or (case.kind == "bank" and bank_cases > _MOST_BANK_CASES)
        if not idle and case.shape.elements() <= _MOST_ELEMENTS:
            suspects = those_passing(suspects)
    return suspects[0] if suspects and len(suspects) == 1 else None


def _variants(suspects: Suspects, prepared: PreparedCase) -> list[Any]:
    from .variants import variants_of  # only now, since it imports torch

    faults = [
        each for each in variants_of(prepared.contract, "cpu") if each.kind != "sound" and each.by_value
    ]
    return [each for each in faults if suspects is None or each.name in suspects]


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
    """Of the elements that either has wrong: how many, and on how many the two agree."""
    y, m, r = (as_float64(each[wrong]) for each in (got, theirs, expected.value))
    with np.errstate(invalid="ignore"):
        close = (np.abs(y - m) < _CLOSE * np.abs(y - r)) & np.isfinite(y) & (expected.low is not None)
    same = (y == m) & ((np.signbit(y) == np.signbit(m)) | (expected.low is not None))
    return len(y), int((same | close | (np.isnan(y) & np.isnan(m))).sum())
