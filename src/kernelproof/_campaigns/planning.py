"""Adding cases to a run's plan, from the store's history."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.result import CaseResult, Result
from kernelproof._running.cases import STAND_IN_BANK_CASES, at_sides, find, plan
from kernelproof._running.options import Options
from kernelproof._running.scope import scope_of
from kernelproof._schema.known_failures import KnownFailure, mark_known, recorded_failures
from kernelproof._store import failures, history
from kernelproof._store.records import Pair, PlannedCase, Run
from kernelproof._store.writer import Writer
from kernelproof._text import counted
from kernelproof.fixtures._bank import Bank
from kernelproof.fixtures._families import inventory

from .rotation import Rotation, find_planned, unit_of

_ROUND = 4  # bank cases at a time, under a budget of time
_MOST_UNLESS_LARGE = 1 << 25  # elements of a bank's matrix at whose shape probes run


def is_still_known(blank: Result, case: CaseResult, contract: Contract, known: list[KnownFailure]) -> bool:
    """Says whether today's entries cover a stored failure. `blank` is its result, with no cases."""
    case = replace(case, known=False)
    mark_known(replace(blank, cases=[case]), contract, known)
    return case.known


def _leading(contract: Contract, cases: list[PlannedCase]) -> list[PlannedCase]:
    """Gives a bank case at each shape, in the contract's order, since a stale cache may show only in that."""
    drawn = (
        (find_planned(contract, each.id).shape, each) for each in cases if each.bank and not each.stand_in
    )
    firsts = list(islice(drawn, len(contract.shapes)))
    return [each for _, each in sorted(firsts, key=lambda pair: contract.shapes.index(pair[0]))]


@dataclass
class Planner:
    store: Writer
    run: Run
    banks: list[Bank]
    options: Options
    timed: bool
    bank_shapes: bool

    def __post_init__(self) -> None:
        self._listed: set[tuple[str, str]] = set()
        self._known = recorded_failures() if self.options.known_failures else []

    def first(self, contract: Contract) -> None:
        """Plans each shape once, earlier failures, bank cases and probes, and then the stand-ins."""
        pairs = [p for p in self.store.pairs(self.run) if p.contract == contract.name and not p.reason]
        probes = plan(contract, 0, self.options.seed, self.options.large)
        if self.bank_shapes and pairs:
            planned = {each.id for each in probes}
            probes += [each for each in self._at_bank_shapes(contract) if each.id not in planned]
        cases: list[PlannedCase] = []
        for pair in pairs:
            retries = {(each.id, each.bank): each for each in self._retries(contract, pair)}
            fresh = [*self._bank_cases(contract, pair)]
            fresh += [PlannedCase(pair.number, p.id, stand_in=p.stand_in) for p in probes]
            # A probe keeps its place, so that one that hangs does not keep all other cases from running.
            fresh = [
                replace(each, retry=True) if retries.pop((each.id, each.bank), None) else each
                for each in fresh
            ]
            leading = _leading(contract, fresh)
            cases += [*leading, *retries.values(), *(each for each in fresh if each not in leading)]
        self._add(cases)

    def further(self, contract: Contract, pairs: list[Pair]) -> None:
        """Plans another round of bank cases."""
        self._add([case for pair in pairs for case in self._bank_cases(contract, pair)])

    def _add(self, cases: list[PlannedCase]) -> None:
        """Plans these cases, with the kernels that share one side by side, so that its oracle runs once."""
        places: dict[tuple[str, str | None], int] = {}
        for case in cases:
            places.setdefault((case.id, case.bank), len(places))
        cases.sort(key=lambda case: (case.stand_in, case.bank is None, places[case.id, case.bank]))
        self.store.plan(self.run, cases)

    def _at_bank_shapes(self, contract: Contract) -> list[Case]:
        """Gives the probes at the shapes of the banks' matrices, and notes those that are left out."""
        if all(getattr(shape, name) for shape in contract.shapes for name in shape.left_to_the_bank):
            self.store.note(self.run, ["A contract that leaves out no N or K takes no shapes from the bank."])
            return []
        found: dict[str, Case] = {}
        unfit, vast = [], []
        shapes = sorted({shape for bank in self.banks for shape in bank.model.matrix_shapes})
        for n, k in shapes:
            if not (cases := at_sides(contract, n, k, self.options.seed)):
                unfit.append(f"{n}x{k}")
            elif n * k > _MOST_UNLESS_LARGE and not self.options.large:
                vast.append(f"{n}x{k}")
            else:
                found |= {case.id: case for case in cases}
        notes = [f"{contract.name} does not take the bank's shapes {', '.join(unfit)}."] * bool(unfit)
        notes += [f"The bank's shapes {', '.join(vast)} run only with large = true."] * bool(vast)
        self.store.note(self.run, notes)
        return list(found.values())

    def _retries(self, contract: Contract, pair: Pair) -> Iterator[PlannedCase]:
        banks, lost = {bank.name: bank for bank in self.banks}, 0
        for failure in self._uncovered(contract, pair):
            case, name = find(contract, failure.id), failure.bank
            if case is None or (name and name not in banks):
                lost += not failure.dismissed
                continue
            unit = unit_of(contract, case, banks[name]) if name else None
            yield PlannedCase(pair.number, failure.id, name, unit, case.stand_in, retry=True)
        if lost:
            what = f"{counted(lost, 'earlier failure')} of {pair.kernel} on {pair.contract}"
            self.store.note(self.run, [f"This run cannot retry {what}: it lacks the bank, shape or probe."])

    def _uncovered(self, contract: Contract, pair: Pair) -> Iterator[failures.Retry]:
        """Gives the open failures, but for those that were known when they last ran, and still would be."""
        blank = self.store.blank_result(self.run, pair)
        for failure in failures.retries(self.store, self.run, pair):
            last = failure.known and replace(failure.known, id=failure.id)
            if not (last and is_still_known(blank, last, contract, self._known)):
                yield failure

    def _bank_cases(self, contract: Contract, pair: Pair) -> Iterator[PlannedCase]:
        scope = scope_of(contract, self.store.blank_result(self.run, pair))
        # The shapes take turns, and one that is out of scope would use up turns of the budget.
        shapes = tuple(each for each in contract.shapes if scope.includes(Case("bank", each, 0), False))
        contract = replace(contract, shapes=shapes or contract.shapes)
        for bank in self.banks:
            wanted = self.options.cases or contract.cases
            if self.timed and self.options.cases:
                wanted = min(wanted - history.bank_cases(self.store, pair, bank.name), _ROUND)
            elif self.timed:
                wanted = _ROUND
            if wanted <= 0:
                continue
            visits = history.visits(self.store, pair, bank.name)
            rotation = Rotation(contract, bank, self.options.seed, visits)
            for stand_in, most in ((False, wanted), (True, min(wanted, STAND_IN_BANK_CASES))):
                for case, unit in islice(rotation.cases(stand_in), most):
                    if unit and (bank.name, unit.family) not in self._listed:
                        self._listed.add((bank.name, unit.family))
                        self.store.add_units(self.run, bank.name, inventory(bank, unit.family))
                    yield PlannedCase(pair.number, case.id, bank.name, unit, stand_in)
