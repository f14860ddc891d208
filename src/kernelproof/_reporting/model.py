"""All that a report says, as plain data that outlives the connection to the store."""

from collections import Counter
from dataclasses import dataclass, field

from kernelproof._model.result import FAILING, CaseResult, Result
from kernelproof._results.terminal import varied_first
from kernelproof._running.selection import FAILED, HOLDS, NO_EVIDENCE
from kernelproof._store.records import BankRecord, Pair, Run

from .coverage import LayerMap
from .history import Series
from .text import counted

# The kinds of change in the order in which they are shown, each with its label and its weight.
KINDS = {
    "new-failure": ("New failure", "bad"),
    "failure": ("Failure", "bad"),  # where there is no earlier run
    "more-failures": ("More failures", "bad"),
    "still-failing": ("Still failing", "bad"),
    "not-retried": ("Unsettled", "warn"),
    "not-run": ("No longer ran", "warn"),
    "jump": ("Jumped", "warn"),
    "drift": ("Drifting", "warn"),
    "more-skips": ("More skips", "warn"),
    "fixed": ("Fixed", "good"),
    "dismissed": ("Dismissed", "plain"),
    "now-known": ("Now known", "plain"),
    "version": ("Version", "plain"),
    "hardware": ("Hardware", "plain"),
    "kernel": ("Kernel changed", "plain"),
    "contract": ("Contract changed", "plain"),
    "bank": ("Bank changed", "plain"),
    "added": ("Added", "plain"),
}


@dataclass(frozen=True)
class RunChange:
    kind: str
    message: str
    contract: str | None = None
    kernel: str | None = None

    @property
    def label(self) -> str:
        return KINDS[self.kind][0]

    @property
    def subject(self) -> str:
        return " on ".join(filter(None, (self.contract, self.kernel)))


@dataclass
class ReportEntry:
    """A report's row: one kernel on one contract."""

    pair: Pair
    result: Result
    finished: bool  # whether the whole run has ended
    series: list[Series] = field(default_factory=list)
    is_narrowed: bool = False  # it was asked to run only some of its cases

    @property
    def key(self) -> tuple[str, str]:
        return self.pair.contract, self.pair.kernel

    @property
    def status(self) -> str:
        """Gives the status. Until the run ends, a result that has not failed is unfinished."""
        status = self.result.status
        is_open = not self.finished and not self.result.reason and status in ("pass", "skipped")
        return "unfinished" if is_open else status

    @property
    def label(self) -> str:
        """Gives the status, with `partial` for the pass of a narrowed run, since a row may be read alone."""
        return "partial" if self.is_narrowed and self.status == "pass" else self.status

    @property
    def failing(self) -> bool:
        return self.status in FAILING

    @property
    def ran(self) -> int:
        return self.pair.passed + self.pair.failed + self.pair.errors

    @property
    def reason(self) -> str | None:
        """Says why the result is skipped or unfinished."""
        if self.status == "unfinished":
            return f"the run is unfinished: {counted(self.ran, 'case')} ran, with {self.pair.pending} to come"
        if self.status == "skipped" and not self.result.reason:
            reasons = dict.fromkeys(case.reason for case in self.result.cases if case.reason)
            return "; ".join(reasons) or "no case ran"
        return self.result.reason

    def failures(self) -> list[CaseResult]:
        """Gives the failures that are not known, led by one for each set of checks."""
        bad = [case for case in self.result.cases if case.verdict in FAILING and not case.known]
        bad.sort(key=lambda case: (case.verdict != "fail", not case.wrong, case.source == "probe"))
        return varied_first(bad)


@dataclass
class Report:
    run: Run
    finished: bool
    banks: list[BankRecord]
    entries: list[ReportEntry]
    lack: str | None  # why a finished run is no evidence
    hardware: list[str]
    versions: dict[str, str]
    earlier: Run | None  # what it is compared with
    history: list[Run]  # the runs that the series span, this one last
    changes: list[RunChange]
    maps: list[LayerMap]
    notices: list[str]
    # Only a single run has the rest.
    commits: list[str] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)  # sentences on what it was asked to leave out
    is_on_synthetic: bool = False  # it fell back to synthetic weights, which nobody asked for

    @property
    def verdict(self) -> str:
        if any(entry.failing for entry in self.entries):
            return "fail"
        return "unfinished" if not self.finished else "no-evidence" if self.lack else "pass"

    @property
    def exit_status(self) -> int:
        return {"pass": HOLDS, "fail": FAILED}.get(self.verdict, NO_EVIDENCE)

    @property
    def pending(self) -> int:
        return sum(entry.pair.pending for entry in self.entries)

    def counts(self) -> Counter[str]:
        """Counts the cases by verdict."""
        return Counter(case.verdict for entry in self.entries for case in entry.result.cases)

    def by_urgency(self) -> list[ReportEntry]:
        """Gives the results with new failures first, skips last, and otherwise as they were planned."""
        ranks = {(c.contract, c.kernel): list(KINDS).index(c.kind) for c in reversed(self.changes)}
        quiet = list(KINDS).index("now-known")
        order = ("known", "unfinished", "pass", "skipped")

        def urgency(entry: ReportEntry) -> tuple[bool, int, int]:
            place = -1 if entry.failing else order.index(entry.status)
            return not entry.failing, min(ranks.get(entry.key, quiet), quiet), place

        return sorted(self.entries, key=urgency)
