"""kernelproof check"""

from typing import Annotated

import typer

from . import files, options


def check(
    contracts: options.Contracts = None,
    kernels: options.Kernels = None,
    bank: options.Bank = None,
    device: options.Device = None,
    cases: options.Cases = None,
    seed: options.Seed = 0,
    json: options.Json = None,
    case: Annotated[
        str | None, typer.Option(metavar="ID", help="Run this one case, as a failure names it.")
    ] = None,
    timeout: options.Timeout = 60.0,
    no_known_failures: Annotated[
        bool, typer.Option("--no-known-failures", help="Count known failures as failures.")
    ] = False,
    large: options.Large = False,
) -> None:
    """Hold kernels to contracts.

    Exit status: 0 all that ran holds, 1 a failure or an error, 2 bad input, 3 no evidence.
    """
    from rich.console import Console

    from kernelproof._results import terminal
    from kernelproof._results.json_report import to_json
    from kernelproof._running.runner import Options, Runner
    from kernelproof._running.selection import HOLDS, select
    from kernelproof._schema.project import chosen_bank

    from .progress import progress

    selection, bank = select(contracts or [], kernels or []), chosen_bank(bank)
    if json:
        files.check_writable(json)
    results = []
    with (
        Runner(Options(bank, device, cases, seed, case, timeout, not no_known_failures, large)) as runner,
        progress(len(selection.pairs)) as update,
    ):
        runner.prepare(selection)
        for contract, chosen in selection.pairs:
            results += runner.run(contract, chosen, update)
    status, summary = selection.status(results)
    console = Console()
    terminal.show(console, results, runner.notices)
    terminal.say(console, summary, "green" if status == HOLDS else "bold red")
    if json:
        files.write(json, to_json(results, runner.notices).encode())
    raise typer.Exit(status)
