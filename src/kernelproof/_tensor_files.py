"""Whole safetensors files as NumPy arrays. The library's own NumPy loader knows no FP8 dtype."""

from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, deserialize

_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Gives the file's tensors by name. Raises ValueError, with what is wrong with the file."""
    try:
        stored = dict(sorted(deserialize(path.read_bytes())))
    except SafetensorError as error:
        raise ValueError(str(error).removeprefix("Error while deserializing: ")[:200]) from None
    for name, each in stored.items():
        if each["dtype"] not in _DTYPES:
            raise ValueError(f"{name} has the dtype {each['dtype']}, which kernelproof does not read")
    return {
        name: np.frombuffer(each["data"], _DTYPES[each["dtype"]]).reshape(each["shape"])
        for name, each in stored.items()
    }
