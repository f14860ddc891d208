"""kernelproof list"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelproof._running.selection import Selection


def list_builtins() -> None:
    """Show the contracts and kernels: the built-in ones, and then the project's."""
    from kernelproof._results.terminal import printable
    from kernelproof._running.selection import select
    from kernelproof._schema.project import Project, current_project
    from kernelproof.kernels._registry import BUILTINS

    lines = ["Contracts", *_contracts(select([], [], Project())), "", "Kernels"]
    lines += [f"  {name:{max(map(len, BUILTINS))}}  {kernel.summary}" for name, kernel in BUILTINS.items()]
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
