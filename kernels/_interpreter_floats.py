"""Reading and rounding the interpreter's floats, which holds BF16 and FP8 as unsigned integers."""

import ml_dtypes
import numpy as np

# By Triton's names. NumPy has no type for these.
STORED_AS_BITS: dict[str, type] = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
FLOATS: dict[str, type] = {**STORED_AS_BITS, "fp16": np.float16, "fp32": np.float32, "fp64": np.float64}

_FP8_VALUES = {
    name: np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    for name, dtype in STORED_AS_BITS.items()
    if name != "bf16"
}


def unpack(data: np.ndarray, name: str) -> np.ndarray:
    """Return the numbers that `data` stands for."""
    if name == "bf16":
        return data.view(ml_dtypes.bfloat16).astype(np.float32)
    return _FP8_VALUES[name].take(data) if name in _FP8_VALUES else data


def round_to_odd(nearest: np.ndarray, error: np.ndarray) -> np.ndarray:
    """Take the odd neighbour of `nearest + error`, so that a second, narrower rounding is still right."""
    even = nearest.view(f"u{nearest.itemsize}") & 1 == 0
    other = np.nextafter(nearest, np.copysign(np.inf, error).astype(nearest.dtype))
    return np.where(even & (np.abs(error) > 0), other, nearest)


def pack(values: np.ndarray, name: str, *, toward_zero: bool = False) -> np.ndarray:
    """Round once, to nearest even or toward zero. FP8 saturates, as a GPU's conversion does."""
    dtype = np.dtype(FLOATS[name])
    if name in STORED_AS_BITS and values.dtype != np.float32:
        # ml_dtypes would round to float32 first. A long double holds any 64-bit integer.
        nearest = values.astype(np.float32)
        values = round_to_odd(nearest, values.astype(np.longdouble) - nearest)
    if dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        values = np.clip(values, -largest, largest)
    rounded = values.astype(dtype)
    if toward_zero:
        away = np.abs(rounded.astype(values.dtype)) > np.abs(values)
        rounded = np.where(away, np.nextafter(rounded, np.zeros_like(rounded)), rounded)
    return rounded.view(f"u{dtype.itemsize}") if name in STORED_AS_BITS else rounded
