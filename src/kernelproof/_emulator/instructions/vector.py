"""Vector instructions that work lane by lane, with their modifiers: DPP, SDWA, op_sel, neg, abs and clamp.

A row is a name and a NumPy function. A float16 source arrives as float64, and the result is rounded once.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..syntax import Instruction, Operand
from ..waves import Waves
from . import modes
from .dpp import Dpp
from .operands import F16, F64, I32, I64, U16, U32, U64, Read, Write, destination, signature, typed, word
from .table import Step, define

Function = Callable[..., np.ndarray]
_FIELDS = {f"BYTE_{i}": (8 * i, 8) for i in range(4)} | {
    "WORD_0": (0, 16),
    "WORD_1": (16, 16),
    "DWORD": (0, 32),
}
ROWS: dict[str, tuple[str, Function]] = {}  # for the packed instructions that do the same twice


def rows(types: str, *, saturates: bool = False, keeps_half: bool = False, **functions: Function) -> None:
    """Defines instructions of one signature. With fewer operands than sources, the last is the destination.

    `saturates` says that `clamp` saturates an integer result. `keeps_half` says that a result of 16 bits
    leaves the other half of its register, which the older instructions zero.
    """
    for name, function in functions.items():
        ROWS[name] = types, function
        define(name, partial(_build, types, function, saturates, keeps_half))


class WithWaves:
    """Marks a function that takes the waves first, as it depends on their mode or on a guessed rounding."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, *arguments: object) -> np.ndarray:
        return self.function(*arguments)


def _build(
    types: str, function: Function, saturates: bool, keeps_half: bool, instruction: Instruction
) -> Step:
    result, sources = signature(types)
    target, *operands = instruction.operands
    lanewise = Lanewise(instruction)
    reads = lanewise.sources([*operands, target][: len(sources)], sources)
    if saturates and instruction.take("clamp"):
        function = partial(_saturating, function, result)
    write = lanewise.result(target, result, keeps_half)
    if isinstance(function, WithWaves):
        return lambda waves: write(waves, function(waves, *[read(waves) for read in reads]))
    if len(reads) == 2:
        a, b = reads
        return lambda waves: write(waves, function(a(waves), b(waves)))
    return lambda waves: write(waves, function(*[read(waves) for read in reads]))


def _saturating(function: Function, dtype: np.dtype, *values: np.ndarray) -> np.ndarray:
    limits = np.iinfo(dtype)
    return np.clip(function(*(each.astype(I64) for each in values)), limits.min, limits.max)


class Lanewise:
    """Builds the reads and the write of one instruction, and takes the modifiers that it understands."""

    def __init__(self, instruction: Instruction) -> None:
        self._instruction = instruction
        self._dpp = Dpp.of(instruction)
        self._high = dict(enumerate(instruction.take("op_sel", ())))
        self._count = 0

    def sources(self, operands: Sequence[Operand], types: Sequence[np.dtype]) -> list[Read]:
        self._count = len(operands)
        return [self._source(i, *each) for i, each in enumerate(zip(operands, types, strict=True))]

    def result(self, operand: Operand, dtype: np.dtype, keeps_half: bool = False) -> Write:
        instruction = self._instruction
        field = _FIELDS[instruction.take("dst_sel", "DWORD")]
        rest = instruction.take("dst_unused", "UNUSED_PAD")
        if dtype.itemsize == 2 and self._high.pop(self._count, 0):
            field, rest = _FIELDS["WORD_1"], "UNUSED_PRESERVE"
        elif keeps_half:
            field, rest = _FIELDS["WORD_0"], "UNUSED_PRESERVE"
        self.finish()
        write = self._dpp.destination(operand) if self._dpp else destination(operand)
        if field != _FIELDS["DWORD"]:
            write = partial(_write_field, write, word(operand), field[0], field[1], rest)
        if dtype.itemsize == 2:
            write = partial(_write_half, write)
        if dtype.kind != "f":
            return lambda waves, value: write(waves, value.astype(dtype, copy=False))
        if instruction.take("clamp"):
            return lambda waves, value: write(
                waves, modes.clamped(waves, modes.float_result(waves, value, dtype))
            )
        return lambda waves, value: write(waves, modes.float_result(waves, value, dtype))

    def finish(self) -> None:
        if any(self._high.values()):
            raise self._instruction.unsupported("op_sel")

    def _source(self, index: int, operand: Operand, dtype: np.dtype) -> Read:
        if dtype.itemsize == 8:
            read = typed(operand, dtype)
            read = _then(read, lambda value: value.view(U64))
        else:
            read = word(operand, 0, dtype)
        if self._dpp and index == 0:
            read = self._dpp.source(read)
        start, width = _FIELDS[self._instruction.take(f"src{index}_sel", "DWORD")]
        if dtype.itemsize == 2 and self._high.pop(index, 0):
            start, width = _FIELDS["WORD_1"]
        if width < 32:
            read = _then(read, partial(_field, start, width, operand.sign_extended))
        if dtype.itemsize == 2:
            read = _then(read, lambda bits: bits.astype(U16))
        sign = 1 << 8 * dtype.itemsize - 1
        if operand.absolute:
            read = _then(read, lambda bits: bits & sign - 1)
        if operand.negated:
            read = _then(read, lambda bits: bits ^ sign)
        if dtype == F16:
            return lambda waves: modes.float_input(waves, read(waves).view(F16).astype(F64), F16)
        if dtype.kind == "f":
            return lambda waves: modes.float_input(waves, read(waves).view(dtype), dtype)
        return read if dtype.kind == "u" else lambda waves: read(waves).view(dtype)


def _then(read: Read, change: Callable[[np.ndarray], np.ndarray]) -> Read:
    return lambda waves: change(read(waves))


def _field(start: int, width: int, signed: bool, bits: np.ndarray) -> np.ndarray:
    if signed:
        return ((bits << 32 - start - width).view(I32) >> 32 - width).view(U32)
    return bits >> start if start + width == 32 else bits >> start & (1 << width) - 1


def _write_half(write: Write, waves: Waves, value: np.ndarray) -> None:
    write(waves, value.view(U16).astype(U32))


def _write_field(
    write: Write, old: Read, start: int, width: int, rest: str, waves: Waves, value: np.ndarray
) -> None:
    bits = _field(0, width, rest == "UNUSED_SEXT", value.view(U32)) << start
    if rest == "UNUSED_PRESERVE":
        bits = bits | old(waves) & (0xFFFF_FFFF ^ (1 << width) - 1 << start)
    write(waves, bits)
