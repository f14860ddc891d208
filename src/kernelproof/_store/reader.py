"""The reads that campaigns and reports share. Other queries go through `Reader.query`."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelproof._errors import InputError
from kernelproof._model.result import CaseResult, Result

from . import database
from .records import BankRecord, Pair, Run, case_from, environment_from


class Reader:
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self.connection, self.path = connection, path

    def query(self, sql: str, *values: Any) -> sqlite3.Cursor:
        """Runs a statement. Text that is not Unicode, such as some file names, is stored with escapes."""
        safe = [v.encode(errors="backslashreplace").decode() if isinstance(v, str) else v for v in values]
        return self.connection.execute(sql, safe)

    def runs(self) -> list[Run]:
        """Gives every run, the oldest first."""
        return [_run(row) for row in self.query("SELECT * FROM runs ORDER BY number")]

    def find(self, run_id: str) -> Run | None:
        row = self.query("SELECT * FROM runs WHERE id = ?", run_id).fetchone()
        return _run(row) if row else None

    def run(self, run_id: str | None) -> Run:
        """Gives the run that is named, or else the one that began last."""
        if run_id is not None and (run := self.find(run_id)):
            return run
        if not (runs := self.runs()):
            raise InputError(f"the store {self.path} holds no run")
        if run_id is None:
            return runs[-1]
        latest = ", ".join(each.id for each in reversed(runs[-5:]))
        hint = f"the latest are {latest}" if runs[1:] else f"its only one is {latest}"
        raise InputError(f"the store {self.path} has no run {run_id!r}; {hint}")

    def banks(self, run: Run) -> list[BankRecord]:
        rows = self.query(
            "SELECT name, origin, fingerprint FROM run_banks JOIN banks ON number = bank WHERE run = ? "
            "ORDER BY run_banks.rowid",
            run.number,
        )
        return [BankRecord(*row) for row in rows]

    def pairs(self, run: Run) -> list[Pair]:
        rows = self.query(
            "SELECT results.*, content FROM results LEFT JOIN environments e ON e.number = environment "
            "WHERE run = ? ORDER BY results.number",
            run.number,
        )
        return [_pair(dict(row)) for row in rows]

    def footprint(self, run: Run, kernel: str) -> dict[str, str]:
        sql = "SELECT key, value FROM footprints JOIN files ON number = file WHERE run = ? AND kernel = ?"
        return dict(map(tuple, self.query(sql, run.number, kernel)))

    def cases(self, pair: Pair) -> Iterator[CaseResult]:
        """Yields the cases that have ended, in the order of the plan."""
        sql = "SELECT content FROM cases JOIN details USING (number) WHERE result = ? ORDER BY number"
        return (case_from(content) for (content,) in self.query(sql, pair.number))

    def emulated_cases(self, pair: Pair) -> Iterator[CaseResult]:
        """Gives those whose machine code ran in the emulator, without decoding the others."""
        sql = "SELECT content FROM cases JOIN details USING (number) WHERE result = ? AND instr(content, ?)"
        return (case_from(content) for (content,) in self.query(sql, pair.number, '"emulated":"'))

    def result(self, run: Run, pair: Pair, cases: list[CaseResult] | None = None) -> Result:
        """Gives a result as `check` does, with all the cases that have ended unless others are given."""
        origins = ", ".join(bank.origin for bank in self.banks(run))
        result = Result(pair.contract, pair.kernel, pair.contract_hash, origins, run.settings.get("seed", 0))
        result.environment, result.reason, result.diagnosis = pair.environment, pair.reason, pair.diagnosis
        result.cases = list(self.cases(pair)) if cases is None else cases
        if result.environment and result.emulated:
            result.environment = result.environment.emulating(result.emulated)
        return result

    def blank_result(self, run: Run, pair: Pair) -> Result:
        """Gives a result with no cases, and with its kernel named as the run loop knows it."""
        return replace(self.result(run, pair, []), kernel=pair.kernel_source)


@contextmanager
def open_reader(path: Path) -> Iterator[Reader]:
    with database.reading(path) as connection:
        yield Reader(connection, path)


def _run(row: sqlite3.Row) -> Run:
    return Run(**dict(row) | {key: json.loads(row[key]) for key in ("settings", "named", "notices")})


def _pair(row: dict[str, Any]) -> Pair:
    del row["run"]
    row["environment"] = environment_from(row.pop("content"))
    return Pair(**row | {"kernel_hashes": json.loads(row["kernel_hashes"])})
