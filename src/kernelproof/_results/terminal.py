"""Results for a person at a terminal. Names and messages from users are shown as text, never as markup."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import product

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernelproof._model.result import FAILING, RECORDED, CaseResult, Result, Worst

from .clues import clues

STYLES = {"pass": "green", "fail": "bold red", "error": "bold red", "known": "yellow", "skipped": "yellow"}
_SHOWN_CASES = 3
_LISTED_CASES = 12
_FIGURES = ("RRMSE\nkernel", "RRMSE\nformat", "pinned")


def printable(text: str) -> str:
    """Escapes the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str, style: str = "", *, stderr: bool = False) -> None:
    Console(stderr=stderr).print(Text(printable(text), style), soft_wrap=True)


def show(results: list[Result], notices: list[str], *, failures: bool = True) -> None:
    if failures:
        show_failures(results)
    show_table(_table(results))
    for line in _legend(results):
        say(line)
    for notice in notices:
        say(notice, "bold yellow")


def show_failures(results: list[Result]) -> None:
    for result in results:
        if result.status in FAILING:
            say(f"{result.verdict.upper()} {result.contract} on {result.kernel}", "bold red")
            say(explain(result) + "\n")


def show_table(table: Table) -> None:
    """Prints a table, wider than the terminal if it would otherwise hide a name or a figure."""
    console = Console()
    needed = console.measure(table, options=console.options.update_width(1000)).maximum
    console.width = max(console.width, needed)
    console.print(table)


def explain(result: Result, has_report: bool = True) -> str:
    """Describes the first few cases that did not pass, each with its findings and how to repeat it."""
    bad = sorted(
        (case for case in result.cases if case.findings and not case.known),
        key=lambda case: case.verdict != "fail",
    )
    shown = varied_first(bad)[:_SHOWN_CASES]
    lines = [f"{len(bad)} of {len(result.cases) - result.count('skipped')} cases did not pass."]
    lines += diagnosis_lines(result)
    for case in shown:
        lines += case_lines(case)
    if others := [case.id for case in bad if not has_report and all(case is not each for each in shown)]:
        lines.append(f"Also: {', '.join(others[:_LISTED_CASES])}" + ", …" * (len(others) > _LISTED_CASES))
    elif len(bad) > len(shown):
        lines.append(f"The other {len(bad) - len(shown)} are in the JSON report.")
    if result.advice:
        lines += ["", result.advice]
    return printable("\n".join(lines))


def varied_first(failures: list[CaseResult]) -> list[CaseResult]:
    """Moves the first case that fails each set of checks to the front."""
    firsts = {tuple(finding.check for finding in case.findings): id(case) for case in reversed(failures)}
    return sorted(failures, key=lambda case: id(case) not in firsts.values())


def diagnosis_lines(result: Result) -> list[str]:
    found = ({"matches": result.diagnosis} if result.diagnosis else {}) | clues(result)
    return [f"{heading}: {sentence}" for heading, sentence in found.items()]


def case_lines(case: CaseResult) -> Iterator[str]:
    yield f"{case.verdict} {case.id}" + (f" ({case.source}: {case.weights})" if case.weights else "")
    yield from (f"  {finding.check}: {finding.message}" for finding in case.findings)
    if case.clues and "values" in case.clues and not case.known:
        yield f"  the wrong elements {case.clues['values']}"
    yield from (f"  {note}" for note in case.notes)
    yield f"  repeat: {case.repeat}"


def scale_rule_notes(results: list[Result]) -> list[str]:
    return [
        f"On {each.contract}, {each.kernel} follows the scale rule {' or '.join(each.scale_rules)}."
        for each in results
        if each.scale_rules and each.status in ("pass", "known")
    ]


def _table(results: list[Result]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("contract", "kernel", "verdict", "passed", "weights", "ran on", *_FIGURES):
        table.add_column(title, no_wrap=True, justify="right" if title in ("passed", *_FIGURES) else "left")
    for result in results:
        ran = [case for case in result.cases if case.verdict != "skipped"]
        quantization = result.worst("quantization")
        cells = (
            result.contract,
            result.kernel,
            result.status,
            f"{result.count('pass')}/{len(result.cases)}" if ran else "",
            "+".join(sorted({case.source for case in ran} - {"probe"}, reverse=True)),
            result.place if result.ran_on else "",
            _figure(result.worst("implementation").get("rrmse"), ".1e"),
            _figure(quantization.get("rrmse") or quantization.get("weight_rrmse"), ".4f"),
            _figure(result.worst("envelope").get("pinned"), ".0%"),
        )
        table.add_row(
            *(Text(printable(cell), STYLES[cell] if i == 2 else "") for i, cell in enumerate(cells))
        )
    return table


def _figure(worst: Worst | None, form: str) -> str:
    if worst is None:
        return ""
    number = re.sub(r"(?:bank|call-\w+)-(\d+).*", r"\1", worst.case)
    return f"{worst.value:{form}} #{number}" if worst.value else format(0, ".0%" if "%" in form else "d")


def _legend(results: list[Result]) -> Iterator[str]:
    if any(result.worst("implementation") for result in results):
        cases = "calls" if results[0].bank.startswith(RECORDED) else "bank cases"
        yield f"Passed is of all cases. Figures are the worst over the {cases}, with that case's number."
        yield "kernel: implementation error. format: quantization error. pinned: share with one sound value."
    for bank, seed in dict.fromkeys((result.bank, result.seed) for result in results):
        if bank.startswith(RECORDED):
            continue
        activations = {case.activations for result in results for case in result.cases if case.activations}
        yield f"Bank {bank}, seed {seed}" + (
            f"; activations {' or '.join(sorted(activations))}." if activations else "."
        )
    machines = {each.device_name: each for result in results if (each := result.environment)}
    for machine in (each for each in machines.values() if each.device != "cpu" or not each.architecture):
        yield f"{machine.device} is {machine.device_name}; torch {machine.versions['torch']}."
    if emulated := sorted({result.emulated for result in results if result.emulated}):
        yield f"Machine code for {' and '.join(emulated)} ran in the emulator, and not on AMD hardware."
    if unpinned := sorted({name for result in results for name in result.unpinned}):
        yield f"No hardware evidence pins the rounding of {', '.join(unpinned)}, so two ways were judged."
    yield from scale_rule_notes(results)
    skipped: dict[tuple[str, str], Counter[str]] = {}
    for result in results:
        reasons = (
            [result.reason]
            if result.reason
            else [case.reason or "" for case in result.cases if case.verdict == "skipped"]
        )
        for reason in reasons:
            skipped.setdefault((result.kernel, reason), Counter())[result.contract] += not result.reason
    for (kernel, reason), counts in skipped.items():
        what = f"{counts.total()} cases of " if counts.total() else ""
        where = ", ".join(counts) if len(counts) <= 4 else f"{len(counts)} contracts"
        yield f"Skipped for {kernel}, {what}{where}: {reason}"
    known = [(result.kernel, case.reason) for result in results for case in result.cases if case.known]
    for (kernel, why), count in Counter(known).items():
        yield f"Known failure of {kernel}, {count} cases: {why}"
    for result, kind in product(results, ("excused", "not ")):
        passed = [case for case in result.cases if case.verdict == "pass"]
        if noted := [(case, note) for case in passed for note in case.notes if note.startswith(kind)]:
            case, note = noted[0]
            more = f" (and {len(noted) - 1} more)" if len(noted) > 1 else ""
            yield f"Note on {result.contract}, {result.kernel}, {case.id}: {note}{more}"
