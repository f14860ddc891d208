"""Working through a run's plan, from wherever it stands."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from time import monotonic

from kernelproof._running.cases import Case
from kernelproof._running.diagnosis import name_fault
from kernelproof._running.runner import Progress
from kernelproof._store import history
from kernelproof._store.records import Ended, Planned

from .footprints import Footprints
from .lane import Lane
from .planning import Planner
from .pool import Pool, Promise, Stopped
from .rotation import find_planned
from .station import Answer, Task

_PAGE = 256


@dataclass
class _Step:
    """One case, with each kernel that is to meet it."""

    case: Case
    takers: list[tuple[Lane, Planned]]
    promise: Promise | None = None


class Sitting:
    """Tasks may run side by side, but end in the order of the plan, so that any pool gives one result."""

    def __init__(
        self, planner: Planner, lanes: list[Lane], pool: Pool, footprints: Footprints, minutes: float | None
    ) -> None:
        self._footprints, self._cut_short = footprints, False
        self._planner, self._pool, self._store, self._run = planner, pool, planner.store, planner.run
        self._lanes = {lane.pair.number: lane for lane in lanes}
        self._minutes, self._clock = minutes, monotonic()
        budget = float("inf") if minutes is None else minutes * 60
        self._deadline = self._clock + budget - self._run.seconds
        # Where the budget went before the probes were through, each sitting has it again, for those alone.
        self._cut_off = self._deadline if self._deadline > self._clock else self._clock + budget

    def work(self, progress: Progress) -> None:
        if not self._drain(
            progress, self._cut_off if history.owes_probes(self._store, self._run) else self._deadline
        ):
            if history.owes_probes(self._store, self._run):
                raise Stopped(f"its budget of {self._minutes:g} minutes ran out before every probe had run")
            self._drop_the_rest()
        while self._minutes and not self._cut_short and self._extend():
            if not self._drain(progress, self._deadline):
                self._drop_the_rest()
        diagnoses = [(lane, self._diagnosis(lane)) for lane in self._lanes.values()]
        with self._store.transaction():
            for lane, diagnosis in diagnoses:
                lane.conclude(diagnosis)
            if self._cut_short and (cases := self._planner.options.cases):
                text = f"The budget of time ran out before each result had its {cases} bank cases."
                self._store.note(self._run, [text])
            self._store.finish(self._run)

    def _drain(self, progress: Progress, deadline: float) -> bool:
        """Whether the plan was run to its end."""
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
            if contract is not step.takers[0][0].contract:
                contract, done = step.takers[0][0].contract, 0
                total = sum(left[number] for number, lane in self._lanes.items() if lane.contract is contract)
            progress(contract.name, done, total)
            self._end(step)
            done += len(step.takers)

    def _steps(self) -> Iterator[_Step]:
        def key(planned: Planned) -> tuple[str, str, str | None]:
            return self._lanes[planned.result].contract.source, planned.id, planned.bank

        for _, group in groupby(self._pending(), key):
            takers = [(self._lanes[planned.result], planned) for planned in group]
            yield _Step(find_planned(takers[0][0].contract, takers[0][1].id), takers)

    def _pending(self) -> Iterator[Planned]:
        after = 0
        while page := history.pending(self._store, self._run, after, _PAGE):
            yield from page
            after = page[-1].number

    def _submit(self, step: _Step, answers: dict[str, Answer]) -> Promise | None:
        kernels = {
            lane.pair.kernel_source: lane.suspects
            for lane, planned in step.takers
            if lane.needs(planned, step.case) and lane.pair.kernel_source not in answers
        }
        lane, planned = step.takers[0]
        in_full = any(each.insists_on(its) for each, its in step.takers)
        task = Task(lane.contract.source, planned.id, planned.bank, kernels, in_full)
        return self._pool.submit(task) if kernels else None

    def _end(self, step: _Step) -> None:
        answers = step.promise() if step.promise else {}
        if late := self._submit(step, answers):  # a case that ended meanwhile called for stand-ins
            answers |= late()
        for lane, _ in step.takers:
            if answer := answers.get(lane.pair.kernel_source):
                self._footprints.add(lane.pair, answer)
        ended = [
            lane.end(planned, step.case, answers.get(lane.pair.kernel_source))
            for lane, planned in step.takers
        ]
        before, self._clock = self._clock, monotonic()
        self._store.save(self._run, ended, self._clock - before)

    def _extend(self) -> bool:
        alive = [lane for lane in self._lanes.values() if lane.alive]
        with self._store.transaction():
            for _, group in groupby(alive, lambda lane: lane.contract.source):
                lanes = list(group)
                self._planner.further(lanes[0].contract, [lane.pair for lane in lanes])
        return bool(history.pending(self._store, self._run, 0, 1))

    def _drop_the_rest(self) -> None:
        self._cut_short = True
        self._store.save(self._run, [Ended(planned, None) for planned in self._pending()])

    def _diagnosis(self, lane: Lane) -> str | None:
        contract, passed = lane.contract, history.passed(self._store, lane.pair) if lane.suspects else []
        tasks = (Task(contract.source, case, bank, {}) for case, bank in passed)
        return name_fault(
            lane.suspects,
            ((find_planned(contract, task.case), partial(self._pool.passing, task)) for task in tasks),
        )
