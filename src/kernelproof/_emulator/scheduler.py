"""Deciding which waves run next.

Waves at one address run as one. They split at a branch that only some take, and the lowest address goes
first, so that they reconverge after it. A barrier parks them until nothing else of their workgroup can run.
Waves that leave a barrier in different code take short turns, since a GPU would run them side by side.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from itertools import combinations

import numpy as np

from .errors import EmulatorError, Endless, StrayAccess
from .instructions import modes
from .instructions.table import Event
from .program import Program
from .syntax import EXEC
from .waves import Waves, join

_POLLS_BEFORE_NEXT_BATCH = 64
_MOST_BATCHES = 16
_WORK_BETWEEN_HEARTBEATS = 1 << 19
_TURN_BYTES = 64
_NO_STOP = 1 << 62
_VECTOR_MODES = modes.INDEXING | modes.SKIPPING
STEP_COST = 64  # work is counted in instructions of one wave, and a step of any size costs this much more


class Order(Enum):
    """The order in which waves run. Hardware promises none, so a sound kernel is right in all of them."""

    IN_STEP = "in step"
    FORWARD = "one at a time, first to last"
    BACKWARD = "one at a time, last to first"


class Scheduler:
    """Runs the waves of one launch in the given order, and stops them after `most_work`."""

    def __init__(self, program: Program, order: Order, most_work: int, heartbeat: Callable[[], None]) -> None:
        self._program, self._order, self._work_left, self._heartbeat = program, order, most_work, heartbeat
        self._next_heartbeat = most_work - _WORK_BETWEEN_HEARTBEATS
        self.stray: StrayAccess | None = None  # the launch's first

    def run(self, batches: Iterator[Waves]) -> None:
        """Runs one batch after another. One that keeps polling may be waiting for the next, so both run."""
        running: deque[Iterator[None]] = deque()
        polls = 0
        while True:
            has_room = polls >= _POLLS_BEFORE_NEXT_BATCH and len(running) < _MOST_BATCHES
            if (not running or has_room) and (waves := next(batches, None)):
                running.append(self._run_batch(waves))
                polls = 0
            if not running:
                return
            for _ in (batch := running.popleft()):
                running.append(batch)
                polls += 1
                break

    def _run_batch(self, waves: Waves) -> Iterator[None]:
        """Runs a batch to its end, and yields whenever some waves poll a value that others must change."""
        ready, held, lds = [waves], list[Waves](), waves.batch.lds
        if self._order is not Order.IN_STEP:
            ready = [part for _, part in waves.split(waves.wave_ids.reshape(1, -1, 1))]
        while ready:
            parked, polling = self._run_until_blocked(ready)
            released, held = _release(held + parked, polling)
            ready = released + polling
            lds.pass_barrier()
            if polling:
                lds.contended = True
                yield

    def _run_until_blocked(self, ready: list[Waves]) -> tuple[list[Waves], list[Waves]]:
        """Runs these waves as far as they get, and gives those at a barrier and those that poll."""
        parked: list[Waves] = []
        polling: list[Waves] = []
        take_turns = self._order is Order.IN_STEP and _are_specialized(ready)
        while ready:
            waves, stop = _next_in_turn(ready) if take_turns else self._next(ready)
            event = self._advance(waves, stop)
            if isinstance(event, np.ndarray):
                for address, part in waves.split(event):
                    is_polling = part.polls and address < waves.pc
                    part.pc, part.polls = address, part.polls and not is_polling
                    (polling if is_polling else ready).append(part)
            elif event is not Event.END:
                {Event.BARRIER: parked, Event.LOOP: polling, None: ready}[event].append(waves)
        return parked, polling

    def _next(self, ready: list[Waves]) -> tuple[Waves, int]:
        """Takes out the waves whose turn it is, and gives the address at which others wait for them."""
        ready.sort(key=lambda each: (self._turn(each), each.pc))
        turn, address = self._turn(ready[0]), ready[0].pc
        count = sum((self._turn(each), each.pc) == (turn, address) for each in ready)
        waves, *others = _joined(ready[:count])
        ready[:count] = others
        later = (each.pc for each in ready if self._turn(each) == turn and each.pc > address)
        return waves, next(later, _NO_STOP)

    def _turn(self, waves: Waves) -> int:
        if self._order is Order.IN_STEP:
            return 0
        return int(waves.wave_ids[0]) * (1 if self._order is Order.FORWARD else -1)

    def _advance(self, waves: Waves, stop: int) -> Event | np.ndarray | None:
        """Runs up to `stop`, or up to an event or the targets of a branch that the waves disagree on."""
        program, address = self._program, waves.pc
        cost = STEP_COST + waves.shape[0] * waves.shape[1]
        try:
            while (address := waves.pc) < stop:
                step, waves.pc = (
                    program.step_for_modes(address) if waves.mode & _VECTOR_MODES else program[address]
                )
                self._work_left -= cost
                if (event := step(waves)) is None:
                    continue
                if self._work_left < self._next_heartbeat:
                    self._check_work()
                if event is Event.LOOP and not waves.polls:
                    continue
                if isinstance(event, np.ndarray) and self._may_stay(waves, event):
                    continue
                waves.polls &= event is not Event.LOOP
                return event
        except EmulatorError as error:
            line = program.code.source_line(address)
            located = type(error)(f"{error}, at {line or f'address {address:#x} of its code'}")
            if not isinstance(located, StrayAccess):
                raise self.stray or located from None
            # The launch goes on from the same instruction, so that its values can be judged too.
            self.stray, waves.pc, waves.batch.memory.tolerates_strays = located, address, True
            self._work_left //= 16  # it may loop on the poison that it reads
        return None

    def _check_work(self) -> None:
        if self._work_left < 0:
            raise Endless("it never ends, and was stopped in a loop")
        self._next_heartbeat = self._work_left - _WORK_BETWEEN_HEARTBEATS
        self._heartbeat()

    def _may_stay(self, waves: Waves, targets: np.ndarray) -> bool:
        """Says whether the waves that branch only skip code that is idle for them, which spares a split."""
        has_lanes = (waves.scalars[EXEC] | waves.scalars[EXEC + 1]) != 0
        target = int(targets.max())
        only_idle_leave = (targets == np.where(has_lanes, waves.pc, target)).all()
        return bool(only_idle_leave) and self._program.is_idle(waves.pc, target)


def _are_specialized(parts: list[Waves]) -> bool:
    """Says whether the waves of some workgroup stand at different addresses."""
    pairs = combinations(parts, 2)
    return any(a.pc != b.pc and not set(a.groups.tolist()).isdisjoint(b.groups.tolist()) for a, b in pairs)


def _next_in_turn(ready: list[Waves]) -> tuple[Waves, int]:
    """Takes out the waves that have waited longest, and gives the address at which their turn ends."""
    address = ready[0].pc
    waves, *others = _joined([each for each in ready if each.pc == address])
    ready[:] = others + [each for each in ready if each.pc != address]
    return waves, address + _TURN_BYTES if ready else _NO_STOP


def _joined(parts: list[Waves]) -> list[Waves]:
    """Joins waves that stand at one address: first those of the same workgroups, then the workgroups."""
    for axis in (1, 0) if len(parts) > 1 else ():
        alike = defaultdict(list)
        for each in parts:
            alike[each.mode, (each.groups if axis else each.wave_ids).tobytes()].append(each)
        parts = [join(each, axis) if len(each) > 1 else each[0] for each in alike.values()]
    return parts


def _release(parked: list[Waves], polling: list[Waves]) -> tuple[list[Waves], list[Waves]]:
    """Gives the waves that may pass their barrier, and those whose workgroup has a wave still polling."""
    if not polling:
        return parked, []
    busy = np.concatenate([each.groups for each in polling])
    parts = [part for each in parked for part in each.split(np.isin(each.groups, busy).reshape(-1, 1, 1))]
    return [waves for held, waves in parts if not held], [waves for held, waves in parts if held]
