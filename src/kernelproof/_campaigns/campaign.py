"""Reading a campaign from its file and the command line."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from kernelproof._errors import InputError, suggestion
from kernelproof._execution import names
from kernelproof._model.contract import TomlTable
from kernelproof._running.options import DEFAULT_TIMEOUT, Options
from kernelproof._running.selection import Selection, select
from kernelproof._schema.load import means_builtin
from kernelproof._schema.project import rebase_bank
from kernelproof._schema.toml_files import read_toml, validate

_BUILT_IN = {path.stem: path for path in Path(__file__).parent.glob("*.toml")}
_MOST_MINUTES = 1e6
_Names = Annotated[list[Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]], Field(min_length=1)]


class _Budget(TomlTable):
    cases: Annotated[int, Field(ge=1, lt=100_000)] | None = None
    minutes: Annotated[float, Field(gt=0, le=_MOST_MINUTES)] | None = None


class _CampaignFile(TomlTable):
    contracts: _Names | None = None
    kernels: _Names | None = None
    banks: _Names | None = None
    device: str | None = None
    seed: Annotated[int, Field(ge=0, lt=1 << 62)] = 0
    timeout: Annotated[float, Field(gt=0, lt=1e7)] = DEFAULT_TIMEOUT
    large: bool = False
    known_failures: bool = True
    choices: Annotated[int, Field(ge=0)] = 0
    bank_shapes: bool = False
    budget: _Budget = _Budget()


@dataclass(frozen=True)
class Campaign:
    name: str
    selection: Selection
    labels: dict[str, str]  # each kernel as it was given, by its name in the selection
    banks: list[str]  # none: the default one
    options: Options  # with the budget of cases, and no bank
    minutes: float | None
    choices: int = 0  # how many of AITER's binaries and tiles a run adds, for each architecture
    bank_shapes: bool = False  # probes also run at the shapes of the banks' matrices

    def label(self, kernel: str) -> str:
        return self.labels.get(kernel, kernel)

    @property
    def settings(self) -> dict[str, Any]:
        """Gives the settings that a run cannot change once it has begun."""
        keys = ("seed", "cases", "device", "large", "known_failures")
        own = {"minutes": self.minutes, "bank_shapes": self.bank_shapes or None}
        return {key: getattr(self.options, key) for key in keys} | own


def load_campaign(
    source: str, contracts: list[str], kernels: list[str], banks: list[str], **given: Any
) -> Campaign:
    """Reads a campaign's file. What the command line gives, unless it is None, replaces the file's."""
    path = _locate(source)
    if not (content := read_toml(path)):
        raise InputError(f"{path}: it has no keys; for the defaults, run the campaign `nightly`")
    file = validate(_CampaignFile, content, path)
    here, there = Path.cwd(), path.absolute().parent
    labels: dict[str, str] = {}
    for kernel in kernels or file.kernels or []:
        names.check_name(kernel, here if kernels else there)
        labels.setdefault(_kernel(kernel, here if kernels else there), kernel)
    contracts = [_contract(each, here if contracts else there) for each in contracts or file.contracts or []]
    banks = [rebase_bank(each, here if banks else there) for each in banks or file.banks or []]
    given = {key: value for key, value in given.items() if value is not None}
    if not given.keys() & {"cases", "minutes"}:
        given |= file.budget.model_dump()
    minutes = given.pop("minutes", None)
    if given.get("cases") == 0 or (minutes is not None and not 0 < minutes <= _MOST_MINUTES):
        raise InputError("a budget must be more than 0: --cases below 100000, --minutes at most a million")
    options = Options(None, file.device, None, file.seed, None, file.timeout, file.known_failures, file.large)
    options = replace(options, **given)
    selection = select(contracts, list(labels))
    return Campaign(path.stem, selection, labels, banks, options, minutes, file.choices, file.bank_shapes)


def _locate(source: str) -> Path:
    path = Path(os.path.expanduser(source))
    if source in _BUILT_IN or (source and os.path.exists(path)):
        return _BUILT_IN.get(source, path)
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"the campaign file {path} does not exist")
    raise InputError(f"no campaign is named {source!r}; {suggestion(source, _BUILT_IN)}")


# Paths are made absolute, so that a stored command repeats its case from any folder.


def _contract(name: str, folder: Path) -> str:
    path = folder / os.path.expanduser(name)
    is_path = not means_builtin(name, folder=folder) and ("." in name or "/" in name or os.path.isfile(path))
    return os.path.normpath(path) if is_path else name


def _kernel(name: str, folder: Path) -> str:
    name = names.rebase(name, folder)
    if names.is_program(name):
        return shlex.join(names.command_of(name))
    place, _, function = name.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(place))}:{function}" if place.endswith(".py") else name
