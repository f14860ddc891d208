"""Comparing two sample logs, and giving a verdict."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kernelproof._errors import InputError
from kernelproof._text import counted
from kernelproof._text_files import open_regular

from .limits import GateLimits
from .logs import Log, check_has_prompts, check_same_documents, first_difference, read_log
from .statistics import MOST_PAIRS, interval, mcnemar, pairs_needed

GateVerdict = Literal["no-difference", "improvement", "regression", "invalid-control"]


@dataclass(frozen=True)
class Score:
    file: str
    documents: int
    correct: int
    accuracy: float
    invalid: int

    @classmethod
    def of(cls, log: Log) -> "Score":
        correct, invalid = sum(log.correct.values()), sum(row.invalid for row in log.rows.values())
        return cls(str(log.path), len(log.rows), correct, correct / len(log.rows), invalid)

    def fault(self, limits: GateLimits) -> str | None:
        """Says why a run with this score could not serve as a control."""
        if self.invalid / self.documents > limits.max_control_invalid:
            return (
                f"{self.invalid} of its {self.documents} responses are invalid, "
                f"over max_control_invalid = {limits.max_control_invalid:g}"
            )
        if self.accuracy < limits.min_control_accuracy:
            return (
                f"it has {self.correct} of {self.documents} right, "
                f"under min_control_accuracy = {limits.min_control_accuracy:g}"
            )
        return None


@dataclass
class PairedResult:
    """A comparison, with the fields of its JSON. If the control is invalid, it has no pairs."""

    verdict: GateVerdict
    conclusive: bool
    reason: str
    filter: str
    metric: str
    limits: dict[str, float]
    control: Score
    candidate: Score | None = None
    pairs: int = 0
    wins: int = 0
    losses: int = 0
    changed_answers: int = 0
    changed_prompts: int = 0
    p_value: float | None = None
    difference: float | None = None
    interval: tuple[float, float] | None = None
    documents_needed: int | None = None
    won: list[int] = field(default_factory=list)
    lost: list[int] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def status(self) -> int:
        return 1 if self.verdict == "regression" else 0 if self.conclusive else 3


def compare(
    control_path: Path, candidate_path: Path, limits: GateLimits, filter_name: str | None, metric: str | None
) -> PairedResult:
    with open_regular(candidate_path):  # a mistyped name is bad input, whatever the control is like
        control = read_log(control_path, filter_name, metric)
    score = Score.of(control)
    result = PairedResult("invalid-control", False, "", control.filter, control.metric, dict(limits), score)
    for kind, asked, taken, others in (
        ("filter", filter_name, control.filter, control.other_filters),
        ("metric", metric, control.metric, control.other_metrics),
    ):
        if others and asked is None:
            result.notices.append(f"Using the {kind} {taken}; --{kind} can choose {' or '.join(others)}.")
    if fault := score.fault(limits):
        result.reason = f"the control is broken, so the candidate was not judged: {fault}"
        return result
    candidate = read_log(candidate_path, control.filter, control.metric)
    check_same_documents(control, candidate)
    if limits.same_prompts:
        check_has_prompts(control)
        check_has_prompts(candidate)
    _count(result, control, candidate)
    if result.changed_prompts:
        documents = counted(result.changed_prompts, "document")
        cause = f"{documents} had other prompts or generation settings in the two runs"
        if limits.same_prompts:
            raise InputError(f"{cause}, and the limits have same_prompts = true")
        result.notices.append(f"{cause}, which may cause a difference or hide one.")
    if control_path.samefile(candidate_path):
        result.notices.append("The control and the candidate are the same file.")
    result.candidate = Score.of(candidate)
    if fault := result.candidate.fault(limits):
        fault = f"the candidate would not serve as a control: {fault}"
    _judge(result, fault or _more_invalid(control, candidate, limits.alpha), limits)
    return result


def _count(result: PairedResult, control: Log, candidate: Log) -> None:
    for doc_id, row in sorted(control.rows.items()):
        twin, gain = candidate.rows[doc_id], candidate.correct[doc_id] - control.correct[doc_id]
        if gain:
            (result.won if gain > 0 else result.lost).append(doc_id)
        same = row.answer(result.metric) == twin.answer(result.metric) and row.invalid == twin.invalid
        result.changed_answers += bool(gain) or not same
        result.changed_prompts += first_difference(row.prompt, twin.prompt) is not None
    result.pairs, result.wins, result.losses = len(control.rows), len(result.won), len(result.lost)


def _more_invalid(control: Log, candidate: Log, alpha: float) -> str | None:
    """Says how invalid responses rose, if they did. Accuracy may hide it: lm-eval can score a NaN right."""
    before, after = ({i for i, row in log.rows.items() if row.invalid} for log in (control, candidate))
    if len(after) > len(before) and (p := mcnemar(len(after - before), len(before - after))) < alpha:
        return f"invalid responses rose from {len(before)} to {len(after)} (p = {p:.2g})"
    return None


def _judge(result: PairedResult, fault: str | None, limits: GateLimits) -> None:
    """Fills in the verdict. `fault` is why the candidate cannot pass, whatever its accuracy."""
    result.p_value = mcnemar(result.wins, result.losses)
    result.difference = (result.wins - result.losses) / result.pairs
    result.interval = interval(result.wins, result.losses, result.pairs, limits.alpha)
    result.verdict, result.conclusive = "no-difference", True
    drop = -result.interval[0]
    if result.p_value < limits.alpha:
        better = result.wins > result.losses
        result.verdict = "improvement" if better else "regression"
        result.reason = f"the candidate is {'better' if better else 'worse'}, at alpha = {limits.alpha:g}"
        if better and fault:
            result.conclusive = False
            result.reason += f", but {fault}"
    elif fault:
        result.conclusive = False
        result.reason = f"none was detected, but {fault}"
    elif drop > limits.max_drop:
        result.conclusive = False
        needed = pairs_needed(result.wins, result.losses, result.pairs, limits.alpha, limits.max_drop)
        remedy = f"about {needed} documents would" if needed else f"even {MOST_PAIRS} documents would not"
        result.documents_needed = needed
        result.reason = (
            f"none was detected, but a drop past max_drop = {limits.max_drop:g} is not ruled out; "
            f"at these rates of wins and losses, {remedy} settle it"
        )
    else:
        result.reason = f"none was detected, at alpha = {limits.alpha:g}"
        if drop > 0:
            result.reason += f"; a drop of up to {100 * drop:.2f} points is not ruled out"
