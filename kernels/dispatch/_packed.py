"""Packing a weight into buffers, and noticing when it has changed since."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from kernelproof.kernels._registry import Unavailable
from kernelproof.kernels.dispatch._writes import address, storage_id

Prepack = Callable[[Tensor], tuple[Tensor, Tensor]]


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def pack(prepack: Prepack, weight: Tensor, *buffers: Tensor | None) -> list[Tensor]:
    """Gives codes and scales, in `buffers` where they fit, since a captured graph holds their addresses."""
    if _version(weight) is None:
        raise Unavailable("weight is an inference tensor, whose updates cannot be seen")
    # Outside inference mode, so that the buffers can be written again.
    with torch.inference_mode(False), torch.no_grad():
        if not all(extreme.isfinite() for extreme in weight.aminmax()):
            raise Unavailable("weight has values that are not finite")
        try:
            packed = prepack(weight.detach())
        except ValueError as refusal:
            raise Unavailable(f"weight cannot be packed: {refusal}") from None
        return [
            old.copy_(new) if old is not None and _form(old) == _form(new) else new
            for old, new in zip(buffers, packed, strict=True)
        ]


def matches(prepack: Prepack, weight: Tensor, *buffers: Tensor | None) -> bool:
    """Says whether packing the weight again gives the bits that are in `buffers`. It waits for the device."""
    if weight.is_cuda:  # a write may be under way on another stream
        torch.cuda.synchronize(weight.device)
    return all(
        old is not None and torch.equal(old.view(torch.uint8), new.view(torch.uint8))
        for old, new in zip(buffers, prepack(weight.detach()), strict=True)
    )


class Stamp:
    """What torch records of some tensors, to tell later whether any has changed. It keeps none alive."""

    def __init__(self, *tensors: Tensor | None) -> None:
        self._records = _records(tensors)
        # These keep the storages' identities from being used again, as a freed address soon is.
        self._storages = [StorageWeakRef(t.untyped_storage()) for t in tensors if t is not None]

    def fits(self, *tensors: Tensor | None) -> bool:
        return _records(tensors) == self._records


def _records(tensors: tuple[Tensor | None, ...]) -> list[object]:
    return [(id(t), storage_id(t), address(t), _version(t), _form(t)) for t in tensors if t is not None]


def _form(tensor: Tensor) -> object:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _version(tensor: Tensor) -> int | None:
    """Gives the number of writes in place, or None if they are not counted."""
    try:
        return None if tensor.is_inference() else tensor._version
    except RuntimeError:  # made in inference mode, and given other data since
        return None
