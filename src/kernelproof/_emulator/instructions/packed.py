"""Instructions that work on the two halves of their operands, and those that mix halves with floats."""

from functools import partial

import numpy as np

from ..syntax import Instruction, Operand
from ..waves import Waves
from . import floating, integer, modes  # noqa: F401  (their rows are repeated here)
from .fused import fma16
from .operands import F16, F32, F64, I64, U16, U32, Read, plain, signature, word
from .table import Step, define, instruction
from .vector import ROWS, Function, WithWaves

_TWICE = [
    *(f"{verb}_f32" for verb in ("add", "mul", "fma")),
    *(f"{verb}_f16" for verb in ("add", "mul", "fma", "min", "max")),
    *(f"{verb}_{kind}16" for verb in ("add", "sub", "min", "max", "mad") for kind in "ui"),
    *("mul_lo_u16", "lshlrev_b16", "lshrrev_b16", "ashrrev_i16"),
]


def _half(operand: Operand, dtype: np.dtype, high: int, negated: int) -> Read:
    """Reads one half of a packed operand. A constant fills the low half alone, but for its sign."""
    read = word(plain(operand), high if dtype == F32 else 0, dtype)

    def half(waves: Waves) -> np.ndarray:
        bits = read(waves)
        value = (bits if dtype == F32 else (bits >> 16 if high else bits).astype(U16)).view(dtype)
        if dtype.kind != "f":
            return value
        value = modes.float_input(waves, -value if negated else value, dtype)
        return value.astype(F64) if dtype == F16 else value

    return half


def _twice(types: str, function: Function, instruction: Instruction) -> Step:
    dtype, _ = signature(types)
    target, *operands = instruction.operands
    sides = []
    for picks, default, signs in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        high = instruction.take(picks, [default] * 3)
        negated = instruction.take(signs, [0] * 3) if dtype.kind == "f" else [0] * 3
        sides.append([_half(each, dtype, high[i], negated[i]) for i, each in enumerate(operands)])
    clamps, first = instruction.take("clamp"), plain(target).value

    def compute(waves: Waves, reads: list[Read]) -> np.ndarray:
        values = [read(waves) for read in reads]
        if dtype.kind == "f":
            value = function(waves, *values) if isinstance(function, WithWaves) else function(*values)
            value = modes.float_result(waves, value, dtype)
            return modes.clamped(waves, value) if clamps else value
        if not clamps:
            return function(*values)
        limits = np.iinfo(dtype)
        return np.clip(function(*(each.astype(I64) for each in values)), limits.min, limits.max).astype(dtype)

    def step(waves: Waves) -> None:
        low, high = compute(waves, sides[0]), compute(waves, sides[1])
        if dtype == F32:
            waves.write(first, low.view(U32))
            waves.write(first + 1, high.view(U32))
        else:
            waves.write(first, low.view(U16) | high.view(U16).astype(U32) << 16)

    return step


for _name in _TWICE:
    define(f"v_pk_{_name}", partial(_twice, *ROWS[f"v_{_name}"]))
define("v_pk_maximum3_f16", partial(_twice, "f16 <- f16 f16 f16", floating.greatest))
define("v_pk_minimum3_f16", partial(_twice, "f16 <- f16 f16 f16", floating.least))


@instruction("v_pk_mov_b32")
def _move(instruction: Instruction) -> Step:
    target, *operands = instruction.operands
    picks, first = instruction.take("op_sel", [0, 0]), plain(target).value
    instruction.take("op_sel_hi")
    reads = [word(plain(each), pick) for each, pick in zip(operands, picks, strict=True)]

    def step(waves: Waves) -> None:
        for number, value in enumerate([read(waves) for read in reads], start=first):
            waves.write(number, value)

    return step


@instruction("v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16")
def _mixed(instruction: Instruction) -> Step:
    """Multiplies and adds mixed types. op_sel_hi says which sources are halves, and op_sel which half.

    An MI350X rounds to a half in one step, though the manual goes through float32. On gfx942 that is a guess.
    """
    target, *operands = instruction.operands
    picks, are_halves = instruction.take("op_sel", [0] * 3), instruction.take("op_sel_hi", [0] * 3)
    clamps, number = instruction.take("clamp"), plain(target).value
    dtype = F32 if instruction.name.endswith("f32") else F16
    is_guess = dtype == F16 and instruction.architecture != "gfx950"
    reads = [
        _half(Operand(each.text, each.kind, each.value), F16 if is_half else F32, pick and is_half, 0)
        for each, pick, is_half in zip(operands, picks, are_halves, strict=True)
    ]

    def step(waves: Waves) -> None:
        values = [read(waves).astype(F64) for read in reads]
        values = [np.abs(x) if each.absolute else x for x, each in zip(values, operands, strict=True)]
        values = [-x if each.negated else x for x, each in zip(values, operands, strict=True)]
        result = fma16(*values)
        if is_guess and waves.batch.rounding.takes_other(instruction.name):
            result = modes.float_result(waves, result, F32)
        result = modes.float_result(waves, result, dtype)
        result = modes.clamped(waves, result) if clamps else result
        if dtype == F32:
            return waves.write(number, result.view(U32))
        half, old = result.view(U16).astype(U32), waves.vectors[number]
        waves.write(
            number, old & 0xFFFF | half << 16 if "hi" in instruction.name else old & 0xFFFF_0000 | half
        )

    return step
