"""The gate's limits: the shipped ones, unless a user's file overrides them."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from kernelproof._errors import InputError
from kernelproof._model.contract import TomlTable
from kernelproof._schema.toml_files import read_toml, validate

_DEFAULTS = Path(__file__).with_name("limits.toml")
_Share = Annotated[float, Field(ge=0, le=1)]


class GateLimits(TomlTable):
    alpha: Annotated[float, Field(gt=0, le=0.5)]
    min_control_accuracy: _Share
    max_control_invalid: _Share
    max_drop: _Share
    same_prompts: bool


def load_limits(path: Path | None) -> GateLimits:
    path = path or _DEFAULTS
    if not (declared := read_toml(path)):  # the defaults must not stand in unnoticed
        raise InputError(f"{path} declares no limit")
    return validate(GateLimits, read_toml(_DEFAULTS) | declared, path)
