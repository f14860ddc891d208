"""Turning what a kernel did on a case into the case's verdict."""

from dataclasses import dataclass, replace

import numpy as np

from kernelproof._model.contract import Contract
from kernelproof._model.job import Attempt, Outcome, identical
from kernelproof._model.result import SWITCHED, CaseResult, Finding
from kernelproof.operations._operation import Expected, Reference
from kernelproof.oracles._formats import E2M1
from kernelproof.oracles._rounding import bits
from kernelproof.oracles._tape.dtypes import IN_BYTES

from .elements import Comparison, compare, tightness
from .location import locate, wrong_map
from .thresholds import breaches, by_figure, tolerance


@dataclass(frozen=True)
class Standard:
    """What every kernel is held to on one case."""

    contract: Contract
    dtype: str | None
    reference: Reference
    thresholds_bind: bool  # the contract's limits on the kernel's error apply, as they do on real weights
    quantization: dict[str, float]  # the figures of the format's own error
    quantization_binds: bool  # the contract's limits on those apply


def judge(result: CaseResult, outcome: Outcome, standard: Standard) -> None:
    """Fills in the result. A wrong value outranks an exception that came after it."""
    result.findings += [Finding(check, message) for check, message in outcome.violations]
    seen: set[tuple[str, str]] = set()
    # The emulator ran these calls under two guesses at a rounding, and only one of the two passes.
    doubtful = [one for one, other in outcome.guesses if _passes(one, standard) != _passes(other, standard)]
    for run in outcome.runs:
        if any(identical(run.outputs, each) for each in doubtful):
            continue
        # The first wrong call gives the figures. Later calls add their new findings, so that a known
        # failure cannot hide those.
        found = _judge_run(CaseResult(result.id, "fail", result.source) if seen else result, run, standard)
        new = [each for each in found if not _symptoms(each) <= seen]
        result.findings += [replace(f, message=f"{f.message} ({run.how})") if run.how else f for f in new]
        seen.update(*map(_symptoms, found))
    if outcome.status == "refused":
        result.findings.append(Finding("refused", f"the contract requires this case; {outcome.message}"))
    if standard.thresholds_bind and not bits(standard.reference.outputs[0].value).any():
        result.notes.append("not much evidence: the bank gives a reference of all zeros")
    result.quantization, result.limits = standard.quantization, _limits(standard)
    if standard.quantization_binds and outcome.runs:
        limits = standard.contract.quantization.limits(standard.dtype)
        result.findings += [
            replace(found, message=f"{found.message}: the format's error on these weights, not the kernel's")
            for found in breaches(standard.quantization, limits, "quantization")
        ]
    conclude(result, outcome)
    if doubtful and result.verdict == "pass":
        result.verdict = "skipped"
        result.reason = (
            f"its verdict hangs on the rounding of {', '.join(result.unpinned)}, which only hardware can tell"
        )


def judge_refusal(result: CaseResult, outcome: Outcome, word: str) -> None:
    """Fills in the result of a case that the kernel must refuse, with an exception that names the word."""
    result.findings += [Finding(check, message) for check, message in outcome.violations]
    if outcome.status == "refused" and word.lower() not in outcome.message.lower():
        result.findings.append(
            Finding("refuses", f"the refusal does not name {word.upper()}: {outcome.message}")
        )
    elif outcome.status in ("done", "too-large") or outcome.runs:
        message = f"{word.upper()} was accepted; raise an exception that names it"
        result.findings.append(Finding("refuses", message))
    conclude(result, outcome)


def conclude(result: CaseResult, outcome: Outcome) -> None:
    """Sets the verdict from the findings and from how the call ended."""
    result.emulated, result.unpinned = outcome.emulated, sorted(outcome.unpinned)
    result.notes += outcome.notes
    result.verdict = "fail" if result.findings else "pass"
    if outcome.status in ("raised", "crashed", "hung"):
        result.verdict = "fail" if result.findings else "error"
        result.findings.append(Finding(outcome.status, outcome.message))
    elif outcome.status in ("too-large", "unsupported") and not result.findings:
        result.verdict, result.reason = "skipped", outcome.message


def _limits(standard: Standard) -> dict[str, dict[str, float]]:
    """Gives the limits that applied to the case, by the names of their figures."""
    declared, found = standard.contract.implementation, {}
    if standard.thresholds_bind:
        exact = {"code_distance": 0.0} if declared.byte_identical else {}
        found["envelope"] = {"outside": 0.0}
        found["implementation"] = by_figure(declared.limits(standard.dtype)) | exact
    if standard.quantization_binds:
        found["quantization"] = by_figure(standard.contract.quantization.limits(standard.dtype))
    return found


def _passes(outputs: list[np.ndarray], standard: Standard) -> bool:
    return not _judge_run(CaseResult("", "pass", ""), Attempt("", outputs), standard)


def _symptoms(finding: Finding) -> set[tuple[str, str]]:
    return {(finding.check, symptom) for symptom in finding.symptoms or [""]}


def _judge_run(result: CaseResult, run: Attempt, standard: Standard) -> list[Finding]:
    """Gives the findings on one call's outputs, and keeps the worst figures so far in the result."""
    reference, declared = standard.reference, standard.contract.implementation
    if errors := _type_errors(run.outputs, reference.outputs):
        return errors
    theirs = reference.unpacked(run.outputs)
    if reference.by_rule:
        readings = reference.by_rule(theirs)
    else:
        readings = {"": reference.given(theirs) if reference.given else reference.outputs}
    limits = declared.limits(standard.dtype)
    distance = int(limits.get("max_code_distance", 0))
    compared = {
        rule: [compare(*pair, distance, tolerance(limits)) for pair in zip(outputs, theirs, strict=True)]
        for rule, outputs in readings.items()
    }
    nearest = next(iter(readings))
    outputs, comparisons = readings[nearest], compared[nearest]
    figures = _figures(comparisons, tolerance(limits) is not None)
    # Without byte_identical or a distance, an exact operation's bank cases are left to any thresholds.
    counts_codes = declared.byte_identical or "max_code_distance" in limits
    lenient = standard.thresholds_bind and bool(limits) and not counts_codes
    wrong = [c for c in comparisons if c.wrong.any() and not (lenient and _only_written_codes(c))]
    found = [_wrong_elements(comparison, distance) for comparison in wrong]
    if nearest and wrong:
        found = [replace(each, message=f"{each.message}; under the scale rule {nearest}") for each in found]
    elif nearest:
        found += _narrow_scale_rules(
            result, [rule for rule, each in compared.items() if not any(c.wrong.any() for c in each)]
        )
    if wrong:
        result.wrong = wrong_map(wrong[0].expected.name, wrong[0].wrong, wrong[0].expected.axes)
    if standard.thresholds_bind:
        worst = max(comparisons, key=lambda comparison: comparison.differing)
        breached = breaches(figures, limits, "implementation")
        if declared.excuse_inside_envelope and not any(c.wrong.any() for c in comparisons):
            notes = [f"excused, as every element is inside its envelope: {each.message}" for each in breached]
            result.notes += [note for note in notes if note not in result.notes]
            breached = []
        if declared.byte_identical and worst.differing and not found:
            breached.append(
                Finding("byte_identical", f"{worst.differing} elements differ", worst.differing, 0)
            )
        if breached and not found:
            breached[0] = replace(
                breached[0], message=f"{breached[0].message}; worst: {worst.worst_element()}"
            )
        found += breached
    if found or figures["rrmse"] >= result.implementation.get("rrmse", 0):
        result.implementation = figures
        if envelope := tightness(outputs):
            result.envelope = envelope | {"outside": sum(int(c.wrong.sum()) for c in comparisons)}
    return found


def _narrow_scale_rules(result: CaseResult, fitting: list[str]) -> list[Finding]:
    """Keeps those of a case's scale rules that this call fits too. Gives a finding if none is left."""
    both = [rule for rule in result.scale_rules or fitting if rule in fitting]
    if both or not fitting:
        result.scale_rules = both or result.scale_rules
        return []
    now, before = (" or ".join(each) for each in (fitting, result.scale_rules))
    return [Finding(SWITCHED, f"it follows the scale rule {now}, but {before} in an earlier call")]


def _only_written_codes(comparison: Comparison) -> bool:
    """Says whether the output has no envelope, and is wrong only where the kernel was to write."""
    expected = comparison.expected
    return expected.low is None and (
        expected.written is None or not (comparison.wrong > expected.written).any()
    )


def _type_errors(outputs: list[np.ndarray], wanted: tuple[Expected, ...]) -> list[Finding]:
    """Gives a finding for a wrong number of outputs, or for each wrong dtype and shape."""
    if len(outputs) != len(wanted):
        names = ", ".join(each.name for each in wanted)
        return [Finding("type", f"returned {len(outputs)} tensors, should return {len(wanted)}: {names}")]
    found = []
    for got, each in zip(outputs, wanted, strict=True):
        own, shape = each.value.dtype, list(each.value.shape)
        dtype = np.dtype(np.uint8) if own in IN_BYTES.values() else own
        if own == E2M1.dtype:
            shape[-1] //= 2
        if got.dtype not in (own, dtype):
            found.append(Finding("dtype", f"{each.name} is {got.dtype.name}, should be {dtype.name}"))
        if list(got.shape) != shape:
            found.append(Finding("shape", f"{each.name} is {list(got.shape)}, should be {shape}"))
    return found


def _figures(comparisons: list[Comparison], with_tolerance: bool) -> dict[str, float]:
    """Gives the worst figures over the outputs. NumPy's reductions keep a NaN, which Python's would lose."""
    each = [comparison.moments.figures() for comparison in comparisons]
    figures = {name: float(np.max([one[name] for one in each])) for name in ("rrmse", "nmse")}
    figures |= {name: float(np.min([one[name] for one in each])) for name in ("cosine", "snr_db")}
    figures["code_distance"] = max(comparison.code_distance for comparison in comparisons)
    if with_tolerance:
        figures["tolerance_ratio"] = max(comparison.tolerance_ratio for comparison in comparisons)
    return figures


def _wrong_elements(comparison: Comparison, distance: int) -> Finding:
    count = int(comparison.wrong.sum())
    if comparison.expected.low is not None:
        check, what = "envelope", "are outside the envelope"
    elif distance:
        check, what = "code_distance", f"are more than {distance} codes off"
    else:
        check, what = "byte_identical", "differ"
    message = f"{count} of {comparison.got.size} elements {what}, the limit is 0"
    message += f"; worst: {comparison.worst_element()}"
    where = locate(comparison.wrong, comparison.expected.axes) if count > 1 else ""
    return Finding(check, f"{message}; where: {where}" if where else message, count, 0, comparison.symptoms())
