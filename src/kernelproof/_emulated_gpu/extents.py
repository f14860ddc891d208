"""Which bytes belong to a tensor, and which tensors are the host's. Both are noted on its storage."""

import ctypes
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from kernelproof._emulator.memory import Region

_EXTENT, _ON_HOST, _PINNED = "_kernelproof_extent", "_kernelproof_on_host", "_kernelproof_pinned"


@dataclass(frozen=True)
class _Extent:
    operand: str | None
    span: range  # of addresses


def confine(tensor: torch.Tensor, operand: str | None = None) -> None:
    """Marks the rest of this tensor's storage as a guard band, which no launch may touch."""
    with torch._C.DisableTorchFunction():
        vars(tensor.untyped_storage())[_EXTENT] = _Extent(operand, _span(tensor))


def put_on_host(tensor: torch.Tensor) -> None:
    if torch._C._has_storage(tensor):
        vars(tensor.untyped_storage())[_ON_HOST] = True


def is_on_host(tensor: torch.Tensor) -> bool:
    return torch._C._has_storage(tensor) and _ON_HOST in vars(tensor.untyped_storage())


def pin(tensor: torch.Tensor) -> torch.Tensor:
    """Marks this tensor as pinned: it is on the host, and a launch may still touch it."""
    vars(tensor.untyped_storage()).update({_ON_HOST: True, _PINNED: True})
    return tensor


def is_pinned(tensor: torch.Tensor) -> bool:
    return _PINNED in vars(tensor.untyped_storage())


def regions(tensors: Iterable[tuple[str | None, torch.Tensor]]) -> list[Region]:
    """Gives the memory that a launch may touch: for each tensor, all that was allocated with it."""
    found: dict[int, Region] = {}
    for label, tensor in tensors:
        storage = tensor.untyped_storage()
        span = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        extent = vars(storage).get(_EXTENT)
        # An allocation that has since been resized owns its guard band.
        if (
            extent
            and extent.span.start in span
            and (extent.operand or _span(tensor).stop <= extent.span.stop)
        ):
            span, label = extent.span, f"`{extent.operand}`" if extent.operand else label
        if span and len(span) > len(found[span.start].data if span.start in found else ()):
            data = np.frombuffer(memoryview((ctypes.c_char * len(span)).from_address(span.start)), np.uint8)
            kind = f"a {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
            found[span.start] = Region(label or kind, span.start, data)
    return list(found.values())


def _span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.untyped_storage().data_ptr() + tensor.storage_offset() * tensor.itemsize
    return range(start, start + (last + 1) * tensor.itemsize * bool(tensor.numel()))
