"""Running contracts: one bank, and one long-lived executor for each kernel."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from kernelproof._errors import InputError
from kernelproof._execution.executors import open_executor
from kernelproof._execution.messages import AUTO, Executor, Outcome
from kernelproof._results.model import CaseResult, Result
from kernelproof._schema.calibration import shipped_architectures
from kernelproof._schema.contract import MOST_CASES, Contract, Measured
from kernelproof._schema.known_failures import mark_known, recorded_failures
from kernelproof.fixtures._bank import Bank
from kernelproof.fixtures._locate import SYNTHETIC, open_bank
from kernelproof.kernels._registry import Unavailable

from .cases import Case, find, plan
from .conventions import Conventions
from .diagnosis import Suspects, name_fault, narrow, passing
from .memory import check_fits
from .selection import Selection, request_of
from .setting import Setting, one_blas_thread
from .slow_kernels import few_cases, sweeps_in_full
from .trial import Memory, Trial, is_brief

DEFAULT_TIMEOUT = 60.0
STOPPED = "the run was stopped first"
ON_SYNTHETIC = "The weights were synthetic, as the default bank is out of reach."
_MOST_AHEAD = 1 << 26  # elements of a case that is held beside another
_BRIEF = (
    "On a CPU, built-in kernels run a variant of a contract at a few small shapes. Name it for all of them."
)
_FEW = "With no GPU, the GEMMs of {} run a few cases at one shape. Name a contract for more."
_SHORT_SWEEP = "With no GPU, {} gets only the likeliest sizes of the sweep. Name a contract for more."
Progress = Callable[[str, int, int], None]  # takes a contract, its cases done and its cases in all


@dataclass(frozen=True)
class Options:
    bank: str | None = None
    device: str | None = None
    cases: int | None = None
    seed: int = 0
    case: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    known_failures: bool = True
    large: bool = False

    def __post_init__(self) -> None:
        if self.seed < 0 or not 0 <= (self.cases or 0) <= MOST_CASES:
            raise InputError(f"--seed must be at least 0, and --cases from 0 to {MOST_CASES}")
        if not 0 < self.timeout < 1e7:
            raise InputError("--timeout must be a positive number of seconds, below 1e7")
        if self.device == "":  # as an unset variable of a shell gives
            raise InputError("--device is empty; name a device, or leave the option out")

    def caveats(self, bank: Bank) -> list[str]:
        """What a run's last line must add, since its verdict says less than that of a usual run."""
        if self.cases == 0 and self.case is None:
            return ["Only probes ran, on no weights."]
        caveats = ["Only one case ran."] if self.case else []
        if self.bank is None and bank.name == SYNTHETIC:
            caveats.append(ON_SYNTHETIC)
        return caveats


class Runner:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.bank = open_bank(options.bank)
        self.notices = [self.bank.notice] if self.bank.notice else []
        if options.cases == 0:
            self.notices.append("With no bank cases, no limit of a contract was applied: only probes ran.")
        self.unfinished: list[Result] = []  # of the contract that an interruption or bad input cut short
        self._executors: dict[str, Executor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        for executor in self._executors.values():
            executor.close()

    def prepare(self, selection: Selection) -> None:
        """Start the workers side by side, and find bad input before any case runs."""
        firsts = {kernel: contract for contract, kernels in reversed(selection.pairs) for kernel in kernels}
        for contract, _ in selection.pairs:
            for case in self._cases(contract):
                check_fits(contract, case)
        for kernel in firsts:
            self._executor(kernel)
        for kernel, contract in firsts.items():
            self._load(kernel, contract)

    @one_blas_thread
    def run(self, contract: Contract, kernels: list[str], progress: Progress | None = None) -> list[Result]:
        trials = {each: self._trial(each, contract) for each in kernels}
        suspects: dict[str, Suspects] = dict.fromkeys(kernels)
        conventions = {each: Conventions(contract) for each in kernels}
        cases = self._cases(contract)
        try:
            for kernel, setting, judged, outcome in self._answers(contract, trials, progress):
                suspects[kernel] = narrow(suspects[kernel], setting, judged, outcome)
                conventions[kernel].see(setting, judged, outcome)
            results = [self._noted(contract, trial.finish()) for trial in trials.values()]
            for result in results:
                if self._passes_amended(result, its := conventions[result.kernel], progress):
                    result.advice = its.advice()
                    if its.values_are_right:  # so there is no fault to name
                        continue
                ids = {each.id for each in result.cases if each.verdict == "pass"}
                passed = ((case, partial(self._passing, contract, case)) for case in cases if case.id in ids)
                result.diagnosis = name_fault(suspects[result.kernel], passed)
        except (KeyboardInterrupt, InputError):
            self.unfinished = [self._noted(contract, trial.stop(cases, STOPPED)) for trial in trials.values()]
            raise
        return results

    def not_begun(self, pairs: list[tuple[Contract, list[str]]], results: list[Result]) -> list[Result]:
        """Gives a skip for each pair of a stopped run that has no result, so that none looks like a pass."""
        ended = {(each.contract, each.kernel) for each in results}
        return [
            Result(
                contract.name, kernel, contract.digest, self.bank.origin, self.options.seed, reason=STOPPED
            )
            for contract, kernels in pairs
            for kernel in kernels
            if (contract.name, kernel) not in ended
        ]

    def _answers(
        self, contract: Contract, trials: dict[str, Trial], progress: Progress | None
    ) -> Iterator[tuple[str, Setting, CaseResult, Outcome]]:
        """Runs the contract's cases, and yields each kernel's answer as its trial has recorded it."""
        cases, ready = self._cases(contract), dict[int, Setting]()

        def setting_of(case: Case) -> Setting:
            loaded = [trial.result.environment for trial in trials.values() if trial.calls(case)]
            return Setting.of(contract, case, self.bank, [each.device for each in loaded if each])

        def work_ahead(index: int) -> None:
            small = all(each.shape.elements() <= _MOST_AHEAD for each in cases[index - 1 : index + 1])
            if small and index < len(cases) and any(trial.calls(cases[index]) for trial in trials.values()):
                with suppress(InputError):  # it may fit in its turn, or else is refused then
                    ready[index] = setting_of(cases[index])

        for done, case in enumerate(cases):
            if progress:
                progress(contract.name, done, len(cases))
            setting = ready.pop(done, None)
            if not (takers := [kernel for kernel, trial in trials.items() if trial.takes(case)]):
                continue
            setting = setting or setting_of(case)
            answers = setting.run(*map(self._executor, takers), meanwhile=partial(work_ahead, done + 1))
            for kernel, (result, outcome) in zip(takers, answers, strict=True):
                result.repeat = repeat_command(contract, trials[kernel].result, case, self.bank, self.options)
                trials[kernel].record(case, result, outcome)
            for kernel, (_, outcome) in zip(takers, answers, strict=True):
                yield kernel, setting, trials[kernel].result.cases[-1], outcome

    def _passes_amended(self, result: Result, conventions: Conventions, progress: Progress | None) -> bool:
        """Whether a kernel that does not pass would, were its contract given the conventions' keys."""
        if not conventions.keys or self.options.case or result.status not in ("fail", "error"):
            return False
        if conventions.keys.keys() <= {"layouts", "refuses"} and not result.count("error"):
            # These keys only take away the cases that failed.
            rest = replace(result, cases=[case for case in result.cases if not case.findings])
            return Trial(rest, False, Memory(answered=True)).finish().verdict == "pass"
        amended = conventions.amended
        trial = self._trial(result.kernel, amended)
        answers = self._answers(amended, {result.kernel: trial}, progress)
        return not any(case.findings for _, _, case, _ in answers) and trial.finish().verdict == "pass"

    def _trial(self, kernel: str, contract: Contract) -> Trial:
        result = self._load(kernel, contract)
        few, in_full = few_cases(contract, result), sweeps_in_full(contract, result)
        notice = (_FEW if few else _SHORT_SWEEP).format(kernel)
        if (few or not in_full) and not self.options.case and notice not in self.notices:
            self.notices.append(notice)
        return Trial(result, bool(self.options.case), brief=contract.brief, few=few, sweeps_in_full=in_full)

    def _passing(self, contract: Contract, case: Case, suspects: list[str]) -> list[str]:
        return passing(suspects, Setting.of(contract, case, self.bank))

    def _noted(self, contract: Contract, result: Result) -> Result:
        self.notices += [
            each for each in notices_of(contract, result, self.options) if each not in self.notices
        ]
        return result

    def _cases(self, contract: Contract) -> list[Case]:
        if self.options.case is None:
            return plan(contract, self.options.cases, self.options.seed, self.options.large)
        if case := find(contract, self.options.case):
            return [case]
        raise InputError(f"contract {contract.name} has no case {self.options.case}")

    def _executor(self, kernel: str) -> Executor:
        if kernel not in self._executors:
            self._executors[kernel] = open_executor(kernel, self.options.device, self.options.timeout)
        return self._executors[kernel]

    def _load(self, kernel: str, contract: Contract) -> Result:
        seed = self._cases(contract)[0].seed
        result = Result(contract.name, kernel, contract.digest, self.bank.origin, seed)
        try:
            result.environment = self._executor(kernel).load(request_of(contract))
        except Unavailable as reason:
            result.reason = str(reason)
        return result


def repeat_command(contract: Contract, result: Result, case: Case, bank: Bank, options: Options) -> str:
    assert result.environment
    words = ["kernelproof", "check", contract.source, "--kernel", result.kernel, "--bank", bank.name]
    # `--device cpu` would keep a kernel off the GPU path that it takes by default.
    if options.device not in (None, AUTO) or result.environment.device != "cpu":
        words += ["--device", result.environment.device]
    words += ["--case", case.id]
    if options.timeout != DEFAULT_TIMEOUT:
        words += ["--timeout", f"{options.timeout:g}"]
    if not options.known_failures:
        words.append("--no-known-failures")
    return shlex.join(words)


def notices_of(contract: Contract, result: Result, options: Options) -> list[str]:
    """Marks the known failures of a finished result, and gives what its reader should be told."""
    notices = list(filter(None, [_uncalibrated(contract, result)]))
    if is_brief(contract.brief, result) and options.case is None:
        notices.append(_BRIEF)
    known = recorded_failures() if options.known_failures else []
    for failure in mark_known(result, contract, known):
        # A few cases say little of an entry.
        if options.case is None and not result.unchecked and not few_cases(contract, result):
            notices.append(
                f"A known failure of {result.kernel} now passes on {contract.name}: {failure.reason}"
            )
    return notices


def _uncalibrated(contract: Contract, result: Result) -> str | None:
    """A CPU's float32 is IEEE's, which needs no measuring."""
    if not contract.operation.sums or not result.environment or result.ran_on != "hardware":
        return None
    here, named = result.environment.architecture, contract.implementation.accumulator
    if isinstance(named, Measured):
        if named.architecture in (None, here or "cpu"):
            return None
        return f"{here or 'cpu'} is uncalibrated: {contract.name}'s accumulator is {named.architecture}'s."
    if here is None or here in shipped_architectures():
        return None
    return f"{here} is uncalibrated: the envelopes were not measured on it. Run `kernelproof calibrate`."
