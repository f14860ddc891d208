"""Launching AMD machine code on the CPU."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelproof._emulated_gpu import gpu
from kernelproof._emulator.code_object import load

__all__ = ["launch"]


def launch(
    code_object: bytes | str | os.PathLike[str],
    name: str | None,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    arguments: Sequence[Any] | bytes,
    shared_memory: int = 0,
) -> None:
    """Runs a kernel of a gfx942 or gfx950 code object in the emulator, and returns when it has ended.

    `name` may be None if the code object has one kernel. `grid` counts workgroups, and `block` their threads.
    Each argument is a tensor, a number, None for a null pointer, or the bytes of a struct. One `bytes` in
    place of the list is the whole argument segment, with addresses that `data_ptr` gave during a check.
    """
    code = load(code_object if isinstance(code_object, bytes) else Path(code_object).read_bytes())
    device = gpu.active() or gpu.Gpu(code.architecture)
    device.launch(code, name, _three(grid), _three(block), arguments, shared_memory)


def _three(sizes: int | Sequence[int]) -> tuple[int, int, int]:
    given = [sizes] if isinstance(sizes, int) else [int(each) for each in sizes]
    if not 1 <= len(given) <= 3:
        raise TypeError(f"a grid or a block has one to three sizes, not {len(given)}")
    x, y, z, *_ = *given, 1, 1
    return x, y, z
