"""Reading and writing the bits of an operand, whatever registers or constant it names."""

from collections.abc import Callable, Sequence

import numpy as np

from ..errors import Unsupported
from ..syntax import Operand
from ..waves import Waves, constant

Read = Callable[[Waves], np.ndarray]
Write = Callable[[Waves, np.ndarray], None]
TYPES = {f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "uif" for size in (2, 4, 8)}
U16, I16, F16, U32, I32, F32, U64, I64, F64 = (TYPES[k + n] for n in ("16", "32", "64") for k in "uif")


def signature(text: str) -> tuple[np.dtype, list[np.dtype]]:
    """Gives the types of the result and the sources, from a text such as `f32 <- f32 i32`."""
    result, _, *sources = text.split()
    return TYPES[result], [TYPES[each] for each in sources]


def plain(operand: Operand) -> Operand:
    """Gives the operand, and raises Unsupported if it has neg, abs or sext."""
    if operand.negated or operand.absolute or operand.sign_extended:
        raise Unsupported(f"the modifier of the operand {operand.text}")
    return operand


def word(operand: Operand, index: int = 0, dtype: np.dtype = U32) -> Read:
    """Reads one dword of an operand. The type that it is meant as decides a constant's bits."""
    if operand.kind == "vector":
        number = operand.value + index
        return lambda waves: waves.vectors[number]
    if operand.kind == "scalar":
        number = operand.value + index
        return lambda waves: waves.scalars[number]
    value = constant(_constant_bits(operand, dtype) >> 32 * index)
    return lambda waves: value


def typed(operand: Operand, dtype: np.dtype) -> Read:
    """Reads an operand of 32 or 64 bits."""
    low = word(operand, 0, dtype)
    if dtype == U32:
        return low
    if dtype.itemsize == 4:
        return lambda waves: low(waves).view(dtype)
    high = word(operand, 1, dtype)
    return lambda waves: pair(low(waves), high(waves)).view(dtype)


def pair(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return high.astype(U64) << 32 | low


def dwords(value: np.ndarray) -> list[np.ndarray]:
    """Splits items of any multiple of four bytes into the registers that hold them."""
    if value.itemsize == 4:
        return [value.view(U32)]
    words = value[..., None].view(U32)
    return [words[..., index] for index in range(words.shape[-1])]


def stacked(registers: Sequence[np.ndarray], shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Gives registers side by side, on a last axis."""
    shape = shape or np.broadcast(*registers).shape
    words = np.empty((*shape, len(registers)), U32)
    for index, register in enumerate(registers):
        words[..., index] = register
    return words


def destination(operand: Operand) -> Write:
    """Writes a value of the operand's width. A vector register changes in the active lanes alone."""
    if plain(operand).kind not in ("vector", "scalar"):
        raise Unsupported(f"the destination {operand.text}")
    first = operand.value
    if operand.kind == "scalar":
        return lambda waves, value: waves.write_scalar(first, *dwords(value))
    if operand.count == 1:
        return lambda waves, value: waves.write(first, value.view(U32))

    def write_all(waves: Waves, value: np.ndarray) -> None:
        for number, each in enumerate(dwords(value), start=first):
            waves.write(number, each)

    return write_all


def mask_register(operand: Operand) -> int:
    if plain(operand).kind != "scalar":
        raise Unsupported(f"the lane mask {operand.text}")
    return int(operand.value)


def _constant_bits(operand: Operand, dtype: np.dtype) -> int:
    value = operand.value
    if operand.kind == "float" and (dtype.kind == "f" or dtype.itemsize > 2):
        return int(np.array(value, f"f{dtype.itemsize}").view(f"u{dtype.itemsize}"))
    if operand.kind != "integer":
        raise Unsupported(f"the operand {operand.text}")
    is_literal = not -16 <= value <= 64
    if dtype.itemsize < 8 or not is_literal:
        return int(value)
    if dtype == F64:  # the literal is the high dword, though some versions of LLVM print both
        return int(value << 32 if value < 1 << 32 else value)
    value &= 0xFFFF_FFFF
    return int(value - (value >> 31 << 32) if dtype == I64 else value)
