"""What global memory and LDS share: items to and from registers, and the atomic operations."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..memory import Update, item_type
from ..syntax import Operand
from ..waves import Waves
from .formats import half_bits, halves
from .operands import I32, U32, Write, destination, plain, stacked

Fetch = Callable[[Waves], np.ndarray]


def to_registers(operand: Operand, size: int, signed: bool = False, half: str | None = None) -> Write:
    """Writes loaded items. A load into one half zeroes the other, as it does with ECC on the registers."""
    write = destination(operand)
    if size >= 4:
        return write

    def widen(waves: Waves, items: np.ndarray) -> None:
        bits = items.view(f"i{size}").astype(I32).view(U32) if signed else items.astype(U32)
        write(waves, bits << 16 if half == "hi" else bits & 0xFFFF if half else bits)

    return widen


def from_registers(operand: Operand, size: int, half: str | None = None) -> Fetch:
    """Reads the items to store, one for every lane."""
    first = plain(operand).value

    def fetch(waves: Waves) -> np.ndarray:
        if size > 4:
            words = stacked([waves.vectors[first + index] for index in range(size // 4)], waves.shape)
            return words.view(item_type(size))[..., 0]
        bits = waves.vectors[first] >> 16 if half == "hi" else waves.vectors[first]
        items = np.empty(waves.shape, item_type(size))
        items[...] = bits
        return items

    return fetch


def half_of(name: str) -> str | None:
    return "hi" if name.endswith("_d16_hi") else "lo" if name.endswith("_d16") else None


def both(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    """Gives the lanes that are on in two masks, where None stands for all."""
    return b if a is None else a if b is None else a & b


def chosen(values: np.ndarray, lanes: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """Gives a flat array of the values of the lanes that are on."""
    values = values if values.shape == shape else np.broadcast_to(values, shape)
    if lanes is None:
        return values.ravel()
    return values[lanes if lanes.shape == shape else np.broadcast_to(lanes, shape)]


def spread(values: np.ndarray, lanes: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    """Undoes `chosen`, with zeros in the other lanes."""
    if lanes is None:
        return values.reshape(shape)
    whole = np.zeros(shape, values.dtype)
    whole[lanes if lanes.shape == shape else np.broadcast_to(lanes, shape)] = values
    return whole


def _viewed(kind: str, function: Update, old: np.ndarray, data: np.ndarray) -> np.ndarray:
    dtype = f"{kind}{old.itemsize}"
    return function(old.view(dtype), data.view(dtype)).view(old.dtype)


def _add_halves(name: str, old: np.ndarray, data: np.ndarray) -> np.ndarray:
    low, high = (half_bits(name, a + b) for a, b in zip(halves(name, old), halves(name, data), strict=True))
    return low | high << 16


def compare_and_swap(old: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Swaps where the old value is as expected. Each item of `data` is the new and the expected value."""
    new, expected = data.view(old.dtype).reshape(-1, 2).T
    return np.where(old == expected, new, old)


ATOMICS: dict[str, Update] = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "swap": lambda old, data: data,
    "umin": np.minimum,
    "umax": np.maximum,
    "smin": partial(_viewed, "i", np.minimum),
    "smax": partial(_viewed, "i", np.maximum),
    "inc": lambda old, data: np.where(old >= data, 0, old + 1),
    "dec": lambda old, data: np.where((old == 0) | (old > data), data, old - 1),
}
FLOAT_ATOMICS: dict[str, Update] = {
    "add_f32": partial(_viewed, "f", np.add),
    "add_f64": partial(_viewed, "f", np.add),
    "min_f64": partial(_viewed, "f", np.fmin),
    "max_f64": partial(_viewed, "f", np.fmax),
    "pk_add_f16": partial(_add_halves, "f16"),
    "pk_add_bf16": partial(_add_halves, "bf16"),
}
