"""What each tensor's memory holds, as a value on the tape.

Values belong to storages, so views need no handling, and a write in place shows in every view. A storage
that has no value here holds exactly what torch has in it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kernelproof._execution.buffers import numpy_dtype, to_numpy
from kernelproof.oracles._tape.values import Value

from .recorder import TorchRecorder, reshaped

Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset
# In any other pair of dtypes, bits are known only where every sound kernel has the same value.
_FLOATS_AND_BITS = ({torch.float32, torch.int32}, {torch.bfloat16, torch.int16}, {torch.float16, torch.int16})


@dataclass
class _Contents:
    tensor: torch.Tensor  # it has every element of the storage once, and keeps the storage alive
    layout: Layout  # the tensor's own at the time, since a view may be changed in place
    value: Value
    flat: Value | None = None  # the value in the order of the storage


class TensorValues:
    """The value on the tape of each storage that is followed."""

    def __init__(self, recorder: TorchRecorder) -> None:
        self._recorder = recorder
        self._contents: dict[int, _Contents] = {}

    def follows(self, tensor: Any) -> bool:
        """Says whether the tensor has a value on the tape."""
        return torch.is_tensor(tensor) and bool(tensor.numel()) and storage_of(tensor) in self._contents

    def assign(self, tensor: torch.Tensor, value: Value) -> None:
        """Gives a value to a tensor that has a storage of its own."""
        self._contents[storage_of(tensor)] = _Contents(tensor.detach(), _layout(tensor), value)

    def read(self, tensor: torch.Tensor) -> Value:
        """Gives the tensor's value, which is a constant if its storage is not followed."""
        if not self.follows(tensor):
            return self._recorder.constant(to_numpy(tensor))
        contents, (shape, strides, offset) = self._contents_as(tensor), _layout(tensor)
        if _layout(tensor) == contents.layout:
            return contents.value
        flat = self._flat(contents)
        if tensor.is_contiguous() and tensor.numel() == flat.shape[0]:
            return reshaped(contents.value if _is_row_major(contents.layout) else flat, shape)
        return self._recorder.add("strided", [flat], shape, flat._step.dtype, (strides, offset))

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        """Records a write. Call it before torch makes the write."""
        whole = whole_storage(tensor)
        if tensor.numel() == whole.numel():
            self.assign(tensor, value)
            return
        flat = self._flat(self._contents_as(tensor)) if self.follows(tensor) else self.read(whole)
        self.assign(whole, self._recorder.put(flat, (_positions(_layout(tensor)),), value))

    def _flat(self, contents: _Contents) -> Value:
        if contents.flat is None:
            contents.flat = reshaped(contents.value, (math.prod(contents.value.shape),))
            if not _is_row_major(contents.layout):
                contents.flat = contents.flat[np.argsort(_positions(contents.layout), axis=None)]
        return contents.flat

    def _contents_as(self, tensor: torch.Tensor) -> _Contents:
        """Gives the storage's contents in this tensor's dtype."""
        contents = self._contents[storage_of(tensor)]
        if contents.tensor.dtype == tensor.dtype:
            return contents
        recorder, old, new = self._recorder, whole_storage(contents.tensor), whole_storage(tensor)
        value, traced = recorder.rounded(self._flat(contents), old.dtype), recorder.constant(to_numpy(new))
        if {old.dtype, new.dtype} in _FLOATS_AND_BITS:
            dtypes = numpy_dtype(old.dtype), numpy_dtype(new.dtype)
            bits = recorder.step("reinterpret", traced, value, dtype=dtypes[1], detail=dtypes)
            return _Contents(new, _layout(new), bits)
        known = recorder.is_as_traced(value, old)
        if old.numel() > new.numel():
            known = recorder.all(reshaped(known[: old.numel() // new.numel() * new.numel()], (len(new), -1)))
        elif old.numel() < new.numel():
            known = known[np.arange(new.numel()) * old.numel() // new.numel()]
        return _Contents(new, _layout(new), recorder.provided(traced, known))


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _layout(tensor: torch.Tensor) -> Layout:
    strides = (stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tuple(tensor.shape), tuple(strides), int(tensor.storage_offset())


def _is_row_major(layout: Layout) -> bool:
    strides = [each for each in layout[1] if each]
    return strides == sorted(strides, reverse=True)


def _positions(layout: Layout) -> np.ndarray:
    """Gives the place of each element in its storage."""
    shape, strides, offset = layout
    return np.asarray(offset + sum(map(np.multiply, np.indices(shape, sparse=True), strides)))
