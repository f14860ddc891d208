"""Operations on bits that the scalar and the vector unit share."""

import numpy as np

from .operands import I32, U32


def width_of(value: np.ndarray) -> int:
    return 8 * value.itemsize


def shifted_left(value: np.ndarray, count: np.ndarray) -> np.ndarray:
    return value << (count & width_of(value) - 1).astype(value.dtype, copy=False)


def shifted_right(value: np.ndarray, count: np.ndarray) -> np.ndarray:
    return value >> (count & width_of(value) - 1).astype(value.dtype, copy=False)


def bit_field(value: np.ndarray, start: np.ndarray, width: np.ndarray) -> np.ndarray:
    """Extracts a field, and extends its sign if the value is signed."""
    spare = (width_of(value) - np.minimum(width, width_of(value))).astype(value.dtype)
    field = shifted_right(value, start) << spare >> spare
    return field if width.all() else np.where(width == 0, 0, field)


def ones(count: np.ndarray, start: np.ndarray, dtype: np.dtype = U32) -> np.ndarray:
    return shifted_left(shifted_left(np.ones_like(count, dtype), count) - 1, start)


def reversed_bits(value: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(value.byteswap()[..., None].view(np.uint8), axis=-1)
    return np.packbits(bits, axis=-1, bitorder="little").view(value.dtype)[..., 0]


def trailing_zeros(value: np.ndarray) -> np.ndarray:
    """Counts the zeros below the lowest set bit, and gives -1 if no bit is set."""
    return np.where(value == 0, -1, np.bitwise_count(~value & value - 1).astype(I32))


def leading_zeros(value: np.ndarray) -> np.ndarray:
    return trailing_zeros(reversed_bits(value))


def leading_signs(value: np.ndarray) -> np.ndarray:
    return leading_zeros((value ^ value >> width_of(value) - 1).view(f"u{value.itemsize}"))


def high_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(f"{a.dtype.kind}8") * b >> 32
