"""kernelproof replay"""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from . import options

if TYPE_CHECKING:
    from kernelproof._model.contract import Contract

Kernel = Annotated[str, typer.Option("--kernel", metavar="K", help=options.KERNEL_FORMS)]


def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A case that `hunt` or `export` saved.")],
    kernel: Kernel,
    device: options.Device = None,
    timeout: options.Timeout = options.TIMEOUT,
    operation: Annotated[
        str | None, typer.Option(metavar="FILE.py:NAME", help="The case's operation, if it is your own.")
    ] = None,
) -> None:
    """Run a kernel on a saved case.

    Exit status: 0 it passes, 1 a failure or an error, 2 bad input, 3 it was skipped.
    """
    from kernelproof._execution.names import check_name
    from kernelproof._hunting import saved, terminal
    from kernelproof._hunting.target import open_target
    from kernelproof._running.options import Options
    from kernelproof._schema.project import current_project

    check_name(kernel)
    chosen = Options(device=device, timeout=timeout)
    prepared = saved.read(file, operation, current_project().operations)
    with open_target(_as_declared(prepared.contract, kernel), kernel, chosen) as target:
        result = target.run(prepared)
    result.repeat = command(file, kernel, device, timeout, operation)
    raise typer.Exit(terminal.show_case(prepared, result, target.tried))


def _as_declared(saved: "Contract", kernel: str) -> "Contract":
    """Gives a saved contract the path of an equal one in the project, since known failures go by paths."""
    from kernelproof._schema.load import load_contract
    from kernelproof._schema.project import current_project

    project = current_project()
    for source in project.contracts_of(kernel) if project.known_failures else ():
        declared = load_contract(source, project.operations)
        if declared.stated == saved.stated and saved.name in (declared.name, declared.source):
            return replace(saved, source=source)
    return saved


def command(
    file: Path, kernel: str, device: str | None, timeout: float = options.TIMEOUT, source: str | None = None
) -> str:
    """Gives the command that replays a file. `source` names the case's contract."""
    from kernelproof._schema.own_operations import python_file_of

    words = ["kernelproof", "replay", str(file), "--kernel", kernel]
    words += ["--operation", source] if source and python_file_of(source) else []
    words += ["--device", device] if device else []
    words += ["--timeout", f"{timeout:g}"] if timeout != options.TIMEOUT else []
    return shlex.join(words)
