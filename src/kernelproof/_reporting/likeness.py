"""Cases of different runs that can be compared: the same probe, or the same weights at the same shape."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair

_DRAW = re.compile(r"^bank-\d+|-seed\d+$")
_CASES = """
    SELECT banks.name, units.name, cases.id, verdict, cases.known, rrmse, quantization_rrmse
    FROM results JOIN cases ON cases.result = results.number
        LEFT JOIN units ON units.number = unit LEFT JOIN banks ON banks.number = cases.bank
    WHERE contract = ? AND kernel = ? AND verdict != 'skipped' AND run IN (SELECT value FROM json_each(?))"""
_RUNS_FOR_PROBES = 3  # they are in every run


class Sample(NamedTuple):
    bank: str | None  # None for a probe
    unit: str | None
    id: str
    verdict: str
    known: bool
    implementation: float | None
    quantization: float | None

    @property
    def likeness(self) -> tuple[str | None, str | None, str]:
        return self.bank, self.unit, _DRAW.sub("", self.id)

    @property
    def failed(self) -> bool:
        return self.verdict != "pass" and not self.known


def samples(reader: Reader, pair: Pair, runs: Iterable[int]) -> list[Sample]:
    """The cases that ran, oldest first."""
    return _select(reader, pair, runs, "")


def matched(reader: Reader, pair: Pair, cases: list[Sample], runs: list[int]) -> list[tuple[Sample, Sample]]:
    """Each case that has its like in these runs, with the very same case or else the latest such."""
    units = json.dumps(sorted({case.unit for case in cases if case.unit}))
    found = _select(reader, pair, runs[-_RUNS_FOR_PROBES:], "AND unit IS NULL")
    found += _select(reader, pair, runs, "AND units.name IN (SELECT value FROM json_each(?))", units)
    same = {(case.bank, case.unit, case.id): case for case in found}
    alike = {case.likeness: case for case in found}
    pairs = [(case, same.get((case.bank, case.unit, case.id)) or alike.get(case.likeness)) for case in cases]
    return [(now, then) for now, then in pairs if then]


def _select(reader: Reader, pair: Pair, runs: Iterable[int], condition: str, *values: str) -> list[Sample]:
    sql = f"{_CASES} {condition} ORDER BY run, cases.number"
    rows = reader.query(sql, pair.contract, pair.kernel, json.dumps(list(runs)), *values)
    return list(map(Sample._make, rows))
