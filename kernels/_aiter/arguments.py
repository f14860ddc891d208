"""What the adapters share: refusals of what AITER would misread, and its way of passing a scale."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from kernelproof.kernels._aiter.target import Target


def require_contiguous(last: int | None = None, /, **tensors: Tensor) -> None:
    """Refuses tensors that are not contiguous, or with `last` not so in that many last dimensions."""
    for name, tensor in tensors.items():
        inner = tensor if last is None else tensor[(0,) * (tensor.ndim - last)]
        if not inner.is_contiguous():
            what = (
                "it" if last is None else f"its last {last} dimensions" if last > 1 else "its last dimension"
            )
            raise ValueError(f"{name} has strides {tensor.stride()}, but AITER needs {what} contiguous")


def require_no_broadcast(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if 0 in tensor.stride():
            raise ValueError(f"{name} has strides {tensor.stride()}, but AITER assumes that none is 0")


def require_native_fp8(name: str, tensor: Tensor, target: Target) -> None:
    """Refuses any FP8 but the GPU's own. The HIP operators take bytes, and would misread it."""
    if tensor.dtype != target.fp8:
        raise ValueError(
            f"{name} is {tensor.dtype}, but AITER's FP8 on {target.architecture} is {target.fp8}"
        )


def require_powers_of_two(least: int, **sizes: int) -> None:
    for name, size in sizes.items():
        if size < least or size & (size - 1):
            raise ValueError(f"{name} is {size}, but AITER needs a power of two from {least} up")


def scale_tensor(scale: float, like: Tensor) -> Tensor:
    return torch.full((1,), scale, dtype=torch.float32, device=like.device)


@contextmanager
def refusing_large_tiles() -> Iterator[None]:
    """Turns Triton's error for a tile that does not fit into a refusal, which a known failure can cover."""
    from triton.runtime.errors import OutOfResources

    try:
        yield
    except OutOfResources as error:
        raise ValueError(f"AITER's tile does not fit this GPU: {error}") from None
