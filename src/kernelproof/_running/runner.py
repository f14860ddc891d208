"""The run loop, in which every command's cases meet their kernels, on the backends that it is given."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, Self

from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.environment import Environment
from kernelproof._model.job import Backends, Executor, Outcome
from kernelproof._model.result import RECORDED, CaseResult, Result
from kernelproof.fixtures._bank import Bank
from kernelproof.fixtures._locate import SYNTHETIC, open_bank
from kernelproof.kernels._registry import Unavailable

from .ahead import Ahead, Build
from .cases import find, plan
from .conventions import Conventions
from .diagnosis import Leads, diagnose, name_fault, passing
from .memory import check_fits
from .notices import fallback_notices, notices_of
from .options import Options
from .prepared import PreparedCase, one_blas_thread
from .scope import scope_of
from .selection import Selection, request_of
from .trial import Trial, TrialState

STOPPED = "the run was stopped first"
Progress = Callable[[str, int, int], None]  # takes a contract, its cases done and its cases in all


class Tracker(Protocol):
    """Decides which cases one kernel gets, and keeps what they show. `Trial` is the usual one."""

    def calls(self, case: Case) -> bool:
        """Says whether the kernel is to be called, going by the cases that have ended."""

    def takes(self, case: Case) -> bool:
        """Says the same when the case's turn has come, and records a skip if it is ruled out."""

    def record(self, case: Case, result: CaseResult, outcome: Outcome) -> CaseResult: ...


@dataclass(frozen=True)
class Answer:
    """What one kernel did on one case."""

    kernel: str
    prepared: PreparedCase
    result: CaseResult
    outcome: Outcome
    environment: Environment
    seconds: float  # that the case took, with the oracle and the kernels that ran beside this one


class Runner:
    """Keeps an executor for each kernel. `call` runs one case, `answers` many, and `run` a contract."""

    def __init__(self, options: Options, backends: Backends, bank: Bank | None = None) -> None:
        """Opens the options' bank, unless `bank` is that one and open already."""
        self.options, self._backends = options, backends
        self.bank = bank or open_bank(SYNTHETIC if options.calls else options.bank)
        self._origin = f"{RECORDED}{options.calls}" if options.calls else self.bank.origin
        self.notices = [self.bank.notice] if self.bank.notice else []
        if options.cases == 0 and not options.calls:
            self.notices.append("With no bank cases, no limit of a contract was applied: only probes ran.")
        self.unfinished: list[Result] = []  # of the contract that an interruption or bad input cut short
        self.threads = 1  # on which the next cases are made ready
        self._executors: dict[str, Executor] = {}
        self._loaded: dict[str, tuple[str, Environment]] = {}  # by kernel: for which contract, and where

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the kernels' processes. A later case starts fresh ones."""
        for executor in self._executors.values():
            executor.close()
        self._executors, self._loaded = {}, {}

    @property
    def devices(self) -> dict[str, str]:
        """Gives the device of each kernel that is loaded."""
        return {kernel: environment.device for kernel, (_, environment) in self._loaded.items()}

    def executor(self, kernel: str) -> Executor:
        """Gives the kernel's executor, and starts it if this is the first time."""
        if kernel not in self._executors:
            self._executors[kernel] = self._backends(kernel, self.options.device, self.options.timeout)
        return self._executors[kernel]

    def load(self, kernel: str, contract: Contract) -> Result:
        """Gives a result with no cases, which says where the kernel runs or why it cannot."""
        result = Result(contract.name, kernel, contract.digest, self._origin, self.options.seed)
        self._loaded.pop(kernel, None)
        try:
            result.environment = self.executor(kernel).load(request_of(contract))
            self._loaded[kernel] = contract.source, result.environment
        except Unavailable as reason:
            result.reason = str(reason)
        return result

    def prepare(self, selection: Selection) -> dict[str, Sequence[Case]]:
        """Starts the workers side by side, and finds bad input before any case runs.

        It gives each contract's cases by its source, without the sweep, which is slow to plan.
        """
        firsts = {kernel: contract for contract, kernels in reversed(selection.pairs) for kernel in kernels}
        cases = {}
        for contract, _ in selection.pairs:
            cases[contract.source] = self._without_sweep(contract, selection.cases.get(contract.source))
            for case in cases[contract.source]:
                check_fits(contract, case)
        for kernel in firsts:
            self.executor(kernel)
        for kernel, contract in firsts.items():
            self.load(kernel, contract)
        return cases

    def cases(self, contract: Contract, given: Sequence[Case] | None = None) -> Sequence[Case]:
        """Gives the cases that the options ask for, out of the given ones or else the contract's."""
        options = self.options
        if options.case is None:
            return plan(contract, options.cases, options.seed, options.large) if given is None else given
        among = [find(contract, options.case)] if given is None else given
        if found := [case for case in among if case and case.id == options.case]:
            return found
        raise InputError(f"contract {contract.name} has no case {options.case}")

    def build(
        self, contract: Contract, case: Case, kernels: list[str], bank: Bank | None = None
    ) -> PreparedCase:
        """Builds the case's operands, or raises DoesNotFit if it and these kernels need too much memory."""
        at_once = next(iter(self._batches(kernels)), [])
        devices = [self._environment(kernel, contract).device for kernel in at_once]
        return PreparedCase.of(contract, case, bank or self.bank, devices)

    def call(self, prepared: PreparedCase, kernels: list[str]) -> list[Answer]:
        """Runs these kernels on one case, and judges them."""
        places, start = [self._environment(kernel, prepared.contract) for kernel in kernels], time.monotonic()
        judged = prepared.run(*map(self.executor, kernels))
        return [
            Answer(kernel, prepared, result, outcome, place, time.monotonic() - start)
            for kernel, place, (result, outcome) in zip(kernels, places, judged, strict=True)
        ]

    def answers(
        self,
        contract: Contract,
        trackers: Mapping[str, Tracker],
        cases: Sequence[Case],
        progress: Progress | None = None,
    ) -> Iterator[Answer]:
        """Runs each case on the kernels that take it, and yields each answer as it was recorded."""

        def builder(case: Case) -> Build | None:
            callers = [kernel for kernel, tracker in trackers.items() if tracker.calls(case)]
            if not callers or not self._run_apart(callers):
                return None
            devices = [self._environment(kernel, contract).device for kernel in callers]
            return partial(PreparedCase.of, contract, case, self.bank, devices)

        with closing(Ahead(contract, cases, self.threads)) as ahead:
            for done, case in enumerate(cases):
                if progress:
                    progress(contract.name, done, len(cases))
                prepared = ahead.take(done, builder)
                takers = [kernel for kernel, tracker in trackers.items() if tracker.takes(case)]
                for batch in self._batches(takers):
                    prepared = prepared or self.build(contract, case, takers)
                    yield from [self._recorded(a, trackers[a.kernel]) for a in self.call(prepared, batch)]

    @one_blas_thread
    def run(
        self,
        contract: Contract,
        kernels: list[str],
        progress: Progress | None = None,
        cases: Sequence[Case] | None = None,
    ) -> list[Result]:
        """Gives each kernel's result, with the likely fault or the missing convention where it fails."""
        chosen = self.cases(contract, cases)
        trials = {each: self.trial(each, contract) for each in kernels}
        for trial in trials.values() if chosen else ():
            trial.result.seed = chosen[0].seed
        leads = dict.fromkeys(kernels, Leads())
        conventions = {each: Conventions(contract) for each in kernels}
        try:
            for answer in self.answers(contract, trials, chosen, progress):
                seen = answer.prepared, answer.result, answer.outcome
                leads[answer.kernel] = diagnose(leads[answer.kernel], *seen)
                conventions[answer.kernel].see(*seen)
            results = [self._noted(contract, trial.finish()) for trial in trials.values()]
            for result in results:
                if self._passes_amended(result, its := conventions[result.kernel], cases, progress):
                    result.advice = its.advice()
                    if its.values_are_right:  # so there is no fault to name
                        continue
                ids = {each.id for each in result.cases if each.verdict == "pass"}
                passed = ((case, partial(self._passing, contract, case)) for case in chosen if case.id in ids)
                result.diagnosis = name_fault(leads[result.kernel].suspects, passed)
        except (KeyboardInterrupt, InputError):
            self.unfinished = [self._noted(contract, each.stop(chosen, STOPPED)) for each in trials.values()]
            raise
        return results

    def trial(self, kernel: str, contract: Contract) -> Trial:
        """Loads the kernel, and gives a trial of it on the contract, with no cases yet."""
        result = self.load(kernel, contract)
        return Trial(result, bool(self.options.case), scope=scope_of(contract, result))

    def not_begun(self, pairs: list[tuple[Contract, list[str]]], results: list[Result]) -> list[Result]:
        """Gives a skip for each pair of a stopped run that has no result, so that none looks like a pass."""
        ended = {(each.contract, each.kernel) for each in results}
        return [
            Result(contract.name, kernel, contract.digest, self._origin, self.options.seed, reason=STOPPED)
            for contract, kernels in pairs
            for kernel in kernels
            if (contract.name, kernel) not in ended
        ]

    def _without_sweep(self, contract: Contract, given: Sequence[Case] | None) -> Sequence[Case]:
        is_planned = given is None and self.options.case is None
        unswept = replace(contract, stated=contract.stated | {"sweep": False}, digest="")
        return self.cases(unswept if is_planned else contract, given)

    def _environment(self, kernel: str, contract: Contract) -> Environment:
        """Gives where the kernel runs, and loads it again if it has since served another contract."""
        is_loaded = kernel in self._loaded and self._loaded[kernel][0] == contract.source
        if not is_loaded and (reason := self.load(kernel, contract).reason):
            raise InputError(f"a kernel of {contract.name} can no longer be loaded: {reason}")
        return self._loaded[kernel][1]

    def _run_apart(self, kernels: list[str]) -> bool:
        return all(self.executor(kernel).runs_apart for kernel in kernels)

    def _batches(self, kernels: list[str]) -> list[list[str]]:
        """Groups the kernels that run at once. Those in this process take turns, to hold fewer outputs."""
        return [kernels] if kernels and self._run_apart(kernels) else [[each] for each in kernels]

    def _recorded(self, answer: Answer, tracker: Tracker) -> Answer:
        contract, case, device = answer.prepared.contract, answer.prepared.case, answer.environment.device
        answer.result.repeat = self.options.repeat_command(contract, answer.kernel, case, self.bank, device)
        return replace(answer, result=tracker.record(case, answer.result, answer.outcome))

    def _passes_amended(
        self,
        result: Result,
        conventions: Conventions,
        cases: Sequence[Case] | None,
        progress: Progress | None,
    ) -> bool:
        """Says whether a kernel that does not pass would, were its contract given the conventions' keys."""
        if not conventions.keys or self.options.case or result.status not in ("fail", "error"):
            return False
        if conventions.keys.keys() <= {"layouts", "refuses"} and not result.count("error"):
            # These keys only take away the cases that failed.
            rest = replace(result, cases=[case for case in result.cases if not case.findings])
            return Trial(rest, False, TrialState(answered=True)).finish().verdict == "pass"
        amended = conventions.amended
        trial = self.trial(result.kernel, amended)
        answers = self.answers(amended, {result.kernel: trial}, self.cases(amended, cases), progress)
        return not any(answer.result.findings for answer in answers) and trial.finish().verdict == "pass"

    def _passing(self, contract: Contract, case: Case, suspects: list[str]) -> list[str]:
        return passing(suspects, PreparedCase.of(contract, case, self.bank))

    def _noted(self, contract: Contract, result: Result) -> Result:
        notices = notices_of(contract, result, self.options) + fallback_notices(result)
        self.notices += [each for each in notices if each not in self.notices]
        return result
