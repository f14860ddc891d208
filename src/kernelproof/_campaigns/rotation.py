"""Which bank cases come next: those on the units that have waited longest."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count

from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._running.cases import build, find
from kernelproof._store.history import Visits
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.fixtures._families import family_of, is_usable, units_of
from kernelproof.fixtures._units import Unit

_NEVER = Visits()


@dataclass
class Rotation:
    """The order in which one kernel meets the units of one bank, for one contract."""

    contract: Contract
    bank: Bank
    seed: int
    visits: dict[tuple[bool, str | None, str], Visits]

    def families(self, stand_in: bool) -> list[tuple[Case, str | None]]:
        """Gives a case at each shape, and the family of units that it draws on."""
        shapes = self.contract.shapes
        if stand_in:
            shapes = tuple(each for each in self.contract.interpreter_shapes if each not in shapes)
        cases = [Case("bank", shape, self.seed, stand_in=stand_in) for shape in shapes]
        return [(case, family_of(self.bank, partial(build, self.contract, case))) for case in cases]

    def cases(self, stand_in: bool) -> Iterator[tuple[Case, Unit | None]]:
        """Yields cases without end. The shapes take turns, and a unit meets another shape on each lap."""
        families = self.families(stand_in)
        queues = {family: self._queue(family, stand_in) for _, family in families}
        lap = sum(len(units_of(self.bank, family)) for family in queues if family)
        earlier = sum(visits.count for key, visits in self.visits.items() if key[0] == stand_in)
        for turn in count(earlier) if families else ():
            shift = turn // lap if lap and lap % len(families) == 0 else 0
            model, family = families[(turn + shift) % len(families)]
            draw, unit = next(queues[family])
            yield Case("bank", model.shape, draw.seed, entry=draw.entry, stand_in=stand_in), unit

    def _queue(self, family: str | None, stand_in: bool) -> Iterator[tuple[Draw, Unit | None]]:
        """Yields draws, the longest waiting first and equals as in `check`. Each visit has another seed."""
        units = units_of(self.bank, family) if family else []
        if not any(is_usable(self.bank, unit) for unit in units):
            earlier = self.visits.get((stand_in, None, ""), _NEVER).count
            yield from ((Draw(entry, self.seed), None) for entry in count(earlier))
            return
        seen = [self.visits.get((stand_in, family, unit.name), _NEVER) for unit in units]
        order = [Draw(entry, self.seed).position(len(units)) for entry in range(len(units))]
        order.sort(key=lambda at: (seen[at].ran, seen[at].tried, seen[at].count))
        for lap in count():
            for at in order:
                if is_usable(self.bank, units[at]):
                    yield Draw.at(at, len(units), self.seed + seen[at].count + lap), units[at]


def unit_of(contract: Contract, case: Case, bank: Bank) -> Unit | None:
    family = family_of(bank, partial(build, contract, case))
    units = units_of(bank, family) if family else []
    return units[Draw(case.entry, case.seed).position(len(units))] if units else None


def find_planned(contract: Contract, case_id: str) -> Case:
    if case := find(contract, case_id):
        return case
    raise InputError(f"contract {contract.name} no longer has the case {case_id}; begin a new run")
