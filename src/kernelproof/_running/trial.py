"""What one case means for a kernel's later ones, and for its result as a whole."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelproof._model.case import Case
from kernelproof._model.environment import EMULATED
from kernelproof._model.job import Outcome
from kernelproof._model.result import CaseResult, Result

from .scale_rules import keep_to_one_rule
from .scope import EVERY_CASE, Scope

_MOST_CRASHES = 3


@dataclass
class TrialState:
    """All that a trial keeps of the cases so far. It is JSON, so that a campaign can resume from it."""

    wants_stand_ins: bool = False  # a case was too large to emulate, so smaller shapes run in its place
    answered: bool = False  # the kernel gave outputs at one of the contract's shapes, or at a stand-in
    takes_stand_ins: bool = False  # it gave outputs at a stand-in
    unlaunched: str | None = None  # why a Triton kernel was called and never launched
    crashes: int = 0
    given_up: str | None = None  # why no further case is run
    too_large: dict[str, str] = field(default_factory=dict)  # the reason, by the label of the shape
    unscouted: list[str] = field(default_factory=list)  # the scouts of the sweep that did not pass
    waived: list[str] = field(default_factory=list)  # those of these labels that have stand-ins
    source: str | None = None  # of the last bank case
    device_refusal: str | None = None  # the first, while every case has refused the device; then empty
    scale_rules: dict[str, Any] = field(default_factory=dict)  # as `keep_to_one_rule` keeps them


@dataclass
class Trial:
    """One kernel's run through one contract's cases, in which each result may rule out later cases."""

    result: Result
    one_case: bool  # a single case was asked for, and is all the evidence wanted
    state: TrialState = field(default_factory=TrialState)
    scope: Scope = EVERY_CASE

    def wants(self, case: Case) -> bool:
        """Says whether the case belongs in the result at all."""
        if self.result.reason or self.one_case:
            return not self.result.reason
        if case.sweep and set(case.sweep.behind).intersection(self.state.unscouted):
            return False
        return self.scope.includes(case, self.state.wants_stand_ins)

    def skip(self, case: Case) -> CaseResult | None:
        """Gives the skip that stands for the case, if the earlier ones rule it out."""
        if case.kind == "call" and not case.shape.elements():
            return CaseResult(case.id, "skipped", "recorded", waived=True, reason="its first tensor is empty")
        if not (reason := self.state.given_up or self.state.too_large.get(case.shape.label)):
            return None
        source = self.state.source or ("synthetic" if self.result.bank == "synthetic" else "native")
        waived = not self.state.given_up and case.shape.label in self.state.waived
        source = {"bank": source, "call": "recorded"}.get(case.kind, "probe")
        return CaseResult(case.id, "skipped", source, waived=waived, reason=reason)

    def calls(self, case: Case) -> bool:
        """Says whether the kernel is to be called, going by the cases that have ended."""
        return self.wants(case) and not self.skip(case)

    def takes(self, case: Case) -> bool:
        """Says whether the kernel is to be called now. If earlier cases rule that out, it records a skip."""
        if not self.wants(case):
            return False
        if skip := self.skip(case):
            self.result.cases.append(skip)
        return not skip

    def record(self, case: Case, result: CaseResult, outcome: Outcome) -> CaseResult:
        """Gives the case's result as it has been recorded, which may now be a skip."""
        state = self.state
        state.unlaunched = state.unlaunched or outcome.unlaunched
        misfit = outcome.status != "done" or any(finding.check == "shape" for finding in result.findings)
        if case.sweep and case.sweep.scouts and result.verdict != "pass":
            state.unscouted.append(case.sweep.scouts)
        elif case.sweep and case.sweep.overrules:
            state.unscouted = [each for each in state.unscouted if each not in case.sweep.overrules]
        elif (
            case.stand_in
            and case.kind != "refusal"
            and misfit
            and not state.takes_stand_ins
            and result.findings
        ):
            # The contract does not require this shape, so a kernel made for one shape may balk in any way.
            state.given_up = (
                "it does not take the contract's interpreter_shapes, so it needs --device gfx950 or gfx942: "
                f"{result.findings[0].message}"
            )
            result = CaseResult(case.id, "skipped", result.source, reason=state.given_up)
        elif outcome.status == "too-large":
            state.wants_stand_ins = True
            if case.shape == case.shape.complete() and result.reason:
                state.too_large[case.shape.label] = result.reason
                state.waived += [case.shape.label] if result.waived else []
        elif outcome.status == "hung":
            state.given_up = f"it hung on {case.id}"
        elif outcome.status == "crashed" or (outcome.spoiled and outcome.status == "raised"):
            state.crashes += 1
            if state.crashes == _MOST_CRASHES:
                state.given_up = f"it crashed {_MOST_CRASHES} times"
        keep_to_one_rule(state.scale_rules, result)
        if case.kind != "refusal" and result.verdict != "skipped":
            state.answered |= bool(outcome.runs) and (self.one_case or not case.further)
            state.takes_stand_ins |= bool(outcome.runs) and case.stand_in
            if not self._refuses_device(outcome):
                state.device_refusal = ""
            elif state.device_refusal is None:
                state.device_refusal = outcome.message
        if case.kind == "bank":
            state.source = result.source
        self.result.cases.append(result)
        return result

    def stop(self, cases: Sequence[Case], reason: str) -> Result:
        """Gives the result so far, with a skip for each of the cases that it still lacks."""
        ended, self.state.given_up = {each.id for each in self.result.cases}, reason
        for case in (each for each in cases if each.id not in ended):
            self.takes(case)
        return self.finish()

    def finish(self) -> Result:
        result = self.result
        if result.reason or not result.environment:
            return result
        if result.emulated:
            result.environment = result.environment.emulating(result.emulated)
        elif result.environment.device in EMULATED and result.verdict == "pass":
            result.reason = f"it launched no machine code, so nothing ran on {result.environment.device}"
        elif self.state.unlaunched and result.verdict == "pass":
            result.reason = self.state.unlaunched
        if self.state.device_refusal:
            result.reason = f"it refuses this device: {self.state.device_refusal}"
            result.cases = [CaseResult(c.id, "skipped", c.source, reason=result.reason) for c in result.cases]
        elif not self.state.answered and result.count("skipped") and not result.count("fail", "error"):
            # A required refusal, or a probe at a further shape, says nothing of the shapes that matter.
            result.reason = "; ".join(dict.fromkeys(case.reason for case in result.cases if case.reason))
        return result

    def _refuses_device(self, outcome: Outcome) -> bool:
        if outcome.status != "refused" or outcome.runs or not self.result.environment:
            return False
        kind = self.result.environment.device.partition(":")[0]
        return bool(re.search(rf"\b{kind}\b", outcome.message, re.IGNORECASE))
