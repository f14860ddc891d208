"""FP4 and E8M0 between the bytes that a kernel gets and the dtypes and shapes that they have on a tape."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._formats import E2M1, E8M0
from .._layouts import pack, unpack
from .model import Tape


def to_bytes(array: np.ndarray) -> np.ndarray:
    """Packs E2M1 codes two to a byte, with the even element in the low nibble. E8M0 has a byte each."""
    codes = array.view(np.uint8)
    return pack(codes, E2M1) if array.dtype == E2M1.dtype else codes


def from_bytes(array: Any, dtype: np.dtype | None) -> Any:
    """Undoes `to_bytes`, and leaves any other operand as it is."""
    if dtype not in (E2M1.dtype, E8M0.dtype) or array.dtype != np.uint8:
        return array
    return (unpack(array, E2M1) if dtype == E2M1.dtype else array).view(dtype)


def unpacked(tape: Tape, operands: Sequence[Any]) -> list[Any]:
    """Gives a kernel's operands in the dtypes and shapes of the tape's operand steps."""
    return [from_bytes(each, step.dtype) for each, step in zip(operands, tape.steps, strict=False)]
