"""Converting between formats."""

from functools import cache, partial

import ml_dtypes
import numpy as np

from ..syntax import Instruction, Operand
from ..waves import Waves
from . import modes
from .formats import byte_format, half_bits, halves, values_of
from .operands import F16, F32, F64, I16, I32, U16, U32, Read, plain, word
from .table import Step, define
from .vector import Lanewise, WithWaves, rows


def _same(value: np.ndarray) -> np.ndarray:
    """Leaves the work to the rounding of the result."""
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
    """Only the exponent of a scale counts, as an E8M0 number. Its NaN comes out as NaN."""
    read = word(plain(operand), 0, F32)
    return lambda waves: (read(waves) >> 23 & 0xFF).view(I32) - 127


def _scaled(value: np.ndarray, exponent: np.ndarray, sign: int) -> np.ndarray:
    if not exponent.any():
        return value
    return np.where(exponent == 128, -np.nan, np.ldexp(value.astype(F64), sign * exponent))


@cache
def _pair_table(dtype: np.dtype, result: str) -> np.ndarray:
    """Gives the packed bf16 or f16 values of every two bytes, which is exact at a scale of 1."""
    bits = half_bits(result, values_of(dtype))
    return (bits[None, :] | bits[:, None] << 16).ravel()


def _from_bytes(name: str, result: str, count: int, instruction: Instruction) -> Step:
    """Widens one FP8 value or two. SDWA picks them, or op_sel in the forms that have a scale."""
    target, source, *scale = instruction.operands
    dtype = byte_format(instruction.architecture, name)
    if scale:
        picks = instruction.take("op_sel", [0, 0, 0])
        if any(picks[3 - count :]):
            raise instruction.unsupported("op_sel")
        start = 8 * count * picks[0] + 16 * picks[1]
        exponent = _scale_exponent(scale[0])
    else:
        field = instruction.take("src0_sel", "DWORD")
        start = 0 if field == "DWORD" else int(field[-1]) * (8 if field.startswith("BYTE") else 16)
        exponent = _scale_exponent(Operand("1.0", "float", 1.0))
    read, first = word(plain(source)), plain(target).value

    def step(waves: Waves) -> None:
        bits, power = read(waves), exponent(waves)
        if result != "f32" and not power.any() and modes.keeps_subnormals(waves, F16):
            return waves.write(first, _pair_table(dtype, result).take(bits >> 16 if start else bits & 0xFFFF))
        codes = (bits >> start + 8 * index & 0xFF for index in range(count))
        values = [values_of(dtype).take(each, mode="wrap") for each in codes]  # no bounds to check
        values = [_scaled(each, power, 1).astype(F32, copy=False) for each in values]
        values = [modes.flushed_result(waves, each) for each in values]
        if result != "f32":
            return waves.write(first, _packed(result, waves, *values))
        for number, value in enumerate(values, start=first):
            waves.write(number, value.view(U32))

    return step


def _to_bytes(name: str, source: str, instruction: Instruction) -> Step:
    """Narrows two values into one half of a register. MODE says whether overflow and infinity saturate."""
    target, *operands = instruction.operands
    dtype = byte_format(instruction.architecture, name)
    *picks, to_high = instruction.take("op_sel", [0])
    if any(picks):
        raise instruction.unsupported("op_sel")
    count = 2 if source == "f32" else 1
    reads = Lanewise(instruction).sources(operands[:count], [F32] * 2 if source == "f32" else [U32])
    exponent = _scale_exponent(operands[count] if operands[count:] else Operand("1.0", "float", 1.0))
    number, largest = plain(target).value, float(ml_dtypes.finfo(dtype).max)

    def step(waves: Waves) -> None:
        values = [read(waves) for read in reads]
        if source != "f32":
            own = F16 if source == "f16" else F32
            values = [modes.float_input(waves, each, own) for each in halves(source, values[0])]
        codes = []
        for each in values:
            value = _scaled(each, exponent(waves), -1)
            value = np.clip(value, -largest, largest) if waves.mode & modes.SATURATE else value
            codes.append(value.astype(F32, copy=False).astype(dtype).view(np.uint8).astype(U32))
        half, old = codes[0] | codes[1] << 8, waves.vectors[number]
        waves.write(number, old & 0xFFFF | half << 16 if to_high else old & 0xFFFF_0000 | half)

    return step


for _name in ("fp8", "bf8"):
    for _form in ("v_cvt", "v_cvt_scalef32"):
        define(f"{_form}_f32_{_name}", partial(_from_bytes, _name, "f32", 1))
        define(f"{_form}_pk_f32_{_name}", partial(_from_bytes, _name, "f32", 2))
        define(f"{_form}_pk_{_name}_f32", partial(_to_bytes, _name, "f32"))
    for _half in ("bf16", "f16"):
        define(f"v_cvt_scalef32_pk_{_half}_{_name}", partial(_from_bytes, _name, _half, 2))
        define(f"v_cvt_scalef32_pk_{_name}_{_half}", partial(_to_bytes, _name, _half))
