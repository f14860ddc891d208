"""Recorded calls, read back as NumPy arrays and plain data."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from kernelproof._errors import InputError
from kernelproof._tensor_files import read_tensors
from kernelproof._text_files import open_regular

from .file_format import CHECKSUM, FORMAT, RECORD, checksum

_MOST_SPAN = 1 << 32  # elements from the first of a strided tensor to its last


class Argument(NamedTuple):
    name: str
    passed: str  # by "position", by "keyword", or left to its "default"
    value: Any  # with arrays for tensors, and a namespace of its attributes for an object


class Dtype(str):
    """The name of a torch dtype that was an argument."""

    def __repr__(self) -> str:
        return f"torch.{self}"


@dataclass(frozen=True)
class Unsaved:
    """An argument of which only the type was recorded."""

    type_name: str


@dataclass(frozen=True)
class Call:
    path: Path
    function: str
    arguments: list[Argument]  # in the order of the function's signature


def call_files(place: Path) -> list[Path]:
    """Gives the files of a folder of recorded calls, or the one file that is named."""
    if place.is_file():
        return [place]
    try:
        files = sorted(each for each in place.iterdir() if re.fullmatch(r"[^.].*\.safetensors", each.name))
    except OSError as error:
        raise InputError(f"cannot read the calls in {place}: {error.strerror}") from None
    if not files:
        raise InputError(f"{place} holds no recorded calls; `kernelproof record` saves them")
    return files


def read_call(path: Path) -> Call:
    """Gives a call whose arrays have the recorded strides. Raises InputError for any other file."""
    with open_regular(path):
        try:
            return _read(path)
        except (SafetensorError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is damaged, or is not a recorded call: {error!s:.300}") from None


def _read(path: Path) -> Call:
    with safe_open(path, "np") as file:
        metadata = file.metadata() or {}
    if RECORD not in metadata:
        raise InputError(f"{path} is not a call that `kernelproof record` saved")
    record = json.loads(metadata[RECORD])
    if record["format"] > FORMAT:
        raise InputError(f"{path} has format {record['format']}, which needs a newer kernelproof")
    try:
        stored = read_tensors(path)
    except ValueError as error:
        raise InputError(f"cannot use {path}: {error}") from None
    buffers = (stored[name].reshape(-1).view(np.uint8) for name in record["tensors"])
    if metadata.get(CHECKSUM) != checksum(metadata[RECORD], buffers):
        raise ValueError("its checksum does not match")
    tensors, views = {}, dict[str, np.ndarray]()
    for name, each in record["tensors"].items():
        if (view := repr((each, stored[name].dtype))) not in views:  # or else it was passed twice
            views[view] = _strided(stored[name], each["shape"], each["strides"], f"{path}: {name}")
        tensors[name] = views[view]
    arguments = [Argument(a["name"], a["passed"], _value(a["value"], tensors)) for a in record["arguments"]]
    return Call(path, record["function"], arguments)


def _strided(values: np.ndarray, shape: list[int], strides: list[int], what: str) -> np.ndarray:
    """Gives an array with these strides. `values` has one slice of each axis that is broadcast."""
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    if span > _MOST_SPAN:
        raise InputError(f"{what} spans more than the limit of 2^32 elements")
    steps = [stride * values.itemsize for stride in strides]
    array = np.ndarray(shape, values.dtype, np.zeros(span * values.itemsize, np.uint8).data, 0, steps)
    array[(*(slice(None if stride else 1) for stride in strides), ...)] = values
    return array


def _value(described: Any, tensors: dict[str, np.ndarray]) -> Any:
    """Rebuilds an argument from its description in the record."""
    match described:
        case None | bool() | int() | float() | str():
            return described
        case {"tensor": name}:
            return tensors[name]
        case {"dtype": str(name)}:
            return Dtype(name)
        case {"tuple": items}:
            return tuple(_value(each, tensors) for each in items)
        case {"list": items}:
            return [_value(each, tensors) for each in items]
        case {"dict": items}:
            return {key: _value(each, tensors) for key, each in items.items()}
        case {"object": attributes}:
            return SimpleNamespace(**_value({"dict": attributes}, tensors))
        case {"unsaved": str(type_name)}:
            return Unsaved(type_name)
    raise ValueError(f"an argument is {described!r}")
