"""The safetensors files that a program reads and writes.

The library's NumPy side has no FP8, and only its newest releases know the FNUZ dtypes at all.
"""

import json
import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MOST_HEADER_BYTES = 1 << 20


def write(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """The widest elements go first, so that each tensor is aligned to its own."""
    header: dict[str, Any] = {"__metadata__": metadata}
    ordered, end = sorted(tensors.items(), key=lambda item: -item[1].itemsize), 0
    for name, tensor in ordered:
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, tensor in ordered:
            file.write(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)


def read(path: Path) -> dict[str, np.ndarray]:
    """Raises ValueError, with what is wrong with the file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        entries, end = _entries(file, size), 0
        for begin, stop, name, dtype, shape in entries:
            if begin != end or stop - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the data_offsets of {name} overlap, leave a gap or do not fit its shape")
            end = stop
        if size != file.tell() + end:
            raise ValueError(f"it has {size} bytes, and its header promises {file.tell() + end}")
        return {
            name: np.fromfile(file, np.uint8, stop - begin).view(dtype).reshape(shape)
            for begin, stop, name, dtype, shape in entries
        }


def _entries(file: BinaryIO, size: int) -> list[tuple[int, int, str, np.dtype, list[int]]]:
    """In the order of their data."""
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > size or length > _MOST_HEADER_BYTES:
        raise ValueError(f"its {size} bytes do not start with a whole header")
    try:
        header = json.loads(file.read(length), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its header is not valid JSON: {error}") from None
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    header.pop("__metadata__", None)
    entries = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if all(
                type(each) is int and each >= 0 for each in (*shape, begin, end)
            ):
                if dtype not in _DTYPES:
                    raise ValueError(f"{name} has the unknown dtype {dtype}")
                entries.append((begin, end, name, _DTYPES[dtype], shape))
            case _:
                raise ValueError(f"{name} lacks a valid dtype, shape or data_offsets")
    return sorted(entries, key=lambda entry: entry[:2])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice")
    return content
