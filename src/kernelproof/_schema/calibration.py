"""Measured accumulators: the file that `kernelproof calibrate` writes, and how a contract names one."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from kernelproof._errors import InputError, suggestion
from kernelproof._model.contract import MeasuredAccumulator, TomlTable

from .contract_file import BUILTIN_FOLDER
from .toml_files import read_toml, validate

_FOLDER = BUILTIN_FOLDER / "calibrations"


class Calibration(TomlTable):
    format: Literal[1]
    architecture: str
    device: str
    versions: dict[str, str]
    accumulators: Annotated[dict[str, MeasuredAccumulator], Field(min_length=1)]


def shipped_architectures() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def find_measured(reference: str, contract: Path) -> dict[str, Any]:
    """Gives the keys of ARCHITECTURE:NAME or FILE.toml:NAME, where a file is relative to the contract."""
    place, _, name = reference.rpartition(":")
    context = f"{contract}: implementation.accumulator"
    path = _FOLDER / f"{place}.toml" if place in shipped_architectures() else contract.parent / place
    if not os.path.isfile(path):
        shipped = ", ".join(shipped_architectures())
        raise InputError(
            f"{context}: {place} is no calibration file, and none is shipped for it, only for {shipped}"
        )
    found = validate(Calibration, read_toml(path), path)
    if name not in found.accumulators:
        raise InputError(f"{context}: {place} has no {name!r}; {suggestion(name, found.accumulators)}")
    return found.accumulators[name].model_dump(exclude_defaults=True) | {"architecture": found.architecture}
