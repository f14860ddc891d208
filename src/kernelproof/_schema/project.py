"""A user's project: the [tool.kernelproof] table of their pyproject.toml."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from kernelproof._errors import InputError
from kernelproof._execution.names import check_name, identity, rebase, rebase_path
from kernelproof._model.contract import TomlTable
from kernelproof._pyproject import find_pyproject
from kernelproof.fixtures._locate import SYNTHETIC

from .toml_files import read_toml, validate

_TABLE = "tool.kernelproof"
_Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]


class _Keys(TomlTable):
    bank: _Text | None = None
    operations: list[_Text] = Field(default_factory=list)
    kernels: dict[str, Any] = Field(default_factory=dict)
    known_failures: list[dict[str, Any]] = Field(default_factory=list)


@dataclass(frozen=True)
class Project:
    """A project's settings, with each path as a command line in the current folder would give it."""

    file: Path | None = None
    kernels: dict[str, list[str]] = field(default_factory=dict)  # with the contracts of each
    bank: str | None = None
    operations: tuple[Path, ...] = ()
    known_failures: list[dict[str, Any]] = field(default_factory=list)  # as they are written

    def contracts_of(self, kernel: str) -> list[str]:
        """Gives the contracts that are declared for a kernel, however it is spelt."""
        wanted = identity(kernel)
        return [each for name, its in self.kernels.items() if identity(name) == wanted for each in its]

    @contextmanager
    def blamed(self, key: str) -> Iterator[None]:
        """Adds the file and this key to the message of any InputError that the block raises."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.file}: {_TABLE}.{key}: {error}") from None


def current_project() -> Project:
    """Gives the project of the current folder, or an empty one."""
    if (file := find_pyproject(Path.cwd())) is None:
        return Project()
    keys = validate(_Keys, read_toml(file).get("tool", {}).get("kernelproof", {}), file, _TABLE)
    root = file.parent
    project = Project(
        file,
        bank=keys.bank and rebase_bank(keys.bank, root),
        operations=tuple(root / Path(each).expanduser() for each in keys.operations),
        known_failures=keys.known_failures,
    )
    for path in project.operations:
        with project.blamed("operations"):
            if not path.is_file():
                raise InputError(f"the file {path} does not exist")
    for kernel, contracts in keys.kernels.items():
        with project.blamed(f'kernels."{kernel}"'):
            check_name(kernel, root)
            if not (contracts and isinstance(contracts, list) and all(map(_is_name, contracts))):
                raise InputError('should be a list of its contracts, such as ["gemm_row"]')
            named = project.kernels.setdefault(rebase(kernel, root), [])
            named += [rebase_contract(each, root) for each in contracts]
    return project


def chosen_bank(named: str | None) -> str | None:
    return current_project().bank if named is None else named


def rebase_contract(contract: str, folder: Path) -> str:
    """Makes a contract's path, given in `folder`, relative to the current one. A plain word is no path."""
    return contract if re.fullmatch(r"[\w-]+", contract) else rebase_path(contract, folder)


def rebase_bank(bank: str, folder: Path) -> str:
    """Makes a bank's path, given in `folder`, usable from the current one. A hub id stays as it is."""
    is_path = (folder / bank).exists() or bank.startswith(".") or bank.endswith((".safetensors", ".json"))
    return str(folder / Path(bank).expanduser()) if is_path and bank not in ("", SYNTHETIC) else bank


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value
