"""For each contract, which layers and ranks of a bank have run, and with what error when they last did."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair, Run

_MOST_ROWS = 24
_FAMILIES = """
    SELECT DISTINCT units.bank, banks.name, family
    FROM cases JOIN units ON units.number = unit JOIN banks ON banks.number = units.bank WHERE result = ?"""
_NEWEST_FIRST = """
    SELECT run, unit, verdict != 'pass', cases.known, stand_in, rrmse, quantization_rrmse
    FROM results JOIN cases ON cases.result = results.number
    WHERE track = ? AND run <= ? AND cases.bank = ? AND unit IS NOT NULL
        AND verdict != 'skipped'
    ORDER BY run DESC"""
Place = tuple[int | None, str]  # a layer, and a rank or part of it


@dataclass
class Cell:
    units: int = 0
    passed_over: int = 0  # of those, the ones that no case can draw
    covered: int = 0
    last: int = 0  # the number of the latest run here
    failed: bool = False
    known: bool = False
    errors: dict[str, float] = field(default_factory=dict)  # the worst RRMSE of each kind


@dataclass
class LayerMap:
    contract: str
    bank: str
    family: str
    cells: dict[Place, Cell]
    now: int = 0  # units in the reported run
    stand_ins: bool = False

    @property
    def units(self) -> int:
        return sum(cell.units for cell in self.cells.values())

    @property
    def covered(self) -> int:
        return sum(cell.covered for cell in self.cells.values())

    @property
    def passed_over(self) -> int:
        return sum(cell.passed_over for cell in self.cells.values())

    @property
    def failed(self) -> list[Place]:
        return [place for place, cell in self.cells.items() if cell.failed]

    @property
    def kind(self) -> str:
        """Gives the kind of error to show. An exact operation has none of its own, so shows the format's."""
        kinds = {kind for cell in self.cells.values() for kind, value in cell.errors.items() if value}
        return "quantization" if kinds == {"quantization"} else "implementation"


class _Family(NamedTuple):
    bank: int
    bank_name: str
    name: str


def read_maps(reader: Reader, run: Run, pairs: list[Pair]) -> list[LayerMap]:
    groups: dict[tuple[str, _Family], list[Pair]] = {}
    for pair in pairs:
        for row in reader.query(_FAMILIES, pair.number):
            groups.setdefault((pair.contract, _Family(*row)), []).append(pair)
    places = {family: _places(reader, family) for family in {family for _, family in groups}}
    passed_over = dict(map(tuple, reader.query("SELECT unit, matrices FROM passed_over")))
    sizes = {family: _cells(its, passed_over) for family, its in places.items()}
    drawn = {
        family: {u: at for u, at in its.items() if u not in passed_over} for family, its in places.items()
    }
    maps = []
    for (contract, family), its in groups.items():
        cells = {place: Cell(cell.units, cell.passed_over) for place, cell in sizes[family].items()}
        maps.append(LayerMap(contract, family.bank_name, family.name, cells))
        _fill(reader, run, maps[-1], its, family.bank, drawn[family])
    return [each for each in maps if each.cells]


def passed_over_notes(maps: list[LayerMap]) -> list[str]:
    notes = {
        f"Of {each.bank}, {each.passed_over:,} of {each.units:,} "
        f"{'matrices' if each.family == 'matrix' else 'attention layers'} are passed over, as integer "
        "weights and stacked experts that are not FP4 are. They stay uncovered."
        for each in maps
        if each.passed_over
    }
    return sorted(notes)


def _cells(places: dict[int, Place], passed_over: dict[int, int]) -> dict[Place, Cell]:
    cells: dict[Place, Cell] = {}
    for unit, place in places.items():
        cell = cells.setdefault(place, Cell())
        cell.units += passed_over.get(unit, 1)
        cell.passed_over += passed_over.get(unit, 0)
    return cells


def _places(reader: Reader, family: _Family) -> dict[int, Place]:
    """Gives each unit's cell. In a layer of many parts, those that differ only in a number share one."""
    sql = "SELECT number, layer, part FROM units WHERE bank = ? AND family = ? ORDER BY layer, rank, number"
    units = reader.query(sql, family.bank, family.name).fetchall()
    rows = {part: part for _, _, part in units}
    if len(rows) > _MOST_ROWS:
        rows = {part: re.sub(r"(?<![^. ])\d+(?![^.])", "*", part) for part in rows}
    common = dict(Counter(rows[part] for _, _, part in units).most_common(_MOST_ROWS))
    return {
        number: (layer, rows[part] if rows[part] in common else "others") for number, layer, part in units
    }


def _fill(
    reader: Reader, run: Run, layers: LayerMap, pairs: list[Pair], bank: int, places: dict[int, Place]
) -> None:
    """Fills the cells from each kernel's latest run on each unit."""
    covered, now = set[int](), set[int]()
    for pair in pairs:
        latest: dict[int, int] = {}
        oldest = run.number
        rows = reader.query(_NEWEST_FIRST, pair.track, run.number, bank)
        for number, unit, failed, known, stand_in, implementation, quantization in rows:
            if number < oldest and len(latest) == len(places):
                break
            oldest = number
            if unit not in places or latest.setdefault(unit, number) != number:
                continue
            cell = layers.cells[places[unit]]
            cell.last = max(cell.last, number)
            cell.failed |= bool(failed and not known)
            cell.known |= bool(known)
            layers.stand_ins |= bool(stand_in)
            for kind, value in (("implementation", implementation), ("quantization", quantization)):
                if value is not None and value >= cell.errors.get(kind, 0):
                    cell.errors[kind] = value
        covered |= latest.keys()
        now |= {unit for unit, number in latest.items() if number == run.number}
    for unit in covered:
        layers.cells[places[unit]].covered += 1
    layers.now = len(now)
