"""Working through a run's plan, from wherever it stands."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from time import monotonic

from kernelproof._model.case import Case
from kernelproof._running.diagnosis import name_fault
from kernelproof._running.runner import Progress
from kernelproof._store import history
from kernelproof._store.records import EndedCase, PlannedCase

from .case_runner import Promise, Reply, Stopped, Task
from .footprints import Footprints
from .pair_progress import PairProgress
from .planning import Planner
from .ray_pool import Pool
from .rotation import find_planned

_PAGE = 256


@dataclass
class _Step:
    """One case, with each kernel that is to meet it."""

    case: Case
    pairs: list[tuple[PairProgress, PlannedCase]]
    promise: Promise | None = None


class Scheduler:
    """Runs a plan. Tasks may run side by side, but end in the plan's order, so all pools give one result."""

    def __init__(
        self,
        planner: Planner,
        trackers: list[PairProgress],
        pool: Pool,
        footprints: Footprints,
        minutes: float | None,
    ) -> None:
        self._footprints, self._cut_short = footprints, False
        self._planner, self._pool, self._store, self._run = planner, pool, planner.store, planner.run
        self._trackers = {tracker.pair.number: tracker for tracker in trackers}
        self._minutes, self._clock = minutes, monotonic()
        budget = float("inf") if minutes is None else minutes * 60
        self._deadline = self._clock + budget - self._run.seconds
        # Where the budget went before the probes were through, each invocation has it again, for those alone.
        self._cut_off = self._deadline if self._deadline > self._clock else self._clock + budget

    def work(self, progress: Progress) -> None:
        deadline = self._cut_off if history.owes_probes(self._store, self._run) else self._deadline
        if not self._drain(progress, deadline):
            if history.owes_probes(self._store, self._run):
                raise Stopped(f"its budget of {self._minutes:g} minutes ran out before every probe had run")
            self._drop_the_rest()
        while self._minutes and not self._cut_short and self._extend():
            if not self._drain(progress, self._deadline):
                self._drop_the_rest()
        diagnoses = [(tracker, self._diagnosis(tracker)) for tracker in self._trackers.values()]
        with self._store.transaction():
            for tracker, diagnosis in diagnoses:
                tracker.conclude(diagnosis)
            if self._cut_short and (cases := self._planner.options.cases):
                text = f"The budget of time ran out before each result had its {cases} bank cases."
                self._store.note(self._run, [text])
            self._store.finish(self._run)

    def _drain(self, progress: Progress, deadline: float) -> bool:
        """Runs the plan until the deadline, and says whether it reached the end."""
        left = {pair.number: pair.pending for pair in self._store.pairs(self._run)}
        total = done = 0
        steps, ahead, contract = self._steps(), deque[_Step](), None
        while True:
            while len(ahead) < self._pool.window and monotonic() < deadline and (step := next(steps, None)):
                step.promise = self._submit(step, {})
                ahead.append(step)
            if not ahead:
                return next(steps, None) is None
            step = ahead.popleft()
            if contract is not step.pairs[0][0].contract:
                contract, done = step.pairs[0][0].contract, 0
                total = sum(
                    left[number] for number, tracker in self._trackers.items() if tracker.contract is contract
                )
            progress(contract.name, done, total)
            self._end(step)
            done += len(step.pairs)

    def _steps(self) -> Iterator[_Step]:
        def key(planned: PlannedCase) -> tuple[str, str, str | None]:
            return self._trackers[planned.result].contract.source, planned.id, planned.bank

        for _, group in groupby(self._pending(), key):
            pairs = [(self._trackers[planned.result], planned) for planned in group]
            yield _Step(find_planned(pairs[0][0].contract, pairs[0][1].id), pairs)

    def _pending(self) -> Iterator[PlannedCase]:
        after = 0
        while page := history.pending(self._store, self._run, after, _PAGE):
            yield from page
            after = page[-1].number

    def _submit(self, step: _Step, answers: dict[str, Reply]) -> Promise | None:
        kernels = {
            tracker.pair.kernel_source: tracker.leads
            for tracker, planned in step.pairs
            if tracker.needs(planned, step.case) and tracker.pair.kernel_source not in answers
        }
        tracker, planned = step.pairs[0]
        in_full = any(each.insists_on(its) for each, its in step.pairs)
        task = Task(tracker.contract.source, planned.id, planned.bank, kernels, in_full)
        return self._pool.submit(task) if kernels else None

    def _end(self, step: _Step) -> None:
        answers = step.promise() if step.promise else {}
        if late := self._submit(step, answers):  # a case that ended meanwhile called for stand-ins
            answers |= late()
        for tracker, _ in step.pairs:
            if answer := answers.get(tracker.pair.kernel_source):
                self._footprints.add(tracker.pair, answer)
        ended = [
            tracker.end(planned, step.case, answers.get(tracker.pair.kernel_source))
            for tracker, planned in step.pairs
        ]
        before, self._clock = self._clock, monotonic()
        self._store.save(self._run, ended, self._clock - before)

    def _extend(self) -> bool:
        alive = [tracker for tracker in self._trackers.values() if tracker.alive]
        with self._store.transaction():
            for _, group in groupby(alive, lambda tracker: tracker.contract.source):
                trackers = list(group)
                self._planner.further(trackers[0].contract, [tracker.pair for tracker in trackers])
        return bool(history.pending(self._store, self._run, 0, 1))

    def _drop_the_rest(self) -> None:
        self._cut_short = True
        self._store.save(self._run, [EndedCase(planned, None) for planned in self._pending()])

    def _diagnosis(self, tracker: PairProgress) -> str | None:
        contract = tracker.contract
        passed = history.passed(self._store, tracker.pair) if tracker.leads.suspects else []
        tasks = (Task(contract.source, case, bank, {}) for case, bank in passed)
        return name_fault(
            tracker.leads.suspects,
            ((find_planned(contract, task.case), partial(self._pool.passing, task)) for task in tasks),
        )
