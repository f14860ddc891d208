"""kernelproof replay"""

import shlex
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from . import options

Kernel = Annotated[
    str, typer.Option("--kernel", metavar="K", help="A built-in name, FILE.py:FUNCTION or MODULE:FUNCTION.")
]
_TIMEOUT = 60.0


def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A case that `hunt` saved.")],
    kernel: Kernel,
    device: options.Device = None,
    timeout: options.Timeout = _TIMEOUT,
) -> None:
    """Run a kernel on a saved case.

    Exit status: 0 it passes, 1 a failure or an error, 2 bad input, 3 it was skipped.
    """
    from rich.console import Console

    from kernelproof._hunting import saved, terminal
    from kernelproof._hunting.quarry import Quarry
    from kernelproof._running.runner import Options
    from kernelproof._running.selection import select

    chosen, setting = Options(device=device, timeout=timeout), saved.read(file)
    select([setting.contract.operation.name], [kernel])  # a misspelt kernel is bad input
    with closing(Quarry(setting.contract, kernel, chosen)) as quarry:
        result = quarry.run(setting)
    result.repeat = command(file, kernel, device, timeout)
    raise typer.Exit(terminal.show_case(Console(), setting, result))


def command(file: Path, kernel: str, device: str | None, timeout: float) -> str:
    words = ["kernelproof", "replay", str(file), "--kernel", kernel]
    words += ["--device", device] if device else []
    words += ["--timeout", f"{timeout:g}"] if timeout != _TIMEOUT else []
    return shlex.join(words)
