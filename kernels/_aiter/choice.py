"""One binary or tile among those that a wrapper of AITER's chooses from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Choice:
    """An adapter's module lists these in `choices(architecture)`, and each becomes a contract of its own."""

    name: str  # the binary's file stem, or a label of the tile, in letters, digits, _ and -
    contract: str  # the built-in one that it extends
    keys: dict[str, Any]  # of its contract, above all the few small shapes that it takes
    binaries: tuple[Path, ...] = ()  # the code objects that it launches


def no_binary(operands: str, pinned: str | None) -> ValueError:
    """Gives the refusal of operands that no binary takes, or not the one that the contract pins."""
    if pinned:
        return ValueError(f"the contract pins the binary {pinned}, which is not for {operands}")
    return ValueError(f"AITER has no assembly for {operands}")
