"""Which failures of earlier runs are still open, and what settles one.

Every later try of a failure is marked as a retry, so the index `cases_troubled` holds all that can settle it.
"""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelproof._model.environment import AUTO, EMULATED
from kernelproof._model.result import CaseResult

from .reader import Reader
from .records import BankRecord, Pair, Run, case_from

_FAILED_OR_RETRIED = """
    SELECT c.number, c.id, verdict, c.known, runs.id AS run, runs.number AS run_number, campaign,
        settings, track, contract, kernel, contract_place, kernel_place, b.name, b.origin, b.fingerprint,
        e.content AS environment, d.content, dismissals.reason AS dismissed
    FROM runs JOIN results r ON r.run = runs.number
        CROSS JOIN cases c INDEXED BY cases_troubled ON c.result = r.number
        JOIN details d ON d.number = c.number
        LEFT JOIN environments e ON e.number = ifnull(d.environment, r.environment)
        LEFT JOIN banks b ON b.number = c.bank LEFT JOIN dismissals ON failure = c.number
    WHERE (retry OR verdict IN ('fail', 'error')) AND verdict != 'skipped' AND {}
    ORDER BY c.number"""
_INTERPRETER = "Triton's interpreter"


class StoredFailure(NamedTuple):
    """A case's latest failure or error by one set of files, on one bank and one kind of device."""

    number: int
    id: str
    run: str
    run_number: int
    track: int
    contract: str
    kernel: str
    places: tuple[str, str]
    bank: BankRecord | None
    sites: tuple[str, ...]  # each way to name the kind of device that it ran on
    known: bool
    dismissed: str | None  # the reason


@dataclass(frozen=True)
class Retry:
    id: str
    bank: str | None  # its name in the run that is planned, if that run has it
    known: CaseResult | None  # how it last failed, if that was as is known
    dismissed: bool = False


def unsettled(store: Reader, campaign: str, last_run: int | None = None) -> list[StoredFailure]:
    """Gives a campaign's failures with no pass after them, dismissed or not, up to a run or until now."""
    still_open = _OpenFailures()
    for row in store.query(_FAILED_OR_RETRIED.format("(?1 IS NULL OR runs.number <= ?1)"), last_run):
        if row["verdict"] == "pass" or row["known"]:
            still_open.settle(_failure(row))
        elif row["campaign"] == campaign:
            still_open.add(_failure(row))
    return still_open.failures()


def retries(store: Reader, run: Run, pair: Pair) -> list[Retry]:
    """Gives the cases that this pair is to try again, whichever campaign they failed in.

    The same names may mean a moved checkout, another team's files or other weights. So a failure under them
    is tried here too, until it passes somewhere. One of these files and weights is tried until it is settled.
    """
    banks = store.banks(run)
    by_content = {bank.fingerprint: bank.name for bank in banks}
    own, others = _OpenFailures(), dict[tuple[str, str | None], StoredFailure]()

    def key(case: StoredFailure) -> tuple[str, str | None]:
        return case.id, by_content.get(case.bank.fingerprint, case.bank.name) if case.bank else None

    condition = "(contract = ? OR contract_place = ?) AND (kernel = ? OR kernel_place = ?)"
    names = pair.contract, pair.contract_place, pair.kernel, pair.kernel_place
    for row in store.query(_FAILED_OR_RETRIED.format(condition), *names):
        case = _failure(row)
        is_own = case.places == pair.places and (case.bank is None or case.bank.fingerprint in by_content)
        if row["verdict"] == "pass":
            others.pop(key(case), None)
            own.settle(case)
        elif is_own:
            own.add(case)
        else:
            others[key(case)] = case
    found = others | {key(case): case for case in sorted(own.failures(), key=lambda case: not case.known)}
    return [
        Retry(*name, _result(store, case) if case.known else None, bool(case.dismissed))
        for name, case in found.items()
    ]


class _OpenFailures:
    def __init__(self) -> None:
        self._open: dict[object, dict[tuple[str, ...], StoredFailure]] = {}  # by case, then by sites

    def add(self, failure: StoredFailure) -> None:
        self._open.setdefault(_identity(failure), {})[failure.sites] = failure

    def settle(self, passed: StoredFailure) -> None:
        """Closes a case's failures on this kind of device, and any in Triton's interpreter."""
        failures = self._open.get(_identity(passed), {})
        for sites in [each for each in failures if {_INTERPRETER, *passed.sites}.intersection(each)]:
            del failures[sites]

    def failures(self) -> list[StoredFailure]:
        return sorted(failure for each in self._open.values() for failure in each.values())


def _identity(case: StoredFailure) -> object:
    return case.places, case.id, case.bank and case.bank.fingerprint


def _sites(row: Any) -> tuple[str, ...]:
    """Names where a case ran. On a CPU the device asked for counts too, as a case may launch nothing."""
    environment, case = json.loads(row["environment"] or "{}"), json.loads(row["content"])
    device = environment.get("device", "cpu").partition(":")[0]
    if case.get("interpreted"):
        return (_INTERPRETER,)
    if device in EMULATED:
        return (f"emulated {device}",)
    if device != "cpu":
        return (environment.get("architecture") or f"the device {device}",)
    is_named = json.loads(row["settings"]).get("device") not in (None, AUTO)
    asked = "the device cpu" if is_named else "a machine with no GPU, by default"
    return (f"emulated {case['emulated']}", asked) if case.get("emulated") else (asked,)


def _failure(row: Any) -> StoredFailure:
    return StoredFailure(
        **{key: row[key] for key in ("number", "id", "run", "run_number", "track", "contract", "kernel")},
        places=(row["contract_place"], row["kernel_place"]),
        bank=BankRecord(row["name"], row["origin"], row["fingerprint"]) if row["name"] else None,
        sites=_sites(row),
        known=bool(row["known"]),
        dismissed=row["dismissed"],
    )


def _result(store: Reader, case: StoredFailure) -> CaseResult:
    return case_from(store.query("SELECT content FROM details WHERE number = ?", case.number).fetchone()[0])
