"""The sentences that the formats share."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelproof._model.result import FAILING, VALUE_CHECKS, Result
from kernelproof._results.clues import clues

from .history import leading
from .model import Report, ReportEntry, RunChange
from .text import clipped, counted, duration, listed, moment

_REVISION = re.compile(r"(@[0-9a-f]{10})[0-9a-f]{30}$")
_MOST_AXES = 6
LEGEND = (
    "Wrong elements are those that no sound kernel could give, counted over all cases. "
    "Each error is the worst on the named weights, without the probes."
)
_STATUSES = ("fail", "error", "known", "unfinished", "pass", "partial", "skipped")


@dataclass(frozen=True)
class Omission:
    """What did not run, for one reason."""

    what: str
    kernel: str
    contracts: list[str]
    reason: str


class Figure(NamedTuple):
    """A worst figure beside its limit, in words."""

    text: str
    fails: bool


def headline(report: Report) -> str:
    kinds = Counter(change.kind for change in report.changes)
    if report.verdict == "fail":
        word = "Failed" if report.finished else "Failed, and unfinished"
        new = [change.subject for change in report.changes if change.kind == "new-failure"]
        if len(new) == 1:
            return f"{word}: a new failure of {clipped(new[0], 90)}"
        if new:
            return f"{word}: {len(new)} new failures"
        failing = sum(entry.failing for entry in report.entries)
        return f"{word}: {failing} of {counted(len(report.entries), 'result')}"
    if report.verdict == "unfinished":
        return "Unfinished: no verdict yet"
    if report.verdict == "no-evidence":
        return "Not passed: an earlier failure is unsettled" if kinds["not-retried"] else "No evidence"
    if report.omissions:
        return "Partly checked: all that ran holds"
    if not report.run.campaign:
        known = sum(entry.status == "known" for entry in report.entries)
        but = f", but for {counted(known, 'result')} with known failures" * bool(known)
        if any(entry.result.is_wrong_if_undeclared for entry in report.entries):
            but += f", {'and' if known else 'but'} wrong at sizes that the contract does not declare"
        return f"Passed{' on synthetic weights' * report.is_on_synthetic}{but}"
    warnings = sum(kinds[kind] for kind in ("not-run", "jump", "drift", "more-skips"))
    return f"Passed, with {counted(warnings, 'warning')}" if warnings else "Passed"


def tally(report: Report) -> str:
    statuses = Counter(entry.label for entry in report.entries)
    results = ", ".join(f"{statuses[each]} {each}" for each in _STATUSES if statuses[each]) or "none"
    counts = report.counts()
    cases = [f"{counts.total() - counts['skipped']:,} ran"]
    cases += [f"{counts['skipped']:,} skipped"] if counts["skipped"] else []
    cases += [] if report.finished else [f"{report.pending:,} not yet run"]
    return f"Results: {results}. Cases: {', '.join(cases)}."


def caveat(report: Report) -> str | None:
    """Says why the run is not a whole pass, even if all its cases passed."""
    if report.finished:
        return " ".join(filter(None, (report.lack, *report.omissions))) or None
    left = counted(report.pending, "planned case")
    return f"The run is unfinished, with {left} left. It is still going, or was stopped."


def about(report: Report) -> str:
    run = report.run
    if not run.campaign:
        return f"The run began at {moment(run.started)}, and took {duration(run.seconds)}."
    took = f", took {duration(run.seconds)}" if report.finished else ""
    return f"Run {run.id} of {run.campaign}, begun {moment(run.started)}{took}."


def machine(report: Report) -> str:
    ran = [entry for entry in report.entries if entry.result.ran_on]
    places = Counter(entry.result.place for entry in ran if entry.result.ran_on != "hardware")
    notes = [
        f"{count} of {counted(len(ran), 'result')} " + place.replace("interpreter", "in Triton's interpreter")
        for place, count in places.items()
    ]
    return "; ".join([" and ".join(report.hardware) or "no device", *notes])


def weights(report: Report) -> str:
    kinds = {case.source for entry in report.entries for case in entry.result.cases} - {"probe"}
    origins = ", ".join(_REVISION.sub(r"\1", bank.origin) for bank in report.banks) or "no bank"
    return origins + (f" ({', '.join(sorted(kinds))})" if kinds - {origins, "recorded"} else "")


def since(report: Report) -> str:
    if not (earlier := report.earlier):
        return "There is no earlier run to compare with." if report.run.campaign else ""
    other = f" of {earlier.campaign}" if earlier.campaign != report.run.campaign else ""
    state = "" if earlier.ended else ", which is unfinished"
    text = f"run {earlier.id}{other}, begun {moment(earlier.started)}{state}."
    if report.changes:
        return f"Since {text}"
    return f"Nothing has changed{'' if report.finished else ' so far'} since {text}"


def findings(report: Report) -> list[RunChange]:
    """Gives the changes. A campaign's first run has its failures in their place, and a single run none."""
    if report.earlier or not report.run.campaign:
        return report.changes
    return [RunChange("failure", failed(entry), *entry.key) for entry in report.entries if entry.failing]


def failed(entry: ReportEntry) -> str:
    return f"{len(entry.failures())} of {counted(entry.ran, 'case')} did not pass.{cause(entry.result)}"


def cause(result: Result) -> str:
    """Gives the sentence that names the fault, after a space, or nothing if the fault has no name."""
    if result.diagnosis:
        return f" Matches: {result.diagnosis}."
    return f" Likely fault: {fault}." if (fault := clues(result).get("likely fault")) else ""


def further_clues(entry: ReportEntry) -> list[str]:
    found = clues(entry.result).items()
    return [
        f"{heading.capitalize()}: {sentence}." for heading, sentence in found if heading != "likely fault"
    ]


def shapes(entry: ReportEntry) -> str:
    """Gives the range of each size over the cases that ran."""
    ran = {
        str(case.shape): case.shape for case in entry.result.cases if case.shape and case.verdict != "skipped"
    }
    sizes: dict[str, list[Any]] = {}
    for name, size in (each for shape in ran.values() for each in shape.items()):
        sizes.setdefault(name, []).append(size)
    ranges = ", ".join(f"{name} {_range(its)}" for name, its in sizes.items())
    return f"{len(ran)} shapes: {ranges}" if len(ran) > 1 else ranges


def _range(sizes: list[Any]) -> str:
    if all(isinstance(each, list) for each in sizes):
        if len({len(each) for each in sizes}) == 1 and len(sizes[0]) <= _MOST_AXES:
            return f"[{', '.join(_range(list(axis)) for axis in zip(*sizes, strict=True))}]"
        sizes = [size for each in sizes for size in each]
    if all(isinstance(each, int) for each in sizes) and len(set(sizes)) > 1:
        return f"{min(sizes)}–{max(sizes)}"
    return "/".join(dict.fromkeys(map(str, sizes)))


def wrong_elements(entry: ReportEntry) -> int:
    """Counts the elements that no sound kernel would give, over all cases."""
    findings = (finding for case in entry.result.cases for finding in case.findings)
    return sum(int(each.figure or 0) for each in findings if each.check in VALUE_CHECKS)


def figures(entry: ReportEntry, kind: str) -> Iterator[Figure]:
    """Yields each figure beside its limit. Of several input dtypes, it takes the nearest to its limit."""
    names = {each.name for each in entry.series if each.kind == kind}
    for name in sorted(names, key=lambda name: (name != "rrmse", name)):
        if worst := leading([each for each in entry.series if each.name == name], kind):
            fails = worst.used > 1 and entry.status in (*FAILING, "known")
            excused = ", excused" if worst.used > 1 and not fails else ""
            yield Figure(f"{worst.label} {worst.show(worst.now.value)} ({worst.limit}{excused})", fails)


def versions(report: Report) -> str:
    return ", ".join(f"{name} {version}" for name, version in report.versions.items())


def omissions(report: Report) -> list[Omission]:
    groups: dict[tuple[int, str, str], Counter[str]] = {}
    for entry in report.entries:
        contract, kernel = entry.key
        if entry.pair.pending:
            groups.setdefault((0, kernel, "not yet run"), Counter())[contract] += entry.pair.pending
        if entry.status == "skipped":
            groups.setdefault((1, kernel, entry.reason or ""), Counter())[contract] += 1
            continue
        for case in entry.result.cases:
            if case.verdict == "skipped":
                groups.setdefault((2, kernel, case.reason or ""), Counter())[contract] += 1
    return [
        Omission(counted(counts.total(), "result" if order == 1 else "case"), kernel, list(counts), reason)
        for (order, kernel, reason), counts in sorted(groups.items(), key=lambda each: each[0][0])
    ]


def known_failures(report: Report) -> list[str]:
    groups: dict[tuple[str, str | None], list[str]] = {}
    for entry in report.entries:
        for case in entry.result.cases:
            if case.known:
                groups.setdefault((entry.pair.kernel, case.reason), []).append(entry.pair.contract)
    return [
        f"{kernel} fails {counted(len(contracts), 'case')} of {listed(contracts)}: {reason}"
        for (kernel, reason), contracts in groups.items()
    ]
