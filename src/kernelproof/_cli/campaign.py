"""kernelproof campaign"""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from . import options


def campaign(
    name: Annotated[str, Argument(metavar="CAMPAIGN", help="`nightly`, or a TOML file.")],
    store: Annotated[Path, Option("--store", metavar="DB", help="The SQLite file; made if there is none.")],
    run_id: Annotated[
        str | None, Option("--run-id", metavar="ID", help="Names the run, or resumes it. Default: a new id.")
    ] = None,
    contracts: Annotated[
        list[str] | None, Option("--contract", metavar="C", help="In place of the campaign's. Repeatable.")
    ] = None,
    kernels: options.Kernels = None,
    banks: Annotated[
        list[str] | None, Option("--bank", metavar="B", help="In place of the campaign's. Repeatable.")
    ] = None,
    device: options.Device = None,
    cases: Annotated[
        int | None,
        Option("--cases", metavar="N", help="A budget of bank cases for each contract and kernel."),
    ] = None,
    minutes: Annotated[float | None, Option("--minutes", metavar="M", help="A budget of time.")] = None,
    seed: Annotated[int | None, Option("--seed", metavar="N", help="In place of the campaign's.")] = None,
    timeout: Annotated[
        float | None, Option("--timeout", metavar="SECONDS", help="How long one call of a kernel may take.")
    ] = None,
    ray: Annotated[
        str | None, Option("--ray", metavar="ADDRESS", help="Run on Ray: `local`, or a cluster's address.")
    ] = None,
) -> None:
    """Run the cases that have waited longest, and save each as it ends.

    Exit status: 0 all that ran holds, 1 a failure or an error, 2 bad input, 3 no evidence, or unfinished.
    """
    from kernelproof._campaigns.campaign import load_campaign
    from kernelproof._campaigns.choices import with_choices
    from kernelproof._campaigns.run import CommandLine, new_run_id, run_campaign
    from kernelproof._reporting.run_summary import show_run
    from kernelproof._results.terminal import say
    from kernelproof._store.reader import open_reader

    from .progress import progress

    words = ["kernelproof", *sys.argv[1:]]
    if run_id is None:
        words += ["--run-id", run_id := new_run_id()]
    given = {"device": device, "cases": cases, "minutes": minutes, "seed": seed, "timeout": timeout}
    chosen = load_campaign(name, contracts or [], kernels or [], banks or [], **given)
    chosen = with_choices(chosen, store, run_id)
    command = CommandLine(store, run_id, shlex.join(words), ray)
    with progress(len(chosen.selection.pairs)) as update:
        run_campaign(chosen, command, update, lambda line: say(line, stderr=True))
    with open_reader(store) as reader:
        status = show_run(reader, reader.run(run_id))
    raise typer.Exit(status)
