"""Writing runs. Each method is one transaction, or part of the caller's."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kernelproof._model.environment import Environment
from kernelproof._model.result import CaseResult, badness
from kernelproof.fixtures._units import Unit

from . import database
from .reader import Reader
from .records import BankRecord, EndedCase, Pair, PlannedCase, Run

_COUNTS = {"pass": "passed", "fail": "failed", "error": "errors", "skipped": "skipped"}
_PLAIN = (
    "contract",
    "kernel",
    "contract_source",
    "kernel_source",
    "contract_place",
    "kernel_place",
    "contract_hash",
    "reason",
)
_BANK_OF_RUN = "SELECT number FROM run_banks JOIN banks ON number = bank WHERE run = ? AND name = ?"


class Writer(Reader):
    def transaction(self) -> AbstractContextManager[None]:
        return database.transaction(self.connection)

    def begin(self, run: Run, banks: list[BankRecord], pairs: list[Pair]) -> Run:
        with self.transaction():
            encoded = {key: json.dumps(getattr(run, key)) for key in ("settings", "named", "notices")}
            number = self._insert(
                "runs", id=run.id, campaign=run.campaign, command=run.command, started=_now(), **encoded
            )
            for bank in banks:
                self._insert("banks", "OR IGNORE", **asdict(bank))
                sql = "INSERT INTO run_banks SELECT ?, number FROM banks WHERE name = ? AND fingerprint = ?"
                self.query(sql, number, bank.name, bank.fingerprint)
            for pair, track in zip(pairs, self._tracks(pairs), strict=True):
                self._insert(
                    "results",
                    run=number,
                    track=track,
                    kernel_hashes=json.dumps(pair.kernel_hashes),
                    environment=self._environment(pair.environment),
                    **{key: getattr(pair, key) for key in _PLAIN},
                )
            return self.run(run.id)

    def add_units(self, run: Run, bank: str, units: Iterable[Unit]) -> None:
        with self.transaction():
            number = self.query(_BANK_OF_RUN, run.number, bank).fetchone()[0]
            for unit in units:
                row = self._unit(number, unit)
                if unit.passed_over:
                    self._insert("passed_over", "OR REPLACE", unit=row, matrices=unit.passed_over)

    def plan(self, run: Run, cases: Iterable[PlannedCase]) -> None:
        """Adds to the end of the run's plan."""
        with self.transaction():
            for case in cases:
                bank = case.bank and self.query(_BANK_OF_RUN, run.number, case.bank).fetchone()[0]
                unit = self._unit(bank, case.unit) if bank and case.unit else None
                flags = {"stand_in": case.stand_in, "retry": case.retry}
                self._insert("cases", result=case.result, id=case.id, bank=bank, unit=unit, **flags)
                self.query("UPDATE results SET pending = pending + 1 WHERE number = ?", case.result)

    def save(self, run: Run, ended: Iterable[EndedCase], seconds: float = 0.0) -> None:
        """Saves these cases, and adds `seconds` to the run's. One that has already ended stays as it is."""
        with self.transaction():
            for each in ended:
                self._save(each)
            self.query("UPDATE runs SET seconds = seconds + ? WHERE number = ?", seconds, run.number)

    def conclude(self, pair: Pair, reason: str | None, diagnosis: str | None, void: bool = False) -> None:
        """Saves a result's reason and diagnosis. `void` turns all its cases into skips for that reason."""
        with self.transaction():
            sql = "UPDATE results SET reason = ?, diagnosis = ? WHERE number = ?"
            self.query(sql, reason, diagnosis, pair.number)
            if not void:
                return
            numbers = self.query("SELECT number FROM cases WHERE result = ? ORDER BY number", pair.number)
            for (number,), case in zip(numbers.fetchall(), list(self.cases(pair)), strict=True):
                skip = CaseResult(case.id, "skipped", case.source, reason=reason)
                self._set_verdict(number, skip)
                self.query("UPDATE details SET content = ? WHERE number = ?", _encode(skip), number)
            self.query("DELETE FROM figures WHERE result = ?", pair.number)
            self.query(
                "UPDATE results SET skipped = skipped + passed + failed + errors, "
                "passed = 0, failed = 0, errors = 0, known = 0, interpreted = 0 WHERE number = ?",
                pair.number,
            )

    def note(self, run: Run, notices: Iterable[str]) -> None:
        with self.transaction():
            merged = list(dict.fromkeys([*self.run(run.id).notices, *notices]))
            self.query("UPDATE runs SET notices = ? WHERE number = ?", json.dumps(merged), run.number)

    def add_to_footprint(self, run: Run, kernel: str, entries: dict[str, str]) -> None:
        """Adds to what a kernel has loaded. A key that is there already gets the new value."""
        with self.transaction():
            for key, value in entries.items():
                self._insert("files", "OR IGNORE", key=key, value=value)
                self.query(
                    "DELETE FROM footprints WHERE run = ? AND kernel = ? "
                    "AND file IN (SELECT number FROM files WHERE key = ?)",
                    *(run.number, kernel, key),
                )
                sql = "INSERT INTO footprints SELECT ?, ?, number FROM files WHERE key = ? AND value = ?"
                self.query(sql, run.number, kernel, key, value)

    def dismiss(self, failures: Iterable[int], reason: str) -> None:
        with self.transaction():
            for number in failures:
                self._insert("dismissals", "OR IGNORE", failure=number, reason=reason, time=_now())

    def finish(self, run: Run) -> Run:
        with self.transaction():
            assert not any(pair.pending for pair in self.pairs(run))
            self.query("UPDATE runs SET ended = ? WHERE number = ?", _now(), run.number)
            return self.run(run.id)

    def _tracks(self, pairs: list[Pair]) -> list[int]:
        """Gives each pair the track of the latest result of its files, or else of its names, or a new one."""
        tracks: dict[int, int] = {}
        places, names = ("contract_place", "kernel_place"), ("contract", "kernel")
        for columns in (places + names, places, names):
            alike = " AND ".join(f"{column} = ?" for column in columns)
            sql = f"SELECT track FROM results WHERE {alike} ORDER BY number DESC LIMIT 1"
            for i, pair in enumerate(pairs):
                row = self.query(sql, *(getattr(pair, column) for column in columns)).fetchone()
                if row and row[0] not in tracks.values():
                    tracks.setdefault(i, row[0])
        unused = itertools.count(self.query("SELECT ifnull(max(track), 0) + 1 FROM results").fetchone()[0])
        return [tracks.get(i) or next(unused) for i in range(len(pairs))]

    def _save(self, ended: EndedCase) -> None:
        planned, case = ended.planned, ended.case
        is_pending = "SELECT 1 FROM cases WHERE number = ? AND verdict IS NULL"
        if not self.query(is_pending, planned.number).fetchone():
            return
        self.query("UPDATE results SET pending = pending - 1 WHERE number = ?", planned.result)
        if case is None:
            self.query("DELETE FROM cases WHERE number = ?", planned.number)
            return
        self._set_verdict(planned.number, case)
        self._insert(
            "details",
            number=planned.number,
            environment=self._environment(ended.environment),
            content=_encode(case),
            trace=json.dumps(ended.trace),
        )
        count = _COUNTS[case.verdict]
        self.query(
            f"UPDATE results SET {count} = {count} + 1, known = known + ?, interpreted = interpreted + ? "
            "WHERE number = ?",
            case.known,
            case.interpreted and case.verdict != "skipped",
            planned.result,
        )
        if case.source != "probe":
            self._keep_worst(ended, case)

    def _set_verdict(self, number: int, case: CaseResult) -> None:
        sql = "UPDATE cases SET verdict = ?, known = ?, rrmse = ?, quantization_rrmse = ? WHERE number = ?"
        errors = case.implementation.get("rrmse"), case.quantization.get("rrmse")
        self.query(sql, case.verdict, case.known, *errors, number)

    def _keep_worst(self, ended: EndedCase, case: CaseResult) -> None:
        scope = {
            "result": ended.planned.result,
            "dtype": ended.dtype or "",
            "stand_in": ended.planned.stand_in,
        }
        sql = "SELECT kind, name, value FROM figures WHERE result = ? AND dtype = ? AND stand_in = ?"
        worst = {(k, n): math.nan if v is None else v for k, n, v in self.query(sql, *scope.values())}
        for kind in ("implementation", "quantization", "envelope"):
            for name, value in getattr(case, kind).items():
                if (kind, name) not in worst or badness(name, value) > badness(name, worst[kind, name]):
                    figure = {"kind": kind, "name": name, "value": value, "worst": ended.planned.number}
                    bound = ended.limits.get(kind, {}).get(name)
                    self._insert("figures", "OR REPLACE", bound=bound, **figure, **scope)

    def _unit(self, bank: int, unit: Unit) -> int:
        columns = {key: value for key, value in vars(unit).items() if key != "passed_over"}
        self._insert("units", "OR IGNORE", bank=bank, **columns)
        sql = "SELECT number FROM units WHERE bank = ? AND family = ? AND name = ?"
        return int(self.query(sql, bank, unit.family, unit.name).fetchone()[0])

    def _environment(self, environment: Environment | None) -> int | None:
        if environment is None:
            return None
        content = json.dumps(vars(environment))
        found = self.query("SELECT number FROM environments WHERE content = ?", content).fetchone()
        return found[0] if found else self._insert("environments", content=content)

    def _insert(self, table: str, conflict: str = "", /, **row: Any) -> int | None:
        sql = f"INSERT {conflict} INTO {table} ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        return self.query(sql, *row.values()).lastrowid


@contextmanager
def open_writer(path: Path) -> Iterator[Writer]:
    with database.writing(path) as connection:
        yield Writer(connection, path)


def _encode(case: CaseResult) -> str:
    return json.dumps(case, default=vars, separators=(",", ":"))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
