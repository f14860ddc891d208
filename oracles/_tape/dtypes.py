"""Conversions between the dtypes that steps have and the float64 in which they are evaluated."""

import numpy as np

from .._codec import encode_as
from .._formats import BF16, E2M1, E8M0, F16, F32, F64, FORMATS, Format
from .._rounding import bits, round_to

WIDE = {"bf16": BF16, "f16": F16, "f32": F32}
IN_BYTES = {"fp4": E2M1.dtype, "e8m0": E8M0.dtype}  # a kernel gets these as uint8
_FP8 = {each.dtype: each for each in FORMATS.values()}
_CODED = _FP8 | {E2M1.dtype: E2M1}


def dtype_named(name: str, fmt: Format) -> np.dtype:
    """Gives the dtype of a declaration, in which `fp8` stands for the contract's format."""
    return fmt.dtype if name == "fp8" else (WIDE | IN_BYTES).get(name) or np.dtype(name)


def name_of(dtype: np.dtype) -> str:
    """Gives the name that a declaration has for a dtype."""
    names = (name for name, each in (WIDE | IN_BYTES).items() if each == dtype)
    return "fp8" if is_fp8(dtype) else next(names, dtype.name)


def is_fp8(dtype: np.dtype | None) -> bool:
    return dtype in _FP8


def format_of(dtype: np.dtype) -> Format | None:
    """Gives the format of an FP8 or FP4 dtype, and None for any other."""
    return _CODED.get(dtype)


def is_wide(dtype: np.dtype | None) -> bool:
    """Says whether it is bfloat16, float16 or float32."""
    return dtype is not None and dtype in WIDE.values()


def is_integer(dtype: np.dtype | None) -> bool:
    """Says whether it is an integer or boolean type."""
    return dtype is not None and dtype.kind in "biu"


def widen(array: np.ndarray) -> np.ndarray:
    """Gives the exact values in float64."""
    if fmt := format_of(array.dtype):
        return np.asarray(fmt.values[bits(array)])
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.asarray(E8M0.values[bits(array)]) if array.dtype == E8M0.dtype else array.astype(F64)


def narrow(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds float64 values once. FP8 and FP4 saturate, E8M0 rounds up, and an integer takes NaN for zero."""
    if fmt := format_of(dtype):
        return encode_as(values, fmt).view(dtype)
    if dtype == E8M0.dtype:
        return np.searchsorted(E8M0.values, np.minimum(values, 2.0**127)).astype(np.uint8).view(dtype)
    return round_to(values, dtype) if is_wide(dtype) else np.nan_to_num(values).astype(dtype)
