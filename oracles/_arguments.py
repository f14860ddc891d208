"""Argument checks. An oracle never converts an operand, since a conversion could round it."""

import numpy as np

from ._formats import F32, Format

Shape = tuple[int | str, ...]  # a string names a dimension that may have any size from 1 up


def array(name: str, value: np.ndarray, shape: Shape, *dtypes: np.dtype) -> np.ndarray:
    """Gives the operand if it has this shape and one of these dtypes."""
    value = np.asarray(value)
    if value.dtype not in dtypes:
        raise ValueError(f"{name} must be {' or '.join(d.name for d in dtypes)}, not {value.dtype}")
    _check_shape(name, value, shape)
    return value


def integers(name: str, value: np.ndarray, shape: Shape) -> np.ndarray:
    """Gives the operand as int64, if it holds integers in this shape."""
    value = np.asarray(value)
    if value.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, not {value.dtype}")
    _check_shape(name, value, shape)
    return value.astype(np.int64)


def codes(name: str, value: np.ndarray, fmt: Format, shape: Shape | None = None) -> np.ndarray:
    """Gives a uint8 view of codes that are uint8 or carry the format's own dtype."""
    value = np.asarray(value)
    if value.dtype not in (np.dtype(np.uint8), fmt.dtype):
        raise ValueError(f"{name} must be uint8 codes of {fmt.name.upper()}, not {value.dtype.name.upper()}")
    if shape is not None:
        _check_shape(name, value, shape)
    return value.view(np.uint8)


def scalar(name: str, value: float, *, least: float = -np.inf) -> float:
    """Gives the float32 that a kernel uses for a Python float."""
    with np.errstate(over="ignore"):
        rounded = float(F32.type(value))
    if not np.isfinite(rounded):
        raise ValueError(f"{name} must be finite in float32, not {value!r}")
    if rounded < least:
        raise ValueError(f"{name} must be at least {least:.3g}, not {value!r}")
    return rounded


def largest(value: float | None, fmt: Format) -> float:
    """Gives a quantizer's largest code, which is the format's own by default."""
    if value is not None and value not in fmt.magnitudes[1:-1]:
        raise ValueError(f"largest must be a positive value of {fmt.name.upper()}, not {value!r}")
    return value or fmt.max


def runs(k: int, length: int) -> int:
    """Gives the number of runs of this length in K columns."""
    if k % length:
        raise ValueError(f"K must be a multiple of {length}, not {k}")
    return k // length


def _check_shape(name: str, value: np.ndarray, shape: Shape) -> None:
    if value.ndim != len(shape) or any(
        size < 1 if isinstance(wanted, str) else size != wanted
        for size, wanted in zip(value.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(value.shape)}")
