"""Importing the operations that a user's Python files define."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kernelproof._errors import InputError, suggestion
from kernelproof._execution import user_kernels
from kernelproof.operations._formula.definition import Definition
from kernelproof.operations._operation import Operation

_roots: set[Path] = set()  # from which the files so far have imported their helpers


@dataclass(frozen=True)
class OwnOperation:
    path: Path
    operation: Operation
    keys: dict[str, Any]  # of its contract


def python_file_of(source: str) -> tuple[str, str] | None:
    """Splits FILE.py:OPERATION. A bare FILE.py has an empty operation, and any other source gives None."""
    file, _, operation = (source, "", "") if source.endswith(".py") else source.rpartition(":")
    return (file, operation) if file.endswith(".py") else None


def find_own(source: str, files: Sequence[Path]) -> OwnOperation | None:
    """Finds an operation by FILE.py:OPERATION, by a FILE.py with just one, or by name in these files."""
    if not (parts := python_file_of(source)):
        return operations_in(files).get(source) if source.isidentifier() else None
    file, name = parts
    found = operations_in([Path(file).expanduser()])
    if not name and len(found) == 1:
        return next(iter(found.values()))
    if name not in found:
        raise InputError(f"{source}: name an operation as FILE.py:OPERATION; {suggestion(name, found)}")
    return found[name]


def operations_in(files: Sequence[Path]) -> dict[str, OwnOperation]:
    found: dict[str, OwnOperation] = {}
    for path in files:
        if not path.is_file():
            raise InputError(f"the file of operations {path} does not exist")
        for definition in _definitions(path.resolve(), path.stat().st_mtime_ns):
            own = _own(path, definition)
            if (name := own.operation.name) in found and not found[name].path.samefile(path):
                raise InputError(f"{path}: the operation {name} is also defined in {found[name].path}")
            found[name] = own
    return found


@cache
def _definitions(path: Path, changed: int) -> list[Definition]:
    _forget_namesakes(user_kernels.package_of(path)[0])
    try:
        module = user_kernels.import_file(path)
    except (Exception, SystemExit) as error:
        raise InputError(f"importing {path} raised {user_kernels.describe(error)}") from None
    if found := [each for each in vars(module).values() if isinstance(each, Definition)]:
        return found
    raise InputError(f"{path} defines no operation; see kernelproof.formula.operation")


def _forget_namesakes(root: Path) -> None:
    """Unloads an earlier file's helper modules where this folder has its own of the same names."""
    names = {each.stem for each in root.iterdir() if each.suffix == ".py" or each.is_dir()}
    theirs = [
        other / f"{name}{suffix}" for other in _roots - {root} for name in names for suffix in ("", ".py")
    ]
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.partition(".")[0] in names else None
        if file and any(map(Path(file).is_relative_to, theirs)):
            del sys.modules[name]
    _roots.add(root)


def _own(path: Path, definition: Definition) -> OwnOperation:
    name = definition.__name__
    if reserved := {"extends", "operation", "variants"}.intersection(definition._contract):
        raise InputError(f"{path}: {name}: {reserved.pop()} is no key of a new operation")
    try:
        keys = json.loads(json.dumps(definition._contract))  # as TOML gives them: lists for tuples
        summary = (definition._formula.__doc__ or "").strip().partition("\n")[0]
        return OwnOperation(path, definition._operation, {"operation": name, "summary": summary} | keys)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: {name}: {error}") from None
