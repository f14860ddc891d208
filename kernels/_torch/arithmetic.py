"""Float32 building blocks that avoid torch's shortcuts on a GPU and its slow paths on a CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

_CPU_CHUNK = 1 << 18
_DEVICE_CHUNK = 1 << 26


def row_chunks(matrix: Tensor) -> Iterator[slice]:
    """Splits the rows, so that float32 temporaries fit a CPU's cache and stay bounded elsewhere."""
    n, k = matrix.shape
    step = max(1, (_CPU_CHUNK if matrix.is_cpu else _DEVICE_CHUNK) // k)
    return (slice(start, start + step) for start in range(0, n, step))


def indexable(x: Tensor) -> Tensor:
    """Gives a view that any torch can index, which for FP8 is one of its bytes."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def scale_blocks_(values: Tensor, scale: Tensor) -> Tensor:
    """Multiplies each block of columns by its scale [rows, blocks] in place, and gives the matrix."""
    return values.unflatten(1, (scale.shape[1], -1)).mul_(scale[..., None]).flatten(1)


def divide(values: Tensor, divisor: float) -> Tensor:
    """Gives the true quotient. Given a Python float, a GPU would multiply by its reciprocal."""
    return values / torch.full((), divisor, dtype=torch.float32, device=values.device)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Gives a float32 product that process-wide settings cannot lower to TF32 on a GPU."""
    return (a.double() @ b.double()).float() if a.is_cuda else a @ b


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to E4M3 with saturation. Some versions of torch cast an overflow to NaN."""
    largest = torch.finfo(dtype).max
    return values.float().clamp(-largest, largest).to(dtype)


def widen(values: Tensor) -> Tensor:
    """Gives an exact float32 copy of BF16 or E4M3 values."""
    if values.itemsize > 1 or not values.is_cpu:
        return values.float()
    # A CPU casts FP8 one element at a time, but float16 in vectors. Moved into float16's fields,
    # every code but NaN is its value over a power of two, subnormals included.
    signed = values.view(torch.int8)
    if values.dtype == torch.float8_e4m3fnuz:
        factor, has_nan = 128, signed.min() == -128
    else:
        factor, has_nan = 256, (signed & 0x7F).max() == 0x7F
    if has_nan:
        return values.float()
    return signed.short().mul_(1 << 7).bitwise_and_(~0x4000).view(torch.float16).float().mul_(factor)
