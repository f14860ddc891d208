"""Why a call is outside a kernel's contract. Each guard returns a reason or None, and reads no contents."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernelproof.kernels.dispatch._writes import address

_ALIGNMENT = 16  # bytes: the kernels' widest load
_FLOAT32 = torch.finfo(torch.float32)


def operand(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> str | None:
    if tensor.is_meta:
        return f"{name} is on the meta device"
    if tensor.device != device:
        return f"{name} is on {tensor.device}, not {device}"
    if tensor.dtype != torch.bfloat16:
        return f"{name} is {tensor.dtype}, not torch.bfloat16"
    if not _is_plain(tensor):
        return f"{name} is not a plain dense tensor"
    if tensor.shape != shape:
        return f"{name} has shape {list(tensor.shape)}, not {list(shape)}"
    if not tensor.is_contiguous():
        return f"{name} is not contiguous"
    if address(tensor) % _ALIGNMENT:
        return f"{name} is not aligned to {_ALIGNMENT} bytes"
    return None


def _is_plain(tensor: Tensor) -> bool:
    """Says whether its memory holds its values. That of a Parameter's subclass does, but no DTensor's."""
    return (
        tensor.layout == torch.strided
        and not tensor.is_nested
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def mode(tensors: Iterable[Tensor], device: torch.device) -> str | None:
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    backward = torch.is_grad_enabled()
    if any((backward and t.requires_grad) or forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        return "a gradient is needed"
    return None


def epsilon(value: float) -> str | None:
    if _FLOAT32.smallest_normal <= value <= _FLOAT32.max:
        return None
    return f"epsilon is {value}, not a finite float32 from 2^-126 up"
