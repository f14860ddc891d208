"""A call's arguments, taken apart into tensors and plain data, and written as the bytes of a file."""

import enum
import json
import numbers
from typing import Any

import numpy as np
import torch

from .file_format import CHECKSUM, FORMAT, RECORD, checksum

_MOST_ITEMS = 4096  # of a tuple, a list or a dict
_MOST_DEPTH = 12
_OF_EVERY_MODULE = set(vars(torch.nn.Module()))
_RECEIVERS = ("self", "cls", "ctx")  # these count as objects even with no attribute, and never as operands


class Unsaveable(Exception):
    """A call cannot be saved, for the reason given."""


class Snapshot:
    """Describes the arguments without reading any tensor, which only `to_bytes` does."""

    def __init__(self, arguments: list[tuple[str, str, Any]]) -> None:
        """Takes the name of each argument, how it was passed, and its value."""
        self._tensors: dict[str, torch.Tensor] = {}
        self._flags: list[tuple[str, Any]] = []
        self._arguments = [
            {"name": name, "passed": passed, "value": self._describe(value, name, 0)}
            for name, passed, value in arguments
        ]
        if not self._tensors:
            raise Unsaveable("no argument is a torch tensor")

    def layout(self) -> str:
        """Gives a text that is equal for calls that differ only in their values, numbers and strings."""
        return repr(([(t.dtype, *t.shape, t.stride()) for t in self._tensors.values()], self._flags))

    def family(self) -> str:
        """Gives a text that is equal for layouts whose sizes lie between the same powers of two."""
        tensors = [
            (t.dtype, t.is_contiguous(), [size.bit_length() for size in t.shape])
            for t in self._tensors.values()
        ]
        return repr((tensors, self._flags))

    def size(self) -> int:
        """Gives the bytes that the tensors take in the file."""
        return sum(_without_repeats(each).nbytes for each in self._tensors.values())

    def to_bytes(self, function: str) -> bytes:
        """Gives the safetensors file, with the values that the tensors have now."""
        from safetensors.torch import save

        storages: dict[tuple[torch.device, int], int] = {}
        layouts = {
            name: {
                "shape": each.shape,
                "strides": each.stride(),
                "storage": storages.setdefault(
                    (each.device, each.untyped_storage().data_ptr()), len(storages)
                ),
                "offset": each.storage_offset(),
                "device": str(each.device),
            }
            for name, each in self._tensors.items()
        }
        record = json.dumps(
            {"format": FORMAT, "function": function, "arguments": self._arguments, "tensors": layouts}
        )
        copies = {name: _copy(each) for name, each in self._tensors.items()}
        buffers = (each.as_strided([each.numel()], [1]).view(torch.uint8).numpy() for each in copies.values())
        return save(copies, {RECORD: record, CHECKSUM: checksum(record, buffers)})

    def _describe(self, value: Any, path: str, depth: int, opens_objects: bool = True) -> Any:
        """Gives the value as JSON. A tensor is kept aside, under its path."""
        if isinstance(value, torch.Tensor):
            _check_readable(value, path)
            self._tensors[path] = value
            return {"tensor": path}
        if value is None or isinstance(value, bool | np.bool_):
            self._flags.append((path, value))
            return None if value is None else bool(value)
        if isinstance(value, str):
            return value
        if isinstance(value, numbers.Real):
            return int(value) if isinstance(value, numbers.Integral) else float(value)
        if isinstance(value, torch.dtype):
            self._flags.append((path, value))
            return {"dtype": str(value).removeprefix("torch.")}
        if depth < _MOST_DEPTH and isinstance(value, tuple | list) and len(value) <= _MOST_ITEMS:
            items = [self._describe(v, f"{path}.{i}", depth + 1, False) for i, v in enumerate(value)]
            return {"tuple" if isinstance(value, tuple) else "list": items}
        if depth < _MOST_DEPTH and isinstance(value, dict) and len(value) <= _MOST_ITEMS:
            if all(isinstance(key, str) and "." not in key for key in value):
                return {
                    "dict": {k: self._describe(v, f"{path}.{k}", depth + 1, False) for k, v in value.items()}
                }
        elif depth < _MOST_DEPTH and opens_objects and (attributes := _attributes(value, path)):
            described = {
                name: self._describe(each, f"{path}.{name}", depth + 1, isinstance(each, torch.nn.Module))
                for name, each in attributes.items()
            }
            return {"object": described}
        return {"object": {}} if path in _RECEIVERS else {"unsaved": type(value).__name__}


def _attributes(value: Any, path: str) -> dict[str, Any]:
    """Gives an object's public attributes. The one whose method is recorded has its private ones too.

    Submodules are included only for that object too.
    """
    if isinstance(value, type | enum.Enum):
        return {}
    found = dict(getattr(value, "__dict__", {}))
    if isinstance(value, torch.nn.Module):
        found |= value._parameters | value._buffers
        found |= value._modules if path.partition(".")[0] == "self" else {}
    private = set(found) - _OF_EVERY_MODULE if path in _RECEIVERS else ()
    return {name: each for name, each in found.items() if not name.startswith("_") or name in private}


def _check_readable(tensor: torch.Tensor, name: str) -> None:
    if tensor.is_meta or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        kind = "meta tensor" if tensor.is_meta else type(tensor).__name__
        raise Unsaveable(f"{name} is a {kind}, which has no values of its own")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Unsaveable(f"{name} is a sparse, nested or quantized tensor")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unsaveable("a CUDA graph was being captured")


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Gives a view with one slice along each axis that is broadcast."""
    sizes = [
        size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tensor.detach().as_strided(sizes, tensor.stride())


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """Gives a dense copy on the CPU. Narrow dtypes go as bytes, since torch cannot copy them all."""
    source = _without_repeats(tensor)
    source = source.view(torch.uint8) if tensor.itemsize == 1 else source
    copy = torch.empty(source.shape, dtype=source.dtype, device="cpu").copy_(source)
    return copy.view(tensor.dtype)
