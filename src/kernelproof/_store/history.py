"""What earlier cases mean for the next plan, and where an unfinished run stands."""

import json
from dataclasses import dataclass
from typing import Any

from .reader import Reader
from .records import Pair, PlannedCase, Run

_OF_PAIR = "FROM results r JOIN cases c ON c.result = r.number"


@dataclass(frozen=True)
class Visits:
    """When and how often cases have drawn on one unit of a bank. Runs are numbers, and 0 is never."""

    ran: int = 0  # the last run in which a case on it was not skipped
    tried: int = 0
    count: int = 0


def visits(store: Reader, pair: Pair, bank: str) -> dict[tuple[bool, str | None, str], Visits]:
    """Gives a bank's visits by stand-in, family and unit. A bank is known by name, whatever it holds."""
    rows = store.query(
        "SELECT stand_in, family, ifnull(u.name, ''), "
        "max(iif(verdict = 'skipped', 0, run)), max(run), count(*) "
        f"{_OF_PAIR} JOIN banks b ON b.number = c.bank LEFT JOIN units u ON u.number = unit "
        "WHERE track = ? AND b.name = ? AND verdict NOTNULL AND NOT retry GROUP BY 1, 2, 3",
        pair.track,
        bank,
    )
    return {(bool(row[0]), row[1], row[2]): Visits(*row[3:]) for row in rows}


def last_runs(store: Reader) -> dict[str, int]:
    """Gives, for each contract's name, the number of the last run that planned it and came to an end."""
    sql = (
        "SELECT contract, max(run) FROM results JOIN runs ON runs.number = run WHERE ended NOTNULL GROUP BY 1"
    )
    return dict(map(tuple, store.query(sql)))


def passed(store: Reader, pair: Pair) -> list[tuple[str, str | None]]:
    """Gives the id and bank of each case of this result that passed, in the order of the plan."""
    sql = (
        "SELECT id, b.name FROM cases c LEFT JOIN banks b ON b.number = bank "
        "WHERE result = ? AND verdict = 'pass' ORDER BY c.number"
    )
    return [(case, bank) for case, bank in store.query(sql, pair.number)]


def bank_cases(store: Reader, pair: Pair, bank: str) -> int:
    """Counts the bank cases that have been planned for a result, against its budget."""
    sql = (
        "SELECT count(*) FROM cases JOIN banks b ON b.number = bank "
        "WHERE result = ? AND name = ? AND NOT stand_in AND NOT retry"
    )
    return int(store.query(sql, pair.number, bank).fetchone()[0])


def first_bank_cases(store: Reader, pair: Pair, count: int) -> set[int]:
    """Gives the numbers of a result's first fresh cases on each bank, at the contract's own shapes."""
    sql = (
        "SELECT number FROM (SELECT number, row_number() OVER (PARTITION BY bank ORDER BY number) AS turn "
        "FROM cases WHERE result = ? AND bank NOTNULL AND NOT stand_in AND NOT retry) WHERE turn <= ?"
    )
    return {number for (number,) in store.query(sql, pair.number, count)}


def pending(store: Reader, run: Run, after: int, most: int) -> list[PlannedCase]:
    """Gives the next cases that have not ended."""
    rows = store.query(
        "SELECT result, c.id, b.name, stand_in, retry, c.number FROM cases c INDEXED BY cases_pending "
        "JOIN results r ON r.number = result LEFT JOIN banks b ON b.number = bank "
        "WHERE verdict IS NULL AND c.number > ? AND run = ? ORDER BY c.number LIMIT ?",
        after,
        run.number,
        most,
    )
    return [PlannedCase(r[0], r[1], r[2], None, bool(r[3]), bool(r[4]), r[5]) for r in rows]


def owes_probes(store: Reader, run: Run) -> bool:
    """Says whether a probe or an earlier failure is still to run."""
    sql = f"SELECT 1 {_OF_PAIR} WHERE run = ? AND verdict IS NULL AND (bank IS NULL OR retry)"
    return store.query(sql, run.number).fetchone() is not None


def last_trace(store: Reader, pair: Pair) -> dict[str, Any]:
    """Gives the state that a pair's last cases left. It is stored only with a case that changed it."""
    sql = (
        "SELECT trace FROM cases JOIN details USING (number) WHERE result = ? AND trace != '{}' "
        "ORDER BY number DESC LIMIT 1"
    )
    row = store.query(sql, pair.number).fetchone()
    return dict(json.loads(row[0])) if row else {}
