"""Reading all that a report needs in one view of the store, which a run that is going has to wait for."""

from collections import Counter
from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._running.selection import FAILED, HOLDS, NO_EVIDENCE, Selection
from kernelproof._store.reader import Reader, open_reader
from kernelproof._store.records import Run

from . import machines
from .changes import Comparison
from .coverage import read_maps
from .earlier import choose_earlier
from .history import read_series
from .model import KINDS, Change, Entry, Report
from .text import listed
from .trends import Watch

_HISTORY = 366  # runs


def gather(store: Path, run_id: str | None) -> Report:
    with open_reader(store) as reader:
        run = reader.run(run_id)
        entries = _entries(reader, run)
        pairs = [entry.pair for entry in entries]
        before = [each for each in reader.runs() if each.number < run.number]
        earlier = choose_earlier(reader, run, before)
        campaign = (earlier or run).campaign
        history = [*(each for each in before if each.campaign == campaign), run][-_HISTORY:]
        for entry in entries:
            entry.series = read_series(reader, entry.pair, history)
        changes = _changes(reader, entries, earlier, history) if earlier else []
        environments = machines.environments(reader, pairs)
        banks, maps = reader.banks(run), read_maps(reader, run, pairs)
    finished = run.ended is not None and not any(pair.pending for pair in pairs)
    selection = Selection([], tuple(run.named["contracts"]), tuple(run.named["kernels"]))
    ran = [entry.key for entry in entries if entry.result.verdict != "skipped"]
    lack = selection.lacks_evidence(ran) if finished else None
    failing = any(entry.failing for entry in entries)
    return Report(
        run=run,
        finished=finished,
        exit_status=FAILED if failing else NO_EVIDENCE if lack or not finished else HOLDS,
        banks=banks,
        entries=entries,
        lack=lack,
        hardware=machines.hardware(environments),
        versions=machines.versions(environments),
        earlier=earlier,
        history=history,
        changes=changes,
        maps=maps,
        notices=run.notices + _passed_over(earlier, history),
    )


def _entries(reader: Reader, run: Run) -> list[Entry]:
    """A large store's pages are not all checked, so the run's own rows are held to its counts."""
    try:
        pairs = reader.pairs(run)
        finished = run.ended is not None and not any(pair.pending for pair in pairs)
        entries = [Entry(pair, reader.result(run, pair), finished) for pair in pairs]
    except (TypeError, KeyError, AttributeError):
        raise _damaged(reader, f"a record of run {run.id!r} cannot be read") from None
    for entry in entries:
        pair, found = entry.pair, Counter(case.verdict for case in entry.result.cases)
        counts = {"pass": pair.passed, "fail": pair.failed, "error": pair.errors, "skipped": pair.skipped}
        if found != Counter(counts):
            raise _damaged(reader, f"the cases of {pair.contract!r} in run {run.id!r} do not add up")
    return entries


def _damaged(reader: Reader, problem: str) -> InputError:
    return InputError(f"the store {reader.path} is damaged, and was left untouched: {problem}")


def _changes(reader: Reader, entries: list[Entry], earlier: Run, history: list[Run]) -> list[Change]:
    changes = list(Comparison(reader, earlier, history).changes(entries))
    banks: dict[int, set[int]] = {}
    for number, bank in reader.query("SELECT run, bank FROM run_banks"):
        banks.setdefault(number, set()).add(bank)
    for entry in entries:
        if not entry.failing:
            changes += Watch(reader, entry, earlier.number, banks).warnings()
    return sorted(changes, key=lambda change: list(KINDS).index(change.kind))


def _passed_over(earlier: Run | None, history: list[Run]) -> list[str]:
    left = [run.id for run in history[:-1] if earlier and run.number > earlier.number and not run.ended]
    return [f"Earlier runs that are unfinished, and are not compared: {listed(left)}."] if left else []
