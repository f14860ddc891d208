"""Tensors between guard bands, so that a stray read spoils the result and a stray write is seen."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch

from kernelproof._model.job import Job
from kernelproof.kernels._registry import Kernel

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LEAST_GUARD, _MOST_GUARD = 1 << 16, 1 << 22
FINITE_BYTE = 0x5A  # guards what a kernel writes, since a stray write is often itself NaN
Dims = tuple[int, ...]


def _contiguous(shape: Dims) -> Dims:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


def _swapped(dims: Dims) -> Dims:
    return (*dims[:2][::-1], *dims[2:])


def _last_swapped(dims: Dims) -> Dims:
    return (*dims[:-2], *dims[-2:][::-1])


def _channels_last(shape: Dims) -> Dims:
    strides = _contiguous((*shape[:1], *shape[2:], *shape[1:2]))
    return (strides[0], 1, *strides[1:-1])[: len(shape)]


# The strides of each layout, from the shape.
LAYOUTS: dict[str, Callable[[Dims], Dims]] = {
    "contiguous": _contiguous,
    "with padded rows": lambda shape: _contiguous((*shape[:-1], shape[-1] + 16)),
    "as one of two slices of a buffer": lambda shape: (2 * math.prod(shape[1:]), *_contiguous(shape[1:])),
    "with a step of 2": lambda shape: tuple(2 * stride for stride in _contiguous(shape)),
    "transposed": lambda shape: _contiguous(shape[::-1])[::-1],
    "transposed, with padded columns": lambda shape: _contiguous((*shape[:0:-1], shape[0] + 16))[::-1],
    "with its second axis innermost": _channels_last,
    "with its first two axes swapped": lambda shape: _swapped(_contiguous(_swapped(shape))),
    "with its last two axes swapped": lambda shape: _last_swapped(_contiguous(_last_swapped(shape))),
}
BROADCAST = "broadcast along its first axis"
UNALIGNED = "starting one element past an aligned address"
_STRIDES = LAYOUTS | {BROADCAST: lambda shape: (0, *_contiguous(shape[1:])), UNALIGNED: _contiguous}


def nan_byte(dtype: torch.dtype) -> int:
    """Gives a byte that fills a float tensor with NaN, or an index tensor with zeros."""
    return 0 if not (dtype.is_floating_point or dtype.is_complex) else 0x80 if "fnuz" in str(dtype) else 0xFF


def holds_floats(value: object) -> bool:
    """Says whether an argument is an array that can hold no indices and no mask."""
    return isinstance(value, np.ndarray) and value.dtype.kind not in "iub"


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Gives a copy of the tensor as an array. Raises TypeError for a dtype that NumPy lacks."""
    if tensor.element_size() not in _INTEGERS:
        raise TypeError(str(tensor.dtype).removeprefix("torch."))
    dtype = numpy_dtype(tensor.dtype)
    integers = tensor.detach().resolve_conj().resolve_neg().view(_INTEGERS[tensor.element_size()])
    return integers.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy().view(dtype)


def result_to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Copies a kernel's result. Packed FP4, which NumPy lacks, becomes its bytes."""
    return to_numpy(tensor.view(torch.uint8) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """Gives a tensor on the CPU that shares the array's memory."""
    integers = np.ascontiguousarray(array).view("u1" if array.itemsize == 1 else f"i{array.itemsize}")
    return torch.from_numpy(integers).view(getattr(torch, array.dtype.name)).reshape(array.shape)


def call_plainly(kernel: Kernel, job: Job) -> list[np.ndarray] | None:
    """Gives the outputs of a trusted kernel on the CPU, with no guards, or None if it raises."""
    values = {
        name: to_torch(each) if isinstance(each, np.ndarray) else each for name, each in job.arguments.items()
    }
    values |= {name: values[name].clone() for name in job.in_place}
    try:
        returned = kernel(*values.values())
    except Exception:
        return None
    return [
        result_to_numpy(each)
        for each in (*results_of(job, returned), *(values[name] for name in job.in_place))
    ]


def results_of(job: Job, returned: Any) -> list[Any]:
    """Gives what a call returned as a list of results, which is empty if the job ignores them."""
    if not job.has_results:
        return []
    return list(returned) if isinstance(returned, tuple | list) and len(returned) > 1 else [returned]


class Buffer:
    """A tensor between two guard bands, with a copy of its memory from before the kernel's call."""

    def __init__(
        self, shape: Dims, dtype: torch.dtype, device: str, layout: str | Dims, guard_byte: int
    ) -> None:
        """Allocates the tensor in a layout, which is given by its name or its strides."""
        self._shape, self._dtype = shape, dtype
        self._strides = _STRIDES[layout](shape) if isinstance(layout, str) else layout
        size = dtype.itemsize
        span = size * (
            1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, self._strides, strict=True))
        )
        # Room for a tile of 128 stray rows, in whole pages so that the tensor is aligned as a fresh one is.
        guard = min(
            max(-(-128 * size * max(self._strides, default=1) // 4096) * 4096, _LEAST_GUARD), _MOST_GUARD
        )
        self._offset = guard // size + (layout == UNALIGNED)
        self._bytes = torch.full(
            (2 * guard + -(-span // 8) * 8,), guard_byte, dtype=torch.uint8, device=device
        )
        self._before = self._bytes
        self.tensor = self._inside(self._bytes).view(dtype)
        self._address = self.tensor.data_ptr()

    @classmethod
    def holding(cls, array: np.ndarray, device: str, layout: str | Dims, written: bool) -> "Buffer":
        dtype = getattr(torch, array.dtype.name)
        buffer = cls(array.shape, dtype, device, layout, FINITE_BYTE if written else nan_byte(dtype))
        buffer.write(array)
        return buffer

    def write(self, array: np.ndarray) -> None:
        self._copy(self._bytes, to_torch(array).view(_INTEGERS[array.itemsize]))
        self._before = self._bytes.clone()

    def overwrite(self, other: "Buffer") -> None:
        """Copies on the device, without waiting for it and without changing what `damage` compares with."""
        self._inside(self._bytes).copy_(other._inside(other._bytes))

    def poison(self, byte: int) -> None:
        """Sets every byte of the tensor."""
        size = self._dtype.itemsize
        self.write(np.full((*self._shape, size), byte, np.uint8).view(f"i{size}")[..., 0])

    def read(self) -> np.ndarray:
        return to_numpy(self._inside(self._bytes).view(self._dtype))

    def damage(self, may_change: bool) -> str | None:
        """Describes what a kernel did to this buffer that it must not, if it did anything."""
        tensor = self.tensor
        now = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr()
        if now != (self._shape, self._strides, self._dtype, self._address):
            return "changed the shape, strides or storage of"
        if _same(self._bytes, self._before):
            return None
        changed = not torch.equal(self._inside(self._bytes), self._inside(self._before))
        self._copy(self._before, self._inside(self._bytes))
        if not _same(self._bytes, self._before):
            return "wrote outside"
        return "changed the input" if changed and not may_change else None

    def _copy(self, memory: torch.Tensor, integers: torch.Tensor) -> None:
        once = tuple(slice(None if stride else 1) for stride in self._strides)  # along a broadcast axis
        self._inside(memory)[once].copy_(integers[once])

    def _inside(self, memory: torch.Tensor) -> torch.Tensor:
        return memory.view(_INTEGERS[self._dtype.itemsize]).as_strided(
            self._shape, self._strides, self._offset
        )


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a.view(torch.int64), b.view(torch.int64))
