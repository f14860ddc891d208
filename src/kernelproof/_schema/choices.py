"""The contracts `CONTRACT@ARCHITECTURE-CHOICE`, which pin one of the installed AITER's binaries or tiles."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from kernelproof._errors import InputError
from kernelproof._model.environment import EMULATED
from kernelproof.kernels._registry import BUILTINS, Unavailable


@dataclass(frozen=True)
class ChoiceContract:
    kernel: str
    keys: dict[str, Any]  # as a contract file would have them
    binaries: tuple[Path, ...]


def names_choices(name: str) -> bool:
    """Says whether a name or a pattern has the form CONTRACT@CHOICE, and is not a path."""
    return "@" in name and not any(mark in name for mark in "./:") and not Path(name).exists()


@cache
def every_choice() -> dict[str, ChoiceContract]:
    """Gives the contract of each binary and tile, by its name. Raises Unavailable if there is no AITER."""
    found = {}
    for kernel, builtin in BUILTINS.items():
        for architecture in EMULATED:
            for choice in builtin.choices(architecture):
                pin = f"{architecture}-{choice.name}"
                keys = {"summary": f"{choice.contract} with {choice.name}", "cases": 1, "sweep": False}
                keys |= choice.keys | {"extends": choice.contract, "kernels": [kernel], "choice": pin}
                found[f"{choice.contract}@{pin}"] = ChoiceContract(kernel, keys, choice.binaries)
    return found


def matching_choices(pattern: str) -> list[str]:
    """Gives the names that a pattern with * and ? stands for. An empty contract before the @ is any."""
    try:
        names = [
            name
            for name in every_choice()
            if fnmatchcase(name, f"*{pattern}" if pattern[0] == "@" else pattern)
        ]
    except Unavailable as reason:
        raise InputError(f"{pattern} names a binary or tile of AITER's, and there is {reason}") from None
    if not names:
        raise InputError(
            f"the installed AITER has no choice {pattern}; `kernelproof list --choices` shows them"
        )
    return names
