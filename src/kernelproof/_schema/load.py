"""Finding a contract by its name or its file, and following its `extends`."""

import os
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kernelproof._errors import InputError, suggestion
from kernelproof._model.contract import Contract
from kernelproof.operations import OPERATIONS

from .calibration import find_measured
from .choices import every_choice, matching_choices, names_choices
from .contract_file import BUILTIN_FOLDER, ContractFile
from .own_operations import OwnOperation, find_own, operations_in, python_file_of
from .resolve import MergedKeys, resolve
from .toml_files import read_toml, validate

_MOST_FILES = 64


class _Place(NamedTuple):
    """Where a contract's keys are written: at the top of a file, or in one of its variants."""

    path: Path
    variant: str = ""

    @property
    def name(self) -> str:
        return self.variant or self.path.stem

    @property
    def label(self) -> Path:
        return Path(f"{self.path}:{self.variant}") if self.variant else self.path


def builtin_names() -> list[str]:
    """Gives the built-in contracts in the order of the operations, each before its variants."""
    return list(_builtins())


def means_builtin(name: str, operations: Sequence[Path] = (), folder: Path = Path()) -> bool:
    """Says whether a user means a built-in contract. Their own operation or file of that name wins."""
    return name in _builtins() and name not in operations_in(operations) and not _is_contract(folder / name)


def _is_contract(path: Path) -> bool:
    """Tells a contract from another file of its name, such as a kernel's program."""
    try:
        keys = read_toml(path) if path.is_file() else {}
    except InputError:
        return False
    return keys.get("extends", path.name) != path.name or "operation" in keys


@cache
def _builtins() -> dict[str, _Place]:
    places = [
        _Place(path, each)
        for path in BUILTIN_FOLDER.glob("*.toml")
        for each in ("", *read_toml(path).get("variants", ()))
    ]
    places.sort(key=lambda place: ([not place.name.startswith(each) for each in OPERATIONS], place.name))
    return {place.name: place for place in places}


def load_contract(source: str, operations: Sequence[Path] = ()) -> Contract:
    """Loads a contract. `operations` are the Python files whose operations it may name."""
    if not names_choices(source) and (own := find_own(source, operations)):
        chain, name = {_Place(own.path): own.keys}, own.operation.name
    else:
        chain, own = _chain(_locate(source, Path(), ""), operations)
        name = next(iter(chain)).name
    merged = MergedKeys(next(iter(chain)).label)
    for place, content in reversed(chain.items()):
        merged.overlay(place.label, content)
    lineage = tuple(place.name for place in chain if place.path.parent == BUILTIN_FOLDER)
    return replace(resolve(merged, source, lineage, own.operation if own else None), name=name)


def restore_contract(
    stated: dict[str, Any],
    lineage: tuple[str, ...],
    path: Path,
    own: Contract | None = None,
    needs_own: bool = False,
) -> Contract:
    """Rebuilds a contract from the `stated` keys that a file kept. `own` has a user's operation."""
    name = stated.get("operation")
    theirs = own.operation if own and own.is_own and own.operation.name == name else None
    if not theirs and (needs_own or name not in OPERATIONS):
        raise InputError(
            f"{path}: its operation {name!r} is not built in; name it with --operation FILE.py:NAME"
        )
    merged = MergedKeys(path)
    merged.overlay(path, stated)
    return resolve(merged, str(path), lineage, theirs)


def amend_contract(contract: Contract, keys: dict[str, Any]) -> Contract:
    """Gives the contract under its own name, with these keys added or replaced."""
    amended = restore_contract(contract.stated | keys, contract.lineage, Path(contract.source), contract)
    return replace(amended, name=contract.name, source=contract.source, unasked=contract.unasked)


def _locate(source: str, folder: Path, context: str) -> _Place:
    if means_builtin(source, folder=folder):
        return _builtins()[source]
    if names_choices(source):
        if matching_choices(source) != [source]:
            raise InputError(f"{context}{source} is a pattern, and one contract is needed here")
        return _Place(BUILTIN_FOLDER / source)
    if python_file_of(source):
        raise InputError(
            f"{context}a contract imports no code: list the file under `operations` in the "
            "[tool.kernelproof] of pyproject.toml, and give the operation's name alone"
        )
    path = folder / os.path.expanduser(source)
    if source and os.path.exists(path):
        return _Place(path)
    file, _, variant = source.rpartition(":")
    if variant and os.path.isfile(its := folder / os.path.expanduser(file)):
        return _Place(its, variant)
    if path.suffix or len(Path(source).parts) > 1:
        raise InputError(f"{context}the contract file {repr(str(path))[1:-1]:.500} does not exist")
    raise InputError(f"{context}no contract is named {source!r}; {suggestion(source, builtin_names())}")


def _chain(
    place: _Place, operations: Sequence[Path]
) -> tuple[dict[_Place, dict[str, Any]], OwnOperation | None]:
    """Gives a contract's keys and its parents', nearest first, and the user's operation that they are for."""
    chain: dict[_Place, dict[str, Any]] = {}
    while True:
        path, (chain[place], siblings) = place.path, _read(place)
        file = validate(ContractFile, chain[place], place.label)
        parent, accumulator, child = file.extends, file.implementation.accumulator, place.label
        if isinstance(accumulator, str) and ":" in accumulator:
            chain[place]["implementation"]["accumulator"] = find_measured(accumulator, path)
        wanted = parent or file.operation or ""
        own = None if path.parent == BUILTIN_FOLDER else operations_in(operations).get(wanted)
        if place.variant and (parent is None or parent in siblings):
            place = _Place(path, parent or "")
        elif own or parent is None:
            return chain | ({_Place(own.path): own.keys} if own and parent else {}), own
        else:
            place = _locate(parent, path.parent, f"{child}: extends: ")
        if any(
            place.variant == each.variant and place.path.resolve() == each.path.resolve() for each in chain
        ):
            raise InputError(
                f"{child}: extends: a cycle: {' -> '.join(str(each.label) for each in (*chain, place))}"
            )
        if len(chain) == _MOST_FILES:
            raise InputError(
                f"{next(iter(chain)).label}: extends: a chain past the limit of {_MOST_FILES} files"
            )


def _read(place: _Place) -> tuple[dict[str, Any], list[str]]:
    """Gives the keys that are written at this place, and the names of its file's variants."""
    if place.path.parent == BUILTIN_FOLDER and names_choices(place.name):
        return deepcopy(every_choice()[place.name].keys), []
    content = read_toml(place.path)
    variants = validate(ContractFile, content, place.path).variants
    content.pop("variants", None)
    for name, keys in variants.items():
        if validate(ContractFile, keys, _Place(place.path, name).label).variants:
            raise InputError(f"{place.path}:{name}: variants: a variant has none, but another may extend it")
    if place.variant and place.variant not in variants:
        hint = suggestion(place.variant, variants) if variants else "it has none"
        raise InputError(f"{place.path} has no variant {place.variant!r}; {hint}")
    return variants.get(place.variant, content), list(variants)
