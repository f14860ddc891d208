"""kernelproof mutate"""

import json as json_module
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import files, options

if TYPE_CHECKING:
    from kernelproof._running.runner import Options
    from kernelproof._running.selection import Selection


def mutate(
    contracts: options.Contracts = None,
    kernels: Annotated[
        list[str] | None,
        typer.Option("--kernel", metavar="FILE.py:FUNCTION", help="Edit this kernel's source, in a copy."),
    ] = None,
    bank: options.Bank = None,
    device: options.Device = None,
    cases: options.Cases = None,
    seed: options.Seed = 0,
    json: options.Json = None,
    timeout: options.Timeout = 60.0,
    large: options.Large = False,
) -> None:
    """Show that contracts fail faulty kernels and pass sound ones, or which edits of a kernel they miss."""
    from kernelproof._running.runner import Options
    from kernelproof._running.selection import select

    selection = select(contracts or [], kernels or [])
    if json:
        files.check_writable(json)
    settings = Options(bank, device, cases, seed, timeout=timeout, large=large)
    status, results = (_of_source if kernels else _of_catalogue)(selection, settings)
    if json:
        files.write(json, json_module.dumps({"format": 1, "results": results}, indent=1).encode())
    raise typer.Exit(status)


def _of_catalogue(selection: "Selection", settings: "Options") -> tuple[int, list[dict[str, Any]]]:
    from rich.console import Console

    from kernelproof._mutation import catalogue, summary
    from kernelproof._results.terminal import say
    from kernelproof._running.selection import FAILED, HOLDS
    from kernelproof.fixtures._locate import open_bank

    from .progress import progress

    bank = open_bank(settings.bank)
    with progress(len(selection.pairs)) as update:
        reports = [catalogue.mutate(contract, bank, settings, update) for contract, _ in selection.pairs]
    console, holds = Console(), all(report.holds for report in reports)
    for line in (line for report in reports for line in summary.lines(report)):
        say(console, line)
    if bank.notice:
        say(console, bank.notice, "bold yellow")
    say(
        console,
        f"{'Holds' if holds else 'Failed'}: {summary.score(reports)}.",
        "green" if holds else "bold red",
    )
    return HOLDS if holds else FAILED, [summary.as_data(report) for report in reports]


def _of_source(selection: "Selection", settings: "Options") -> tuple[int, list[dict[str, Any]]]:
    from rich.console import Console

    from kernelproof._mutation import source
    from kernelproof._running.selection import HOLDS

    from .progress import progress

    with progress(len(selection.pairs)) as update:
        reports = [
            source.mutate_source(contract, kernel, settings, update)
            for contract, kernels in selection.pairs
            for kernel in kernels
        ]
    for report in reports:
        source.show(Console(), report)
    # A failure outranks a lack of evidence.
    return min((each.status for each in reports if each.status), default=HOLDS), list(map(asdict, reports))
