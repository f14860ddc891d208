"""Converting between formats."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import ml_dtypes
import numpy as np

from ..syntax import Instruction, Operand
from ..waves import Waves
from . import modes
from .formats import code_width, half_bits, halves, narrow_format, packed, unpacked, values_of
from .operands import F16, F32, F64, I16, I32, U16, U32, Read, plain, stacked, word
from .table import Step, define
from .vector import Lanewise, WithWaves, rows


def _same(value: np.ndarray) -> np.ndarray:
    """Gives the value unchanged, since writing the result rounds it to the destination's type."""
    return value


def _widened(value: np.ndarray) -> np.ndarray:
    return value.astype(F64)


def _truncated(dtype: np.dtype, value: np.ndarray) -> np.ndarray:
    limits = np.iinfo(dtype)
    return np.clip(np.nan_to_num(value.astype(F64)), limits.min, limits.max).astype(dtype)


def _byte(index: int, bits: np.ndarray) -> np.ndarray:
    return bits >> 8 * index & 0xFF


def _two_halves(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return low.view(U16) | high.view(U16).astype(U32) << 16


def _packed(name: str, waves: Waves, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Rounds two floats to the nearest bf16 or f16, which MODE may have saturate or flush."""
    dtype, values = np.dtype(F16 if name == "f16" else ml_dtypes.bfloat16), [low, high]
    if waves.mode & modes.SATURATE:
        values = [modes.saturated(each, float(ml_dtypes.finfo(dtype).max)) for each in values]
    if name == "f16":
        return _two_halves(*(modes.flushed_result(waves, each.astype(F16)) for each in values))
    return half_bits(name, values[0]) | half_bits(name, values[1]) << 16


rows("f32 <- i32", v_cvt_f32_i32=_widened)
rows(
    "f32 <- u32",
    v_cvt_f32_u32=_widened,
    v_cvt_off_f32_i4=lambda bits: ((bits << 28).view(I32) >> 28) / 16,
    v_cvt_f32_ubyte0=partial(_byte, 0),
    v_cvt_f32_ubyte1=partial(_byte, 1),
    v_cvt_f32_ubyte2=partial(_byte, 2),
    v_cvt_f32_ubyte3=partial(_byte, 3),
)
rows("f32 <- u16", v_cvt_f32_bf16=lambda bits: (bits.astype(U32) << 16).view(F32))
rows("f32 <- f16", v_cvt_f32_f16=_same)
rows("f32 <- f64", v_cvt_f32_f64=_same)
rows("f16 <- f32", v_cvt_f16_f32=_widened)
rows("f16 <- i16", v_cvt_f16_i16=_widened)
rows("f16 <- u16", v_cvt_f16_u16=_widened)
rows("f64 <- f32", v_cvt_f64_f32=_same)
rows("f64 <- i32", v_cvt_f64_i32=_same)
rows("f64 <- u32", v_cvt_f64_u32=_same)
rows(
    "i32 <- f32",
    v_cvt_i32_f32=partial(_truncated, I32),
    v_cvt_flr_i32_f32=lambda a: _truncated(I32, np.floor(a)),
)
rows("u32 <- f32", v_cvt_u32_f32=partial(_truncated, U32))
rows("i32 <- f64", v_cvt_i32_f64=partial(_truncated, I32))
rows("u32 <- f64", v_cvt_u32_f64=partial(_truncated, U32))
rows("i16 <- f16", v_cvt_i16_f16=partial(_truncated, I16))
rows("u16 <- f16", v_cvt_u16_f16=partial(_truncated, U16))
rows("u32 <- f16 f16", v_pack_b32_f16=lambda a, b: _two_halves(a.astype(F16), b.astype(F16)))
rows(
    "u32 <- f32 f32",
    v_cvt_pk_bf16_f32=WithWaves(partial(_packed, "bf16")),
    v_cvt_pk_f16_f32=WithWaves(partial(_packed, "f16")),
    v_cvt_pkrtz_f16_f32=lambda *both: _two_halves(*(modes.toward_zero(each, F16) for each in both)),
)


def _scale_exponent(operand: Operand) -> Read:
    """Reads the unbiased exponent of a float32 scale, whose other bits are ignored. 128 stands for NaN."""
    read = word(plain(operand), 0, F32)
    return lambda waves: (read(waves) >> 23 & 0xFF).view(I32) - 127


def _scaled(value: np.ndarray, exponent: np.ndarray, sign: int) -> np.ndarray:
    if not exponent.any():
        return value
    return np.where(exponent == 128, -np.nan, np.ldexp(value.astype(F64), sign * exponent))


def _write_widened(
    waves: Waves, first: int, result: str, values: list[np.ndarray], power: np.ndarray
) -> None:
    """Scales the values, and writes them to the registers from the first on."""
    values = [modes.flushed_result(waves, _scaled(each, power, 1).astype(F32, copy=False)) for each in values]
    if result != "f32":
        values = [_packed(result, waves, *values[i : i + 2]) for i in range(0, len(values), 2)]
    for number, value in enumerate(values, start=first):
        waves.write(number, value.view(U32))


@cache
def _pair_table(dtype: np.dtype, result: str) -> np.ndarray:
    """Gives the packed bf16 or f16 values of every two codes, which is exact at a scale of 1."""
    bits = half_bits(result, values_of(dtype))
    return (bits[None, :] | bits[:, None] << 16).ravel()


def _widen(name: str, result: str, count: int, instruction: Instruction) -> Step:
    """Widens one FP8 or FP4 value, or two. SDWA picks them, or op_sel in the forms that have a scale."""
    target, source, *scale = instruction.operands
    dtype = narrow_format(instruction.architecture, name)
    width = code_width(dtype)
    if scale:
        picks = instruction.take("op_sel", [0, 0, 0])
        start = count * width * sum(pick << i for i, pick in enumerate(picks))
        if start >= 32:
            raise instruction.unsupported("op_sel")
        exponent = _scale_exponent(scale[0])
    else:
        field = instruction.take("src0_sel", "DWORD")
        start = 0 if field == "DWORD" else int(field[-1]) * (8 if field.startswith("BYTE") else 16)
        exponent = _scale_exponent(Operand("1.0", "float", 1.0))
    read, first = word(plain(source)), plain(target).value

    def step(waves: Waves) -> None:
        bits, power = read(waves) >> start if start else read(waves), exponent(waves)
        if result != "f32" and not power.any() and modes.keeps_subnormals(waves, F16):
            return waves.write(first, _pair_table(dtype, result).take(bits & (1 << 2 * width) - 1))
        codes = (bits >> width * index & (1 << width) - 1 for index in range(count))
        values = [values_of(dtype).take(each, mode="wrap") for each in codes]  # no bounds to check
        _write_widened(waves, first, result, values, power)

    return step


def _widen_block(name: str, result: str, instruction: Instruction) -> Step:
    """Widens 32 FP6 values."""
    target, source, scale = map(plain, instruction.operands)
    table, exponent = values_of(narrow_format(instruction.architecture, name)), _scale_exponent(scale)

    def step(waves: Waves) -> None:
        codes = unpacked(stacked([waves.vectors[source.value + index] for index in range(source.count)]), 6)
        _write_widened(waves, target.value, result, list(table[np.moveaxis(codes, 3, 0)]), exponent(waves))

    return step


def _without_nans(waves: Waves, name: str, value: np.ndarray, extreme: np.ndarray) -> np.ndarray:
    """Replaces NaN, which FP6 and FP4 lack. rocjitsu has the largest value in one place, zero in another."""
    is_nan = np.isnan(value) if waves.active is None else np.isnan(value) & waves.active
    if not is_nan.any():
        return value
    return np.where(is_nan, 0 if waves.batch.rounding.takes_other(name) else extreme, value)


def _narrowing(name: str, source: str, instruction: Instruction) -> Callable[[Waves], list[np.ndarray]]:
    """Gives a function that reads the values and rounds each to its code. Two sources are interleaved."""
    dtype, count = narrow_format(instruction.architecture, name), 2 if source == "f32" else 1
    operands, scale = instruction.operands[1 : 1 + count], instruction.operands[1 + count :]
    registers = [
        replace(each, value=each.value + i) if i else each
        for i in range(operands[0].count)
        for each in operands
    ]
    reads = Lanewise(instruction).sources(registers, [F32 if source == "f32" else U32] * len(registers))
    exponent = _scale_exponent(scale[0] if scale else Operand("1.0", "float", 1.0))
    largest = float(ml_dtypes.finfo(dtype).max)

    def code(waves: Waves, value: np.ndarray, power: np.ndarray) -> np.ndarray:
        """Gives the codes. FP6 and FP4 always saturate, and MODE says whether FP8 does."""
        scaled = _scaled(value, power, -1)
        if code_width(dtype) < 8:
            scaled = _without_nans(waves, instruction.name, scaled, np.copysign(largest, value))
        scaled = np.clip(scaled, -largest, largest) if waves.mode & modes.SATURATE else scaled
        return scaled.astype(F32, copy=False).astype(dtype).view(np.uint8)

    def codes(waves: Waves) -> list[np.ndarray]:
        values, power = [read(waves) for read in reads], exponent(waves)
        if source != "f32":
            own = F16 if source == "f16" else F32
            values = [modes.float_input(waves, each, own) for bits in values for each in halves(source, bits)]
        return [code(waves, each, power) for each in values]

    return codes


def _narrow(name: str, source: str, instruction: Instruction) -> Step:
    """Narrows two values into the half of a register that op_sel picks, or for FP4 into the byte."""
    width, picks = code_width(narrow_format(instruction.architecture, name)), instruction.take("op_sel", [0])
    count = 2 if name == "fp4" else 1  # of the last picks, which are the destination's
    if any(picks[:-count]):
        raise instruction.unsupported("op_sel")
    start = 2 * width * sum(pick << i for i, pick in enumerate(picks[-count:]))
    kept = 0xFFFF_FFFF ^ (1 << 2 * width) - 1 << start
    codes, number = _narrowing(name, source, instruction), plain(instruction.operands[0]).value

    def step(waves: Waves) -> None:
        low, high = (each.astype(U32) for each in codes(waves))
        waves.write(number, waves.vectors[number] & kept | (low | high << width) << start)

    return step


def _narrow_block(name: str, source: str, instruction: Instruction) -> Step:
    """Narrows 32 values to FP6."""
    if any(each.kind != "vector" for each in instruction.operands[:-1]):
        raise instruction.unsupported("a constant for many values")
    codes, first = _narrowing(name, source, instruction), plain(instruction.operands[0]).value

    def step(waves: Waves) -> None:
        words = packed(np.stack(np.broadcast_arrays(*codes(waves)), axis=3), 6)
        for index in range(words.shape[3]):
            waves.write(first + index, words[..., index])

    return step


for _name in ("fp8", "bf8"):
    define(f"v_cvt_pk_f32_{_name}", partial(_widen, _name, "f32", 2))
    define(f"v_cvt_pk_{_name}_f32", partial(_narrow, _name, "f32"))
    for _form in ("v_cvt", "v_cvt_scalef32"):
        define(f"{_form}_f32_{_name}", partial(_widen, _name, "f32", 1))
for _wide in ("f32", "bf16", "f16"):
    for _name in ("fp8", "bf8", "fp4"):
        define(f"v_cvt_scalef32_pk_{_wide}_{_name}", partial(_widen, _name, _wide, 2))
        define(f"v_cvt_scalef32_pk_{_name}_{_wide}", partial(_narrow, _name, _wide))
    for _name in ("fp6", "bf6"):
        _form = "2xpk16" if _wide == "f32" else "pk32"
        define(f"v_cvt_scalef32_pk32_{_wide}_{_name}", partial(_widen_block, _name, _wide))
        define(f"v_cvt_scalef32_{_form}_{_name}_{_wide}", partial(_narrow_block, _name, _wide))
