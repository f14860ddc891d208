"""A result's worst figures, run after run."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelproof._model.result import LESS_IS_WORSE
from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair, Run

from .text import figure

_NAMES = {
    "rrmse": "RRMSE",
    "nmse": "NMSE",
    "snr_db": "SNR",
    "weight_rrmse": "weight RRMSE",
    "code_distance": "code distance",
    "tolerance_ratio": "tolerance ratio",
}
_POINTS = """
    SELECT kind, name, dtype, stand_in, run, value, bound, status IN ('fail', 'error')
    FROM results JOIN figures ON figures.result = results.number
    WHERE track = ? AND run BETWEEN ? AND ? AND kind != 'envelope'
        AND (bound IS NOT NULL OR name = 'rrmse')
    ORDER BY run"""


class Point(NamedTuple):
    run: int
    value: float
    bound: float | None
    failed: bool  # whether the result failed, by this figure or otherwise


@dataclass
class Series:
    """One figure of one result. Its last point is of the run that is reported."""

    kind: str
    name: str
    dtype: str
    stand_in: bool
    points: list[Point] = field(default_factory=list)
    warned: bool = False

    @property
    def now(self) -> Point:
        return self.points[-1]

    @property
    def label(self) -> str:
        scope = ", ".join(filter(None, (self.dtype, "stand-in" if self.stand_in else "")))
        return _NAMES.get(self.name, self.name) + (f" ({scope})" if scope else "")

    @property
    def limit(self) -> str:
        if self.now.bound is None:
            return "no limit"
        return f"{'at least' if self.name in LESS_IS_WORSE else 'limit'} {self.show(self.now.bound)}"

    @property
    def used(self) -> float:
        """Gives the share of its limit that the figure takes in the reported run."""
        return 0.0 if self.now.bound is None else self.share(self.now.value)

    def show(self, value: float) -> str:
        return figure(self.name, value)

    def share(self, value: float) -> float:
        """Gives a value as a share of today's limit, where 0 is exact. With no limit, it gives the error."""
        error = _error(self.name, value)
        if self.now.bound is None:
            return error
        allowed = _error(self.name, self.now.bound)
        return error / allowed if 0 < allowed < math.inf else 0.0 if error <= allowed else math.inf


def read_series(reader: Reader, pair: Pair, history: list[Run]) -> list[Series]:
    """Reads the history of each figure that has a limit, and of the RRMSEs."""
    wanted, last = {run.number for run in history}, history[-1].number
    found: dict[tuple[str, str, str, bool], list[Point]] = {}
    rows = reader.query(_POINTS, pair.track, history[0].number, last)
    for kind, name, dtype, stand_in, run, value, bound, failed in rows:
        if run in wanted:
            point = Point(run, math.nan if value is None else value, bound, failed)
            found.setdefault((kind, name, dtype, stand_in), []).append(point)
    return [Series(*key, points) for key, points in found.items() if points[-1].run == last]


def leading(series: list[Series], kind: str) -> Series | None:
    """Gives the series that is warned of, or else the nearest its limit. RRMSE wins a near tie with SNR."""

    def priority(each: Series) -> tuple[bool, bool, bool, float, bool, float]:
        plain = each.name.endswith("rrmse")
        nearness = each.used * (1.05 if plain else 1)
        limited = each.now.bound is not None
        return each.warned, limited, each.used > 1, nearness, plain, each.share(each.now.value)

    return max((each for each in series if each.kind == kind), key=priority, default=None)


def _error(name: str, value: float) -> float:
    """Gives a figure as an error that grows from zero, as RRMSE does."""
    if math.isnan(value):
        return math.inf
    if name == "cosine":
        return math.sqrt(2 * max(1 - value, 0))
    return 10 ** min(-value / 20, 300) if name == "snr_db" else value
