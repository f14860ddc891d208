"""kernelproof check"""

from typing import Annotated

import typer

from kernelproof._errors import InputError
from kernelproof._results import files

from . import options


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
    jobs: options.Jobs = None,
    calls: Annotated[
        str | None, typer.Option(metavar="DIR", help="Run the calls that `record` saved, and no other case.")
    ] = None,
    scale_rule: Annotated[
        str | None, typer.Option(metavar="RULE", help="Require this rule for a block's scale, and no other.")
    ] = None,
) -> None:
    """Hold kernels to contracts.

    Exit status: 0 all that was asked for was checked and holds, 1 a failure or an error, 2 bad input,
    3 something was left unchecked, 130 it was stopped.
    """

    from kernelproof._execution.backends import in_processes
    from kernelproof._matching.calls import select_calls
    from kernelproof._results import terminal
    from kernelproof._results.json_report import to_json
    from kernelproof._running.jobs import Jobs
    from kernelproof._running.options import Options
    from kernelproof._running.runner import Runner
    from kernelproof._running.scale_rules import pinned
    from kernelproof._running.selection import HOLDS, INTERRUPTED, select, tally
    from kernelproof._schema.project import chosen_bank

    from .progress import progress

    names = contracts or [], kernels or []
    selection, bank = select_calls(*names, calls) if calls else select(*names), chosen_bank(bank)
    selection = selection if scale_rule is None else pinned(selection, scale_rule)
    if json:
        files.check_writable(json)
    runner = Runner(
        Options(bank, device, cases, seed, case, timeout, not no_known_failures, large, calls, scale_rule),
        in_processes,
    )
    results = []
    try:
        with Jobs(runner, selection, jobs) as running:
            running.start()  # which forks, and so comes before the progress bar's thread
            with progress(len(selection.pairs)) as update:
                for contract, _ in selection.pairs:
                    results += running.results(contract, update)
        status, summary = selection.status(results)
    except InputError:
        terminal.show_failures(results + runner.unfinished)
        raise
    except KeyboardInterrupt:
        results += runner.unfinished
        results += runner.not_begun(selection.pairs, results)
        status, summary = INTERRUPTED, f"Stopped before the end: {tally(results)}."
    summary = " ".join([summary, *runner.options.caveats(runner.bank)])
    terminal.show(results, runner.notices)
    terminal.say(summary, "green" if status == HOLDS else "bold red")
    if json:
        files.write(json, to_json(results, runner.notices, exit_status=status).encode())
    raise typer.Exit(status)
