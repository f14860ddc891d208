"""Reading all that a report needs in one view of the store."""

from collections import Counter
from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._model.result import Result
from kernelproof._running.selection import Selection
from kernelproof._store.reader import Reader, open_reader
from kernelproof._store.records import Pair, Run

from . import machines
from .changes import RunComparison
from .coverage import passed_over_notes, read_maps
from .earlier import choose_earlier
from .emulation import emulation_notes
from .history import read_series
from .model import KINDS, Report, ReportEntry, RunChange
from .text import listed
from .trends import TrendWatch
from .unsettled import lack_of, left_open

_HISTORY = 366  # runs


def gather(store: Path, run_id: str | None) -> Report:
    with open_reader(store) as reader:
        try:
            return _read(reader, reader.run(run_id))
        except (TypeError, KeyError) as error:  # SQLite has no checksums, so a record may have lost a field
            raise _damaged(reader, f"a record cannot be read ({error!r})") from error


def _read(reader: Reader, run: Run) -> Report:
    pairs = reader.pairs(run)
    finished = run.ended is not None and not any(pair.pending for pair in pairs)
    entries = [ReportEntry(pair, _result(reader, run, pair), finished) for pair in pairs]
    before = [each for each in reader.runs() if each.number < run.number]
    earlier = choose_earlier(reader, run, before)
    campaign = (earlier or run).campaign
    history = [*(each for each in before if each.campaign == campaign), run][-_HISTORY:]
    for entry in entries:
        entry.series = read_series(reader, entry.pair, history)
    selection = Selection([], tuple(run.named["contracts"]), tuple(run.named["kernels"]))
    unchecked = selection.left_unchecked([entry.result for entry in entries])
    unsettled = left_open(reader, run)
    maps = read_maps(reader, run, pairs)
    environments = machines.environments(reader, pairs)
    return Report(
        run=run,
        finished=finished,
        banks=reader.banks(run),
        entries=entries,
        lack=unchecked or lack_of(unsettled) if finished else None,
        hardware=machines.hardware(environments),
        versions=machines.versions(environments),
        earlier=earlier,
        history=history,
        changes=_changes(reader, entries, earlier, history, unsettled) if earlier else [],
        maps=maps,
        notices=run.notices
        + emulation_notes([entry.result for entry in entries])
        + passed_over_notes(maps)
        + _not_compared(earlier, history),
    )


def _result(reader: Reader, run: Run, pair: Pair) -> Result:
    """Reads a result and holds its rows to its counts, since a large store's pages are not all checked."""
    result = reader.result(run, pair)
    counts = {"pass": pair.passed, "fail": pair.failed, "error": pair.errors, "skipped": pair.skipped}
    if Counter(case.verdict for case in result.cases) != Counter(counts):
        raise _damaged(reader, f"the cases of {pair.contract!r} in run {run.id!r} do not add up")
    return result


def _damaged(reader: Reader, problem: str) -> InputError:
    return InputError(f"the store {reader.path} is damaged, and was left untouched: {problem}")


def _changes(
    reader: Reader, entries: list[ReportEntry], earlier: Run, history: list[Run], unsettled: list[RunChange]
) -> list[RunChange]:
    left = {change.subject for change in unsettled}
    compared = RunComparison(reader, earlier, history).changes(entries)
    changes = unsettled + [each for each in compared if each.kind != "fixed" or each.subject not in left]
    banks: dict[int, set[int]] = {}
    for number, bank in reader.query("SELECT run, bank FROM run_banks"):
        banks.setdefault(number, set()).add(bank)
    for entry in entries:
        if not entry.failing:
            changes += TrendWatch(reader, entry, earlier.number, banks).warnings()
    return sorted(changes, key=lambda change: list(KINDS).index(change.kind))


def _not_compared(earlier: Run | None, history: list[Run]) -> list[str]:
    left = [run.id for run in history[:-1] if earlier and run.number > earlier.number and not run.ended]
    return [f"Earlier runs that are unfinished, and are not compared: {listed(left)}."] if left else []
