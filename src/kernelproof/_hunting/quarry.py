"""The kernel that is hunted, and what a case at any shape says of it."""

from dataclasses import replace

from kernelproof._errors import InputError
from kernelproof._execution.executors import open_executor
from kernelproof._results.model import CaseResult, Result
from kernelproof._running.runner import Options
from kernelproof._running.selection import request_of
from kernelproof._running.setting import Setting
from kernelproof._running.trial import Trial
from kernelproof._schema.contract import Contract
from kernelproof._schema.known_failures import mark_known, recorded_failures
from kernelproof.kernels._registry import Unavailable

from .shapes import listed


class Quarry:
    def __init__(self, contract: Contract, kernel: str, options: Options) -> None:
        self.contract, self._known = contract, recorded_failures() if options.known_failures else []
        self.blank = Result(contract.name, kernel, contract.digest, "", options.seed)
        self.too_large = False  # the last case was, for the emulator
        self._executor = open_executor(kernel, options.device, options.timeout)
        try:
            self.blank.environment = self._executor.load(request_of(contract))
        except Unavailable as reason:
            self.blank.reason = str(reason)
        except InputError:
            self.close()
            raise

    def close(self) -> None:
        """A later case starts a fresh process."""
        self._executor.close()

    def run(self, setting: Setting) -> CaseResult:
        shape = setting.case.shape.complete()
        if self.blank.reason:
            return CaseResult(setting.case.id, "skipped", "probe", reason=self.blank.reason)
        [(judged, outcome)] = setting.run(self._executor)
        self.too_large = outcome.status == "too-large"
        if outcome.violations:  # it may have written anywhere, and the next case must not be blamed
            self.close()
        required = shape in listed(self.contract)
        asserts = outcome.status == "raised" and outcome.message.startswith("AssertionError")
        if not required and len(judged.findings) == 1 and (asserts or outcome.status == "refused"):
            reason = "it refuses a shape that is not listed"
            return CaseResult(judged.id, "skipped", "probe", waived=True, reason=reason)
        stand_in = not required and shape in [each.complete() for each in self.contract.interpreter_shapes]
        trial = Trial(replace(self.blank, cases=[]), True)
        trial.record(replace(setting.case, stand_in=stand_in), judged, outcome)
        result = trial.finish()
        if result.reason and judged.verdict == "pass":
            # It launched nothing on the device. That may be right for this case, but it is no evidence.
            return CaseResult(judged.id, "skipped", "probe", waived=True, reason=result.reason)
        mark_known(result, self.contract, self._known)
        return result.cases[0]
