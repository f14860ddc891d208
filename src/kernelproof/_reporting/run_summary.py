"""A stored run for a person at a terminal. Of the results that pass, few cases are read."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import cast

from rich import box
from rich.table import Table
from rich.text import Text

from kernelproof._model.result import FAILING, CaseResult, Result
from kernelproof._results.terminal import STYLES, case_lines, diagnosis_lines, printable, say, show_table
from kernelproof._running.selection import FAILED, HOLDS, NO_EVIDENCE, Selection
from kernelproof._store.reader import Reader
from kernelproof._store.records import Pair, Run
from kernelproof._text import counted

from .emulation import emulation_notes
from .unsettled import dismiss_command, lack_of, left_open

_SHOWN_CASES = 3
_COUNTS = ("passed", "failed", "errors", "skipped", "pending")


def show_run(store: Reader, run: Run) -> int:
    """Prints a run's failures, table and notices, and gives the exit status."""
    pairs = store.pairs(run)
    failures, skips = [], Counter[tuple[str, str]]()
    for pair in pairs:
        if pair.status in FAILING:
            failures.append(pair)
        if pair.reason:
            skips[pair.kernel, pair.reason] += 0
        elif pair.skipped:
            skips.update((pair.kernel, c.reason or "") for c in store.cases(pair) if c.verdict == "skipped")
    for pair in failures:
        result = store.result(run, pair)
        cases = islice(filter(_is_new_failure, result.cases), _SHOWN_CASES)
        say(f"{pair.status.upper()} {pair.contract} on {pair.kernel}", "bold red")
        lines = diagnosis_lines(result)
        say("\n".join([*lines, *(line for case in cases for line in case_lines(case)), ""]))
    emulated = [store.result(run, pair, _each_kind(store.emulated_cases(pair))) for pair in pairs]
    show_table(_table(run, pairs, emulated))
    say(f"Bank {', '.join(bank.origin for bank in store.banks(run))}.")
    for (kernel, reason), count in skips.items():
        say(f"Skipped for {kernel}{', ' + counted(count, 'case') if count else ''}: {reason}")
    for notice in run.notices + emulation_notes(emulated):
        say(notice, "bold yellow")
    unsettled = left_open(store, run, until_now=True)
    for change in unsettled:
        say(f"{change.label}: {change.subject}: {change.message}", "bold yellow")
        if change.kind != "dismissed":
            say(f"  To set it aside: {dismiss_command(str(store.path), run, change)}")
    status, summary = _status(run, pairs)
    if status == HOLDS and (lack := lack_of(unsettled)):
        status, summary = NO_EVIDENCE, lack
    say(f"Run {run.id}. {summary}", "green" if status == HOLDS else "bold red")
    return status


def _each_kind(cases: Iterable[CaseResult]) -> list[CaseResult]:
    return list({(case.emulated, case.verdict, *case.unpinned): case for case in cases}.values())


def _is_new_failure(case: CaseResult) -> bool:
    return bool(case.findings) and not case.known


def _status(run: Run, pairs: list[Pair]) -> tuple[int, str]:
    if not run.ended:
        failed = sum(pair.status in FAILING for pair in pairs)
        line = f"Unfinished: {counted(sum(pair.pending for pair in pairs), 'case')} not yet run"
        line += f", and {counted(failed, 'result')} failed" if failed else ""
        return FAILED if failed else NO_EVIDENCE, f"{line}. To go on: {run.command}"
    selection = Selection([], tuple(run.named["contracts"]), tuple(run.named["kernels"]))
    return selection.status(cast(list[Result], pairs))  # it asks a result only for its names and verdict


def _table(run: Run, pairs: list[Pair], emulated: list[Result]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    counts = _COUNTS[:-1] if run.ended else _COUNTS
    for title in ("contract", "kernel", "verdict", "ran on", *counts):
        table.add_column(title, no_wrap=True, justify="right" if title in counts else "left")
    for pair, result in zip(pairs, emulated, strict=True):
        status = pair.status if run.ended or pair.reason or pair.status in FAILING else "unfinished"
        place = result.place if pair.status != "skipped" else ""
        table.add_row(
            Text(printable(pair.contract)),
            Text(printable(pair.kernel)),
            Text(status, STYLES.get(status, "yellow")),
            place,
            *(str(getattr(pair, name) or "") for name in counts),
        )
    return table
