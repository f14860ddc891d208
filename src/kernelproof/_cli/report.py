"""kernelproof report"""

import os
from importlib import import_module
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from kernelproof._errors import InputError
from kernelproof._results import files


def report(
    store: Annotated[Path, Option("--store", metavar="DB", help="The store that campaigns wrote.")],
    run_id: Annotated[
        str | None, Option("--run-id", metavar="ID", help="Default: the run that began last.")
    ] = None,
    json: Annotated[Path | None, Option("--json", metavar="OUT", help="Write every case as JSON.")] = None,
    html: Annotated[Path | None, Option("--html", metavar="OUT", help="Write one page.")] = None,
    junit: Annotated[Path | None, Option("--junit", metavar="OUT", help="Write JUnit XML.")] = None,
    markdown: Annotated[
        Path | None, Option("--markdown", metavar="OUT", help="Write Markdown for a pull request.")
    ] = None,
) -> None:
    """Report on a campaign's run, and on what changed since the last. With no output, print a summary.

    Exit status: 0 all that ran holds, 1 a failure or an error, 2 bad input, 3 unfinished or no evidence.
    """

    from kernelproof._reporting import terminal
    from kernelproof._reporting.gather import gather

    formats = {"json_report": json, "page": html, "junit": junit, "markdown": markdown}
    outputs = {module: path for module, path in formats.items() if path}
    _check_outputs(list(outputs.values()), store)
    found = gather(store, run_id)
    for module, path in outputs.items():
        files.write(path, import_module(f"kernelproof._reporting.{module}").render(found).encode())
    if outputs:  # one of them may be the standard output
        terminal.show_verdict(found, stderr=True)
    else:
        terminal.show(found)
    raise Exit(found.exit_status)


def _check_outputs(paths: list[Path], store: Path) -> None:
    ours = {os.path.realpath(store) + suffix for suffix in ("", "-journal", "-wal", "-shm")}
    taken = set()
    for path in paths:
        real = os.path.realpath(path)
        if real in ours:
            raise InputError(f"cannot write {path}: it would overwrite the store")
        files.check_writable(path)
        if real in taken and (path.is_file() or not path.exists()):
            raise InputError(f"cannot write {path}: it is named for two formats")
        taken.add(real)
