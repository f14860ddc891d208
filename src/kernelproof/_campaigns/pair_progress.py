"""One kernel on one contract within a run: `check`'s trial, with its cases in the store and not in state."""

from dataclasses import asdict, replace
from typing import Any

from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.result import CaseResult, Result
from kernelproof._results.terminal import scale_rule_notes
from kernelproof._running.diagnosis import Leads
from kernelproof._running.notices import notices_of
from kernelproof._running.options import Options
from kernelproof._running.scope import scope_of
from kernelproof._running.trial import Trial, TrialState
from kernelproof._schema.known_failures import mark_known, recorded_failures
from kernelproof._store import history
from kernelproof._store.records import EndedCase, Pair, PlannedCase, Run
from kernelproof._store.writer import Writer

from .case_runner import Reply


class PairProgress:
    def __init__(self, store: Writer, run: Run, pair: Pair, contract: Contract, options: Options) -> None:
        self.pair, self.contract = pair, contract
        self._store, self._run, self._options = store, run, options
        self._several_banks = len(store.banks(run)) > 1
        trace = history.last_trace(store, pair)
        self._known = recorded_failures() if options.known_failures else []
        blank = store.blank_result(run, pair)
        self.trial = Trial(blank, False, TrialState(**trace.get("memory", {})), scope_of(contract, blank))
        self._leading = history.first_bank_cases(store, pair, len(contract.shapes))
        self._saved: dict[str, Any] = {}
        self.leads = Leads(trace.get("suspects"), trace.get("searched", ()))

    @property
    def alive(self) -> bool:
        """Says whether further bank cases could tell anything."""
        state = self.trial.state
        return not (self.pair.reason or state.given_up or state.device_refusal) and state.answered

    def needs(self, planned: PlannedCase, case: Case) -> bool:
        """Says whether the kernel is to be called, going by the cases that have ended."""
        return self._wants(planned, case) and not self.trial.skip(case)

    def insists_on(self, planned: PlannedCase) -> bool:
        """Says whether a case is emulated at any size: a retry is, and so is one bank case at each shape."""
        return planned.retry or planned.number in self._leading

    def end(self, planned: PlannedCase, case: Case, answer: Reply | None) -> EndedCase:
        """Records a case in its turn in the plan. An answer that turns out to be needless is ignored."""
        if not self._wants(planned, case):
            return EndedCase(planned, None)
        if skip := self.trial.skip(case):
            return EndedCase(planned, self._named(skip, planned))
        assert answer
        result = self.trial.record(case, answer.result, answer.outcome)
        self.trial.result.cases.clear()
        alone = replace(self.trial.result, environment=answer.environment, cases=[result])
        mark_known(alone, self.contract, self._known)
        self.leads = self.leads.after(result, answer.suspects)
        trace = {"memory": asdict(self.trial.state), **asdict(self.leads)}
        changed, self._saved = trace != self._saved, trace
        return EndedCase(
            planned,
            self._named(result, planned),
            answer.environment,
            case.shape.input_dtype,
            result.limits,
            trace if changed else {},
        )

    def conclude(self, diagnosis: str | None) -> None:
        result = Trial(self._sample(), False, self.trial.state).finish()
        reason = result.unchecked if result.status == "skipped" else None
        self._store.conclude(self.pair, reason, diagnosis, void=bool(self.trial.state.device_refusal))
        self._store.note(
            self._run, notices_of(self.contract, result, self._options) + scale_rule_notes([result])
        )

    def _sample(self) -> Result:
        """Gives the result with every probe, and one bank case for each way in which they ended."""
        kinds: dict[object, CaseResult] = {}
        for case in self._store.cases(self.pair):
            ending = case.verdict, case.reason, case.waived, case.known, case.emulated
            kinds.setdefault(case.id if case.source == "probe" else ending, case)
        return replace(self.trial.result, cases=list(kinds.values()))

    def _wants(self, planned: PlannedCase, case: Case) -> bool:
        # The rotation chooses the bank's entries, and the budget how many.
        return planned.retry or self.trial.wants(replace(case, entry=0))

    def _named(self, result: CaseResult, planned: PlannedCase) -> CaseResult:
        """Adds the bank's name to a case's id where a run has several banks, whose cases share ids."""
        is_ambiguous = self._several_banks and planned.bank
        return replace(result, id=f"{result.id}@{planned.bank}") if is_ambiguous else result
