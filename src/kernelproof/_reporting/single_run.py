"""The report of one run of `check` or pytest, which has no store and no history."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from kernelproof._model.result import FAILING, Result, badness
from kernelproof._results.terminal import scale_rule_notes
from kernelproof._running.options import ON_SYNTHETIC
from kernelproof._store.records import BankRecord, Pair, Run

from . import machines
from .emulation import emulation_notes
from .history import Point, Series
from .model import Report, ReportEntry
from .text import counted

_EXAMPLE = "example"  # the probe that stands for the bank, where a kernel is matched to a reference


@dataclass
class SingleRun:
    name: str
    command: str
    commits: list[str] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)  # sentences on what was left out, beside any result's
    _results: list[tuple[Result, list[str]]] = field(default_factory=list)
    _started: datetime = field(default_factory=lambda: datetime.now(UTC))
    _clock: float = field(default_factory=time.monotonic)

    def add(self, result: Result, caveats: list[str]) -> None:
        """Takes a result with the sentences that say how its run was narrowed."""
        self._results.append((result, caveats))

    def report(self, notices: list[str], lack: str | None) -> Report:
        """`lack` says why the run is no evidence, whatever its results are."""
        started, seconds = self._started.isoformat(timespec="seconds"), time.monotonic() - self._clock
        run = Run(self.name, "", self.command, started=started, ended=started, seconds=seconds)
        entries, seen = [], Counter[tuple[str, str]]()
        for result, caveats in self._results:
            seen[key := (result.contract, result.kernel)] += 1
            named = replace(result, contract=f"{result.contract} ({seen[key]})") if seen[key] > 1 else result
            entries.append(
                ReportEntry(_pair(named), named, True, _series(named), bool({*caveats} - {ON_SYNTHETIC}))
            )
        results = [entry.result for entry in entries]
        ran = [result for result in results if result.ran_on]
        environments = [each.environment for each in ran or results if each.environment]
        caveats = list(dict.fromkeys(caveat for _, its in self._results for caveat in its))
        skipped = sum(entry.status == "skipped" for entry in entries)
        left_out = [f"It left {counted(skipped, 'result')} unchecked."] * bool(skipped and not lack)
        return Report(
            run=run,
            finished=True,
            banks=[BankRecord(each, each, "") for each in dict.fromkeys(filter(None, map(_origin, ran)))],
            entries=entries,
            lack=lack or (None if ran else "No evidence: nothing was checked."),
            hardware=machines.hardware(environments),
            versions=machines.versions(environments),
            earlier=None,
            history=[run],
            changes=[],
            maps=[],
            notices=[*dict.fromkeys(notices), *emulation_notes(results), *scale_rule_notes(results)],
            commits=list(dict.fromkeys(self.commits)),
            omissions=[each for each in caveats if each != ON_SYNTHETIC] + left_out + self.omissions,
            is_on_synthetic=ON_SYNTHETIC in caveats,
        )


def _pair(result: Result) -> Pair:
    names = result.contract, result.kernel
    return replace(
        Pair(*names, *names, *names, result.contract_hash, {}, result.environment, result.reason),
        passed=result.count("pass"),
        failed=result.count("fail"),
        errors=result.count("error"),
        skipped=result.count("skipped"),
        known=sum(case.known for case in result.cases),
    )


def _origin(result: Result) -> str | None:
    if any(case.source != "probe" and case.verdict != "skipped" for case in result.cases):
        return result.bank
    return "the test's own example" if any(case.probe == _EXAMPLE for case in result.cases) else None


def _series(result: Result) -> list[Series]:
    """Gives the worst of each figure that has a limit, and of the RRMSEs, as a store would."""
    values: dict[tuple[str, str, str, float | None], list[float]] = {}
    for case in (each for each in result.cases if each.source != "probe" or each.probe == _EXAMPLE):
        for kind in ("implementation", "quantization"):
            for name, value in getattr(case, kind).items():
                if (bound := case.limits.get(kind, {}).get(name)) is not None or name == "rrmse":
                    values.setdefault((kind, name, str(case.shape.get("dtype", "")), bound), []).append(value)
    failed = result.status in FAILING
    return [
        Series(kind, name, dtype, False, [Point(0, max(its, key=lambda x: badness(name, x)), bound, failed)])
        for (kind, name, dtype, bound), its in values.items()
    ]
