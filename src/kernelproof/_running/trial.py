"""What one case means for a kernel's later ones, and for its result as a whole."""

import re
from dataclasses import dataclass, field

from kernelproof._execution.messages import Outcome
from kernelproof._results.model import CaseResult, Result

from .cases import Case

_MOST_CRASHES = 3


@dataclass
class Trial:
    """One kernel's way through one contract's cases."""

    result: Result
    one_case: bool  # a single case was asked for, and is all the evidence wanted
    _wants_stand_ins: bool = False
    _answered: bool = False  # at one of the contract's shapes, or a stand-in
    _crashes: int = 0
    _given_up: str | None = None
    _too_large: dict[str, CaseResult] = field(default_factory=dict)
    _refusals: list[str] = field(default_factory=list)  # for each case that ran, its refusal or nothing

    def takes(self, case: Case) -> bool:
        """Records a skip where that is why not."""
        if self.result.reason or (case.stand_in and not (self._wants_stand_ins or self.one_case)):
            return False
        same_size = self._too_large.get(case.shape.label)
        reason = self._given_up or (same_size.reason if same_size else None)
        if reason:
            sources = [each.source for each in self.result.cases if each.source != "probe"]
            source = sources[-1] if case.kind == "bank" else "probe"
            self.result.cases.append(CaseResult(case.id, "skipped", source, reason=reason))
        return not reason

    def record(self, case: Case, result: CaseResult, outcome: Outcome) -> None:
        misfit = outcome.status != "done" or any(finding.check == "shape" for finding in result.findings)
        if case.stand_in and case.kind != "refusal" and misfit and not self._answered and result.findings:
            # The contract does not require this shape, so a kernel made for one shape may balk in any way.
            self._given_up = f"it does not take the interpreter's shapes: {result.findings[0].message}"
            result = CaseResult(case.id, "skipped", result.source, reason=self._given_up)
        elif outcome.status == "too-large":
            self._wants_stand_ins = True
            if case.shape == case.shape.complete():
                self._too_large[case.shape.label] = result
        elif outcome.status == "hung":
            self._given_up = f"it hung on {case.id}"
        elif outcome.status == "crashed" or (outcome.spoiled and outcome.status == "raised"):
            self._crashes += 1
            if self._crashes == _MOST_CRASHES:
                self._given_up = f"it crashed {_MOST_CRASHES} times"
        if case.kind != "refusal" and result.verdict != "skipped":
            self._answered |= bool(outcome.runs) and (self.one_case or not case.further)
            self._refusals.append(outcome.message if outcome.status == "refused" and not outcome.runs else "")
        self.result.cases.append(result)

    def finish(self) -> Result:
        result = self.result
        if result.reason or not result.environment:
            return result
        device = re.compile(rf"\b{result.environment.device.partition(':')[0]}\b", re.IGNORECASE)
        if self._refusals and all(map(device.search, self._refusals)):
            result.reason = f"it refuses this device: {self._refusals[0]}"
            result.cases = [CaseResult(c.id, "skipped", c.source, reason=result.reason) for c in result.cases]
        elif not self._answered and result.count("skipped") and not result.count("fail", "error"):
            # A required refusal, or a probe at a further shape, says nothing of the shapes that matter.
            result.reason = "; ".join(dict.fromkeys(case.reason for case in result.cases if case.reason))
        return result
