"""kernelproof check"""

import shlex
import sys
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
    markdown: options.Markdown = None,
    junit: options.Junit = None,
    html: options.Html = None,
    case: Annotated[
        str | None, typer.Option(metavar="ID", help="Run this one case, as a failure names it.")
    ] = None,
    timeout: options.Timeout = options.TIMEOUT,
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
    from kernelproof._reporting import formats
    from kernelproof._reporting.commits import commit_of, place_of
    from kernelproof._reporting.single_run import SingleRun
    from kernelproof._results import terminal
    from kernelproof._results.json_report import to_json
    from kernelproof._running.jobs import Jobs
    from kernelproof._running.options import Options
    from kernelproof._running.runner import Runner
    from kernelproof._running.scale_rules import pinned
    from kernelproof._running.selection import FAILED, HOLDS, INTERRUPTED, select, tally
    from kernelproof._schema.project import chosen_bank

    from .progress import progress

    names = contracts or [], kernels or []
    selection, bank = select_calls(*names, calls) if calls else select(*names), chosen_bank(bank)
    selection = selection if scale_rule is None else pinned(selection, scale_rule)
    reports = {
        name: path for name, path in {"markdown": markdown, "junit": junit, "html": html}.items() if path
    }
    files.check_all_writable([*filter(None, [json]), *reports.values()])
    run = SingleRun("check", shlex.join(["kernelproof", *sys.argv[1:]]))
    if reports:  # before the run, since it is what the kernels are loaded from
        run.commits = list(
            map(commit_of, dict.fromkeys(place_of(k) for _, its in selection.pairs for k in its))
        )
    runner = Runner(
        Options(bank, device, cases, seed, case, timeout, not no_known_failures, large, calls, scale_rule),
        in_processes,
    )
    results = []
    try:
        with Jobs(runner, selection, jobs) as running:
            running.start()  # which forks, and so comes before the progress bar's thread
            with progress(len(selection.pairs), estimates=True) as update:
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
    caveats = runner.options.caveats(runner.bank)
    for result in results:
        run.add(result, caveats)
    try:
        terminal.show(results, runner.notices)
        terminal.say(" ".join([summary, *caveats]), "green" if status == HOLDS else "bold red")
    finally:  # the standard output may be a pipe that has been closed
        if json:
            files.write(json, to_json(results, runner.notices, exit_status=status).encode())
        if reports:
            formats.write(run.report(runner.notices, None if status in (HOLDS, FAILED) else summary), reports)
    raise typer.Exit(status)
