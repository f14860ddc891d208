"""Watching the memory that a kernel allocates for itself."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelproof._emulated_gpu.extents import confine

from .buffers import FINITE_BYTE

_ALLOCATORS = {
    getattr(owner, pattern.format(kind))
    for owner, pattern in ((torch, "{}"), (torch, "{}_like"), (torch.Tensor, "new_{}"))
    for kind in ("empty", "zeros", "ones", "full")
}
_GUARD_BYTES, _MOST_GUARDED = 1 << 18, 16


class GuardedAllocations(TorchFunctionMode):
    """Puts a guard band after each of a call's first allocations. None goes before, so offsets stay zero."""

    def __init__(self) -> None:
        super().__init__()
        self._guarded: list[tuple[torch.Tensor, torch.Size, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling() or func not in _ALLOCATORS or len(self._guarded) == _MOST_GUARDED:
            return made
        special = {"out", "pin_memory", "requires_grad"}.intersection(kwargs or ())
        if special or type(made) is not torch.Tensor or made.layout != torch.strided or made.is_meta:
            return made
        if not made.numel() or not made.is_contiguous():
            return made
        memory = torch.empty(made.nbytes + _GUARD_BYTES, dtype=torch.uint8, device=made.device)
        tensor = memory[: made.nbytes].view(made.dtype).view(made.shape).detach().copy_(made)
        confine(tensor)
        self._guarded.append((tensor, made.shape, memory[made.nbytes :].fill_(FINITE_BYTE)))
        return tensor

    def overrun(self) -> str | None:
        """Describes the first allocation whose guard band was written, if there is one."""
        for tensor, shape, guard in self._guarded:
            if (
                tensor.shape == shape and not (guard == FINITE_BYTE).all()
            ):  # one that was resized owns its guard
                return (
                    f"wrote past a {str(tensor.dtype).removeprefix('torch.')} {list(shape)} that it allocated"
                )
        return None


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Makes `torch.empty` give NaN, by torch's deterministic mode, so that an unwritten element shows."""
    before = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    # The public setter also imports and configures the compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[Dd]eterministic")
            yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
