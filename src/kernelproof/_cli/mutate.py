"""kernelproof mutate"""

import json as json_module
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernelproof._results import files

from . import options

if TYPE_CHECKING:
    from kernelproof._model.contract import Contract
    from kernelproof._running.options import Options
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
    timeout: options.Timeout = options.TIMEOUT,
    large: options.Large = False,
) -> None:
    """Show that contracts fail faulty kernels and pass sound ones, or which edits of a kernel they miss.

    In a project, with nothing named, it does both: for the project's contracts, and for its Python kernels.
    """
    from kernelproof._running.options import Options
    from kernelproof._running.selection import select
    from kernelproof._schema.project import chosen_bank

    selection = select(contracts or [], kernels or [])
    if json:
        files.check_writable(json)
    settings = Options(chosen_bank(bank), device, cases, seed, timeout=timeout, large=large)
    edited = _to_edit(selection, bool(kernels)) if kernels or not contracts else []
    statuses, results = list[int](), list[dict[str, Any]]()
    if not kernels:
        status, results = _of_catalogue(selection, settings)
        statuses.append(status)
    if edited:
        reports = _of_source(edited, settings)
        statuses += [report["status"] for report in reports]
        results += reports
    if json:
        files.write(json, json_module.dumps({"format": 1, "results": results}, indent=1).encode())
    raise typer.Exit(min(filter(None, statuses), default=0))  # a failure outranks a lack of evidence


def _to_edit(selection: "Selection", named: bool) -> "list[tuple[Contract, str]]":
    """Gives the pairs whose kernel is to be edited, and finds bad input before the first long run."""
    from kernelproof._execution.names import is_program
    from kernelproof._mutation.source_reach import reach
    from kernelproof._results.terminal import printable
    from kernelproof.kernels._registry import BUILTINS

    kernels = []
    for kernel in selection.named_kernels:
        if not named and (kernel in BUILTINS or is_program(kernel)):
            print(printable(f"Not edited: {kernel}, which is not Python source of yours."))
        else:
            reach(kernel)
            kernels.append(kernel)
    return [(contract, kernel) for contract, its in selection.pairs for kernel in its if kernel in kernels]


def _of_catalogue(selection: "Selection", settings: "Options") -> tuple[int, list[dict[str, Any]]]:
    from kernelproof._mutation import catalogue, summary
    from kernelproof._results.terminal import say
    from kernelproof._running.selection import FAILED, HOLDS
    from kernelproof.fixtures._locate import open_bank

    from .progress import progress

    bank = open_bank(settings.bank)
    with progress(len(selection.contracts)) as update:
        reports = [catalogue.mutate(contract, bank, settings, update) for contract in selection.contracts]
    holds = all(report.holds for report in reports)
    for line in (line for report in reports for line in summary.lines(report)):
        say(line)
    if bank.notice:
        say(bank.notice, "bold yellow")
    verdict = f"{'Holds' if holds else 'Failed'}: {summary.score(reports)}."
    say(" ".join([verdict, *settings.caveats(bank)]), "green" if holds else "bold red")
    return HOLDS if holds else FAILED, [summary.as_data(report) for report in reports]


def _of_source(edited: "list[tuple[Contract, str]]", settings: "Options") -> list[dict[str, Any]]:
    from kernelproof._mutation import source, source_report
    from kernelproof._results.terminal import say

    from .progress import progress

    with progress(len({contract.name for contract, _ in edited})) as update:
        reports = [source.mutate_source(contract, kernel, settings, update) for contract, kernel in edited]
    for report in reports:
        say(f"Edits of {report.kernel} on {report.contract}", "bold")
        source_report.show(report)
    return list(map(asdict, reports))
