"""The kernel that is hunted, and its verdict on a case at any shape."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from kernelproof._execution.backends import in_processes
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.job import Outcome
from kernelproof._model.result import CaseResult
from kernelproof._running.diagnosis import Leads, diagnose
from kernelproof._running.options import Options
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.runner import Runner
from kernelproof._running.scale_rules import failing_alone
from kernelproof._running.trial import Trial, TrialState
from kernelproof._schema.known_failures import mark_known, recorded_failures
from kernelproof.fixtures._locate import SYNTHETIC

from .shapes import listed

_MOST_PASSED, _MOST_DIAGNOSED = 300, 12


@contextmanager
def open_target(contract: Contract, kernel: str, options: Options) -> Iterator["Target"]:
    with Runner(replace(options, bank=SYNTHETIC), in_processes) as runner:  # no case of a hunt reads a bank
        yield Target(runner, contract, kernel)


class Target:
    def __init__(self, runner: Runner, contract: Contract, kernel: str) -> None:
        self.runner, self.contract, self._kernels = runner, contract, [kernel]
        self._known = recorded_failures() if runner.options.known_failures else []
        self.blank = runner.load(kernel, contract)
        self.too_large = False  # whether the last case was too large to emulate
        self.tried = replace(self.blank, cases=[])  # with the cases that failed, and the latest that passed
        self._leads = Leads()
        self._scale_rules: dict[str, object] = {}  # the only state that is kept from case to case

    def build(self, case: Case) -> PreparedCase:
        return self.runner.build(self.contract, case, self._kernels)

    def run(self, prepared: PreparedCase) -> CaseResult:
        shape = prepared.case.shape.complete()
        if self.blank.reason:
            return CaseResult(prepared.case.id, "skipped", "probe", reason=self.blank.reason)
        [answer] = self.runner.call(prepared, self._kernels)
        judged, outcome = answer.result, answer.outcome
        self.too_large = outcome.status == "too-large"
        if outcome.violations:  # it may have written anywhere, and the next case must not be blamed
            self.runner.close()
        required = shape in listed(self.contract)
        asserts = outcome.status == "raised" and outcome.message.startswith("AssertionError")
        if not required and len(judged.findings) == 1 and (asserts or outcome.status == "refused"):
            reason = "it refuses a shape that is not listed"
            return CaseResult(judged.id, "skipped", "probe", waived=True, reason=reason)
        stand_in = not required and shape in [each.complete() for each in self.contract.interpreter_shapes]
        trial = Trial(replace(self.blank, cases=[]), True, TrialState(scale_rules=self._scale_rules))
        trial.record(replace(prepared.case, stand_in=stand_in), judged, outcome)
        prepared.contract = failing_alone(prepared.contract, judged)
        result = trial.finish()
        if result.reason and judged.verdict == "pass":
            # It launched nothing on the device. That may be right for this case, but it is no evidence.
            return CaseResult(judged.id, "skipped", "probe", waived=True, reason=result.reason)
        mark_known(result, self.contract, self._known)
        self._keep(prepared, result.cases[0], outcome)
        return result.cases[0]

    def _keep(self, prepared: PreparedCase, case: CaseResult, outcome: Outcome) -> None:
        """Keeps a case, and diagnoses the first failures, since a shrunk one has too few wrong elements."""
        kept = self.tried.cases
        if case.verdict == "pass":
            if self.tried.count("pass") >= _MOST_PASSED:
                kept.remove(next(each for each in kept if each.verdict == "pass"))
            kept.append(case)
        elif case.findings and not case.known:
            if self.tried.count("fail") < _MOST_DIAGNOSED:
                self._leads = diagnose(self._leads, prepared, case, outcome)
            kept.append(case)
