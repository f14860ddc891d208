"""kernelproof list"""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from kernelproof._errors import InputError

if TYPE_CHECKING:
    from kernelproof._running.selection import Selection


def list_builtins(
    choices: Annotated[
        bool, typer.Option("--choices", help="Show the contract for each of AITER's binaries and tiles.")
    ] = False,
) -> None:
    """Show the contracts and kernels: the built-in ones, AITER's judged binaries, and the project's."""
    from kernelproof._results.terminal import printable
    from kernelproof._running.selection import select
    from kernelproof._schema.project import Project, current_project
    from kernelproof.kernels._registry import BUILTINS, Broken, Unavailable

    from . import choices as aiter

    if choices:
        try:
            return print("\n".join(aiter.choices()))
        except Unavailable as reason:
            raise InputError(str(reason)) from None
    lines = ["Contracts", *_contracts(select([], [], Project())), "", "Kernels"]
    lines += [f"  {name:{max(map(len, BUILTINS))}}  {kernel.summary}" for name, kernel in BUILTINS.items()]
    with suppress(Unavailable, Broken):  # `doctor` says why
        lines += ["", *aiter.families()]
    project = current_project()
    if project.kernels or project.operations:
        lines += ["", f"This project's, from {project.file}", *_contracts(select([], [], project))]
    print(printable("\n".join(lines)))


def _contracts(selection: "Selection") -> Iterator[str]:
    width = max((len(contract.name) for contract in selection.contracts), default=0)
    kernels = {contract.name: its for contract, its in selection.pairs}
    for contract in selection.contracts:
        yield f"  {contract.name:{width}}  {contract.summary}"
        yield f"  {'':{width}}  kernels: {', '.join(kernels.get(contract.name, ['none']))}"
