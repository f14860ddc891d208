"""kernelproof record"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from kernelproof._errors import InputError
from kernelproof._text import counted


def record(
    function: Annotated[
        str, typer.Argument(metavar="MODULE:FUNCTION", help="Also MODULE:Class.method or FILE.py:FUNCTION.")
    ],
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program to run.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to add the calls to.")],
    max_calls: Annotated[int, typer.Option(metavar="N", help="The most calls to keep.")] = 64,
    max_mb: Annotated[float, typer.Option(metavar="MB", help="The most megabytes to keep.")] = 1000,
) -> None:
    """Run a program, and save a sample of its calls of one function for `check --calls`.

    Exit status: the program's, or 2 for bad input or if the program succeeded and no call was saved.
    """
    from kernelproof._recording import launch

    if not (1 <= max_calls <= 10_000 and 0 < max_mb < 1e9):
        raise InputError("--max-calls must be from 1 to 10000, and --max-mb a positive number below 1e9")
    recorded = launch.record(function, out, command, max_calls, int(max_mb * 1e6))
    reasons = "; ".join(recorded.reasons)
    if not recorded.files:
        print(f"error: no call of {function} was saved: {reasons}", file=sys.stderr)
        raise typer.Exit(recorded.status or 2)
    calls, size = counted(len(recorded.files), "call"), sum(file.stat().st_size for file in recorded.files)
    print(f"Saved {calls} of {function} in {out} ({size / 1e6:.1f} MB).", file=sys.stderr)
    if reasons:
        print(f"Some calls were left out: {reasons}.", file=sys.stderr)
    raise typer.Exit(recorded.status)
