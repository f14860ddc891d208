"""kernelproof report"""

import os
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from kernelproof._errors import InputError
from kernelproof._results import files

from . import options


def report(
    store: Annotated[Path, Option("--store", metavar="DB", help="The store that campaigns wrote.")],
    run_id: Annotated[
        str | None, Option("--run-id", metavar="ID", help="Default: the run that began last.")
    ] = None,
    json: Annotated[Path | None, Option("--json", metavar="OUT", help="Write every case as JSON.")] = None,
    html: options.Html = None,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
) -> None:
    """Report on a campaign's run, and on what changed since the last. With no output, print a summary.

    Exit status: 0 all that ran holds, 1 a failure or an error, 2 bad input, 3 unfinished or no evidence.
    """
    from kernelproof._reporting import formats, terminal
    from kernelproof._reporting.gather import gather

    asked = {"json": json, "html": html, "junit": junit, "markdown": markdown}
    outputs = {name: path for name, path in asked.items() if path}
    _check_outputs(list(outputs.values()), store)
    found = gather(store, run_id)
    formats.write(found, outputs)
    if outputs:  # one of them may be the standard output
        terminal.show_verdict(found, stderr=True)
    else:
        terminal.show(found)
    raise Exit(found.exit_status)


def _check_outputs(paths: list[Path], store: Path) -> None:
    ours = {os.path.realpath(store) + suffix for suffix in ("", "-journal", "-wal", "-shm")}
    if clashes := [path for path in paths if os.path.realpath(path) in ours]:
        raise InputError(f"cannot write {clashes[0]}: it would overwrite the store")
    files.check_all_writable(paths)
