"""Cases of different runs that can be compared: the same probe, or the same weights at the same shape."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from kernelproof._model.result import FAILING
from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair

_DRAW = re.compile(r"^bank-\d+|-seed\d+$")
_CASES = """
    SELECT banks.name, units.name, cases.id, verdict, cases.known, rrmse, quantization_rrmse
    FROM results JOIN cases ON cases.result = results.number
        LEFT JOIN units ON units.number = unit LEFT JOIN banks ON banks.number = cases.bank
    WHERE track = ? AND verdict IS NOT NULL AND run IN (SELECT value FROM json_each(?))"""
_RELATED = """
    AND (units.name IN (SELECT value FROM json_each(?)) OR cases.id IN (SELECT value FROM json_each(?))
        OR (unit IS NULL AND run >= ?))"""
_RUNS_AT_A_TIME = 12
_RUNS_OF_ANY_SEED = 3  # further back, a probe is sought by its whole id


class StoredCase(NamedTuple):
    bank: str | None  # None for a probe
    unit: str | None
    id: str
    verdict: str
    known: bool
    implementation: float | None
    quantization: float | None

    @property
    def match_key(self) -> tuple[str | None, str | None, str]:
        return self.bank, self.unit, _DRAW.sub("", self.id)

    @property
    def failed(self) -> bool:
        return self.verdict in FAILING and not self.known


def samples(reader: Reader, pair: Pair, runs: Iterable[int]) -> list[StoredCase]:
    """Gives the cases that have ended, oldest first."""
    return _select(reader, pair, runs, "")


def matched(
    reader: Reader, pair: Pair, cases: list[StoredCase], runs: list[int]
) -> list[tuple[StoredCase, StoredCase]]:
    """Pairs each case with the latest comparable case of these runs, where there is one."""
    pairs: dict[StoredCase, StoredCase] = {}
    for end in range(len(runs), 0, -_RUNS_AT_A_TIME):
        if not (left := [case for case in cases if case not in pairs]):
            break
        units = json.dumps([case.unit for case in left if case.unit])
        ids = json.dumps([case.id for case in left if not case.unit])
        some = runs[max(end - _RUNS_AT_A_TIME, 0) : end]
        found = _select(reader, pair, some, _RELATED, units, ids, runs[-_RUNS_OF_ANY_SEED:][0])
        same = {(case.bank, case.unit, case.id): case for case in found}
        alike = {case.match_key: case for case in found}
        for case in left:
            if then := same.get((case.bank, case.unit, case.id)) or alike.get(case.match_key):
                pairs[case] = then
    return list(pairs.items())


def _select(
    reader: Reader, pair: Pair, runs: Iterable[int], condition: str, *values: object
) -> list[StoredCase]:
    sql = f"{_CASES} {condition} ORDER BY run, cases.number"
    rows = reader.query(sql, pair.track, json.dumps(list(runs)), *values)
    return list(map(StoredCase._make, rows))
