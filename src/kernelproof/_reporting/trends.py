"""Figures that jump, or drift toward their limit.

Each run takes other weights, so a run's worst figure moves by itself. It only raises a suspicion, which the
cases must then bear out: on the same weights as before, where there are enough of those.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median, median_low

from kernelproof._store.reader import Reader

from .history import Series
from .matching_cases import StoredCase, matched, samples
from .model import ReportEntry, RunChange
from .text import counted

_WINDOWS = (240, 120, 60, 30, 20, 14, 10, 8, 6)  # in runs
_TREND_P = 0.002  # six runs that each are worse than the last just reach it
_CASES_P = 0.005
_LEAST_MATCHES = 8
_LEAST_UNMOVED = 3
_LEAST_RISE = 0.05  # of the limit
_HORIZON = 30  # runs, or the window's length if that is more
_HORIZON_ON_OTHER_WEIGHTS = 10
_RECENT = 10
_FAR = 10.0  # limits; a failure's figure, which may be infinite, counts as no more in a trend
_SAME, _PROBES = "It rose on the same weights too.", "It rose on the probes too."
_BOTH = "It rose on the weights and probes that had run before too."
_OTHER = "These runs took other weights, which may be the cause."


@dataclass(frozen=True)
class TrendWatch:
    reader: Reader
    entry: ReportEntry
    earlier: int  # the number of the run that this one is compared with
    banks: dict[int, set[int]]  # of each run

    def warnings(self) -> Iterable[RunChange]:
        """Yields at most one warning for each kind of error, since its figures move together."""
        for kind in ("implementation", "quantization"):
            ours = [each for each in self.entry.series if each.kind == kind]
            ours.sort(key=lambda each: (each.name in ("cosine", "snr_db"), -each.used))
            for series in ours:
                if change := self._drift(series) or self._jump(series):
                    series.warned = True
                    yield change
                    break

    def _jump(self, series: Series) -> RunChange | None:
        before = [point for point in series.points if point.run <= self.earlier]
        if not before or not _has_jumped(series, before[-1].value):
            return None
        cause = self._cause(series, [series.now.run], [point.run for point in before], least_growth=1.05)
        if cause == _OTHER and not all(_has_jumped(series, point.value) for point in before[-_RECENT:]):
            return None
        values = f"from {series.show(before[-1].value)} to {series.show(series.now.value)}"
        return self._change("jump", series, f"went {values} ({series.limit}). {cause}") if cause else None

    def _drift(self, series: Series) -> RunChange | None:
        if series.now.bound is None:
            return None
        shares = [min(series.share(point.value), _FAR) for point in series.points[-_WINDOWS[0] :]]
        runs = [point.run for point in series.points]
        for size in sorted({min(size, len(shares)) for size in _WINDOWS}, reverse=True):
            if size < _WINDOWS[-1] or (left := runs_to_limit(shares[-size:])) is None:
                continue
            third = size // 3
            cause = self._cause(series, runs[-third:], runs[: len(runs) - size + third], least_growth=1.01)
            if cause and (cause != _OTHER or left <= _HORIZON_ON_OTHER_WEIGHTS):
                start, end = (series.show(series.points[i].value) for i in (-size, -1))
                when = f"at this rate it gets there in about {counted(max(round(left), 1), 'run')}"
                when = "it is past it now" if series.used > 1 else when
                text = f"went from {start} to {end} over {size} runs ({series.limit}); {when}. {cause}"
                return self._change("drift", series, text)
        return None

    def _cause(self, series: Series, late: list[int], early: list[int], least_growth: float) -> str | None:
        """Gives the evidence that the late runs' cases are worse than the early ones', or None."""
        same_bank = self.banks.get(late[-1]) == self.banks.get(early[-1])
        if series.kind == "quantization" and same_bank:
            return None  # it depends on the weights alone
        cases = samples(self.reader, self.entry.pair, late)
        pairs = matched(self.reader, self.entry.pair, cases, early)
        if series.dtype:  # a case's id names its dtype
            pairs = [(now, then) for now, then in pairs if series.dtype in now.id.split("-")] or pairs
        weights = _errors(series, [each for each in pairs if each[0].bank])
        probes = _errors(series, [each for each in pairs if not each[0].bank])
        # Probes with the very same errors as before, not all zero, speak for an unchanged kernel.
        unmoved = same_bank and len(probes) >= _LEAST_UNMOVED and all(now == then for now, then in probes)
        unmoved = unmoved and any(now for now, _ in probes)
        if _grew(weights, least_growth, _CASES_P / 25 if unmoved else _CASES_P):
            return _SAME
        if _grew(probes, least_growth, _CASES_P):
            return _PROBES
        if max(len(weights), len(probes)) < _LEAST_MATCHES and _grew(
            weights + probes, least_growth, _CASES_P
        ):
            return _BOTH
        if len(weights) >= _LEAST_MATCHES or unmoved:
            return None
        others = samples(self.reader, self.entry.pair, early[-_RECENT:])
        return _OTHER if _exceed(_values(series, cases), _values(series, others)) else None

    def _change(self, kind: str, series: Series, text: str) -> RunChange:
        return RunChange(kind, f"The worst {series.kind} {series.label} {text}", *self.entry.key)


def runs_to_limit(shares: list[float]) -> float | None:
    """Gives the runs until a steady rise reaches 1, if that is soon. A single step is no such rise."""
    third = len(shares) // 3
    first, middle, last = median(shares[:third]), median_low(shares[third:-third]), median(shares[-third:])
    horizon = max(_HORIZON, len(shares))
    if last - first < _LEAST_RISE or min(middle - first, last - middle) < (last - first) / 8:
        return None
    if last + 2 * horizon * (last - first) / (len(shares) - third) < 1 or shares[-1] < middle:
        return None
    from scipy import stats  # slow to import, and seldom needed

    if not stats.kendalltau(range(len(shares)), shares, alternative="greater").pvalue < _TREND_P:
        return None
    slope, intercept, *_ = stats.theilslopes(shares, method="joint")
    level = max(intercept + slope * (len(shares) - 1), last)
    left = max((1 - level) / slope, 0) if slope > 0 else math.inf
    return left if left <= horizon else None


def _has_jumped(series: Series, before: float) -> bool:
    """Says whether a figure has doubled, or has taken half of the room that was left."""
    then, now = series.share(before), series.share(series.now.value)
    if series.now.bound is None:
        return now > 2 * then
    return now - then >= _LEAST_RISE and (now >= 2 * then or (then < 1 and now >= (1 + then) / 2))


def _errors(series: Series, pairs: list[tuple[StoredCase, StoredCase]]) -> list[tuple[float, float]]:
    values = [(getattr(now, series.kind), getattr(then, series.kind)) for now, then in pairs]
    return [each for each in values if None not in each and math.isfinite(sum(each))]


def _values(series: Series, cases: list[StoredCase]) -> list[float]:
    return [value for case in cases if case.bank and (value := getattr(case, series.kind)) is not None]


def _grew(pairs: list[tuple[float, float]], least: float, p: float) -> bool:
    """Says whether the errors grew, by Wilcoxon's signed-rank test on the relative changes."""
    changes = [(now - then) / (now + then) for now, then in pairs if now != then]
    if len(changes) < _LEAST_MATCHES or median(changes) < (least - 1) / (least + 1):
        return False
    from scipy import stats

    # Of its exact methods, the one for ties takes seconds. Tiny steps part them, and keep every sign.
    parted = [change * (1 + 1e-12 * i) for i, change in enumerate(changes)]
    return bool(stats.wilcoxon(parted, alternative="greater").pvalue < p)


def _exceed(late: list[float], early: list[float]) -> bool:
    if not late or not early or median(late) <= median(early):
        return False
    from scipy import stats

    return bool(stats.mannwhitneyu(late, early, alternative="greater").pvalue < _CASES_P)
