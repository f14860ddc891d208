"""Vector instructions on integers and bits."""

from functools import partial, reduce

import numpy as np

from ..syntax import Instruction
from ..waves import LANE, Waves
from . import bits
from .operands import I16, I32, I64, U16, U32, U64, mask_register, pair, stacked
from .table import Step, instruction
from .vector import Lanewise, rows

_BELOW = (np.uint64(1) << LANE.astype(U64)) - 1  # the bits of the lanes below each lane


def _same(a: np.ndarray) -> np.ndarray:
    return a


def _reversed_subtract(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return b - a


def _shift_left(count: np.ndarray, value: np.ndarray) -> np.ndarray:
    return bits.shifted_left(value, count)


def _shift_right(count: np.ndarray, value: np.ndarray) -> np.ndarray:
    return bits.shifted_right(value, count)


def _multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return a.astype(c.dtype, copy=False) * b + c


def _low24(a: np.ndarray) -> np.ndarray:
    return a << 8 >> 8


def _least(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.minimum(np.minimum(a, b), c)


def _most(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.maximum(np.maximum(a, b), c)


def _median(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))


def _permute_bytes(high: np.ndarray, low: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    """Gives a byte for each selector: 0 to 7 pick one, 8 to 11 a half's sign, 12 gives 0 and the rest 255."""
    if selectors.size == 1:
        fixed = selectors.tobytes()
        return reduce(
            np.bitwise_or, (_moved_byte(high, low, pick, place) for place, pick in enumerate(fixed))
        )
    source = stacked([low, high], np.broadcast(high, low, selectors).shape).view(np.uint8)
    signs = (source.view(np.int8)[..., 1::2] >> 7).view(np.uint8)
    choices = np.concatenate([source, signs, signs[..., :1] & 0, signs[..., :1] | 255], axis=-1)
    picks = np.minimum(selectors[..., None].view(np.uint8), 13)
    return np.ascontiguousarray(np.take_along_axis(choices, picks, -1)).view(U32)[..., 0]


def _moved_byte(high: np.ndarray, low: np.ndarray, pick: int, place: int) -> np.ndarray:
    mask = 0xFF << 8 * place
    if pick >= 12:
        return np.full((1, 1, 1), mask * (pick > 12), U32)
    if pick >= 8:
        return (((high if pick & 2 else low) << (0 if pick & 1 else 16)).view(I32) >> 31).view(U32) & mask
    source, distance = high if pick & 4 else low, 8 * (place - (pick & 3))
    return (source << distance if distance >= 0 else source >> -distance) & mask


def _dot(part: str, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    x, y = (each.astype(U32)[..., None].view(part).astype(c.dtype) for each in (a, b))
    return (x * y).sum(-1, dtype=c.dtype) + c


def _halves(low: np.ndarray, high: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    low, high = (np.clip(each, limits.min, limits.max).astype(U32) for each in (low, high))
    return low & 0xFFFF | high << 16


def _bytes(low: np.ndarray, high: np.ndarray, least: int) -> np.ndarray:
    """Saturates two values to bytes, which are signed if `least` is negative."""
    low, high = (each.clip(least, least + 255).astype(U16) for each in (low, high))
    return low & 0xFF | high << 8


rows(
    "u32 <- u32",
    v_mov_b32=_same,
    v_accvgpr_read_b32=_same,
    v_accvgpr_write_b32=_same,
    v_accvgpr_mov_b32=_same,
    v_not_b32=np.invert,
    v_bfrev_b32=bits.reversed_bits,
    v_ffbh_u32=bits.leading_zeros,
    v_ffbl_b32=bits.trailing_zeros,
)
rows("i32 <- i32", v_ffbh_i32=bits.leading_signs)
rows(
    "u32 <- u32 u32", saturates=True, v_add_u32=np.add, v_sub_u32=np.subtract, v_subrev_u32=_reversed_subtract
)
rows("i32 <- i32 i32", saturates=True, v_add_i32=np.add, v_sub_i32=np.subtract)
rows(
    "u32 <- u32 u32",
    v_and_b32=np.bitwise_and,
    v_or_b32=np.bitwise_or,
    v_xor_b32=np.bitwise_xor,
    v_xnor_b32=lambda a, b: ~(a ^ b),
    v_lshlrev_b32=_shift_left,
    v_lshrrev_b32=_shift_right,
    v_bfm_b32=bits.ones,
    v_mul_lo_u32=np.multiply,
    v_mul_hi_u32=bits.high_product,
    v_mul_u32_u24=lambda a, b: _low24(a) * _low24(b),
    v_mul_hi_u32_u24=lambda a, b: bits.high_product(_low24(a), _low24(b)),
    v_bcnt_u32_b32=lambda a, b: np.bitwise_count(a) + b,
    v_mbcnt_lo_u32_b32=lambda a, b: np.bitwise_count(a & _BELOW) + b,
    v_mbcnt_hi_u32_b32=lambda a, b: np.bitwise_count(a & _BELOW >> 32) + b,
    v_cvt_pk_u16_u32=partial(_halves, dtype=U16),
)
rows(
    "i32 <- i32 i32",
    v_ashrrev_i32=_shift_right,
    v_mul_hi_i32=bits.high_product,
    v_mul_i32_i24=lambda a, b: _low24(a) * _low24(b),
    v_mul_hi_i32_i24=lambda a, b: bits.high_product(_low24(a), _low24(b)),
    v_cvt_pk_i16_i32=partial(_halves, dtype=I16),
)
rows(
    "u32 <- u32 u32 u32",
    v_add3_u32=lambda a, b, c: a + b + c,
    v_or3_b32=lambda a, b, c: a | b | c,
    v_and_or_b32=lambda a, b, c: a & b | c,
    v_xad_u32=lambda a, b, c: (a ^ b) + c,
    v_lshl_or_b32=lambda a, b, c: bits.shifted_left(a, b) | c,
    v_lshl_add_u32=lambda a, b, c: bits.shifted_left(a, b) + c,
    v_add_lshl_u32=lambda a, b, c: bits.shifted_left(a + b, c),
    v_mad_u32_u24=lambda a, b, c: _low24(a) * _low24(b) + c,
    v_sad_u32=lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
    v_bfe_u32=lambda a, b, c: bits.shifted_right(a, b) & bits.ones(c, c & 0),
    v_bfi_b32=lambda a, b, c: a & b | ~a & c,
    v_alignbit_b32=lambda a, b, c: pair(b, a) >> (c & 31),
    v_alignbyte_b32=lambda a, b, c: pair(b, a) >> 8 * (c & 3),
    v_perm_b32=_permute_bytes,
)
rows(
    "i32 <- i32 i32 i32",
    v_mad_i32_i24=lambda a, b, c: _low24(a) * _low24(b) + c,
    v_bfe_i32=lambda a, b, c: bits.bit_field(a, b, c & 31),
    v_dot4c_i32_i8=partial(_dot, "i1"),
    v_dot2c_i32_i16=partial(_dot, "i2"),
)
rows(
    "i32 <- i32 i32 i32",
    saturates=True,
    v_dot4_i32_i8=partial(_dot, "i1"),
    v_dot2_i32_i16=partial(_dot, "i2"),
)
rows(
    "u32 <- u32 u32 u32",
    saturates=True,
    v_dot4_u32_u8=partial(_dot, "u1"),
    v_dot2_u32_u16=partial(_dot, "u2"),
)
rows(
    "u16 <- u16 u16", saturates=True, v_add_u16=np.add, v_sub_u16=np.subtract, v_subrev_u16=_reversed_subtract
)
rows("i16 <- i16 i16", saturates=True, keeps_half=True, v_add_i16=np.add, v_sub_i16=np.subtract)
rows("u16 <- u16 u16", v_mul_lo_u16=np.multiply, v_lshlrev_b16=_shift_left, v_lshrrev_b16=_shift_right)
rows("i16 <- i16 i16", v_ashrrev_i16=_shift_right)
rows("u32 <- u16 u16 u32", v_mad_u32_u16=_multiply_add)
rows("i32 <- i16 i16 i32", v_mad_i32_i16=_multiply_add)
rows("u16 <- u32", v_sat_pk_u8_i16=lambda a: _bytes(a.astype(I16), (a >> 16).astype(I16), 0))
rows(
    "u16 <- i32 i32 u32",
    keeps_half=True,
    v_ashr_pk_i8_i32=lambda a, b, count: _bytes(_shift_right(count, a), _shift_right(count, b), -128),
    v_ashr_pk_u8_i32=lambda a, b, count: _bytes(_shift_right(count, a), _shift_right(count, b), 0),
)
rows("u64 <- u64", v_mov_b64=_same)
rows("u64 <- u32 u64", v_lshlrev_b64=_shift_left, v_lshrrev_b64=_shift_right)
rows("i64 <- u32 i64", v_ashrrev_i64=_shift_right)
rows("u64 <- u64 u32 u64", v_lshl_add_u64=lambda a, b, c: (a << (b & 7) if b.any() else a) + c)
rows("u16 <- u16 u16 u16", v_mad_legacy_u16=_multiply_add)
rows("i16 <- i16 i16 i16", v_mad_legacy_i16=_multiply_add)
rows("u16 <- u16 u16 u16", keeps_half=True, v_mad_u16=_multiply_add)
rows("i16 <- i16 i16 i16", keeps_half=True, v_mad_i16=_multiply_add)
rows("u32 <- u32 u32", v_min_u32=np.minimum, v_max_u32=np.maximum)
rows("i32 <- i32 i32", v_min_i32=np.minimum, v_max_i32=np.maximum)
rows("u16 <- u16 u16", v_min_u16=np.minimum, v_max_u16=np.maximum)
rows("i16 <- i16 i16", v_min_i16=np.minimum, v_max_i16=np.maximum)
rows("u32 <- u32 u32 u32", v_min3_u32=_least, v_max3_u32=_most, v_med3_u32=_median)
rows("i32 <- i32 i32 i32", v_min3_i32=_least, v_max3_i32=_most, v_med3_i32=_median)
rows("u16 <- u16 u16 u16", keeps_half=True, v_min3_u16=_least, v_max3_u16=_most, v_med3_u16=_median)
rows("i16 <- i16 i16 i16", keeps_half=True, v_min3_i16=_least, v_max3_i16=_most, v_med3_i16=_median)


@instruction(*(f"v_{verb}_co_u32" for verb in ("add", "sub", "subrev", "addc", "subb", "subbrev")))
def _with_carry(instruction: Instruction) -> Step:
    target, carry_out, a, b, *carry_in = instruction.operands
    lanewise = Lanewise(instruction)
    reads = lanewise.sources([a, b], [U32, U32])[:: -1 if "rev" in instruction.name else 1]
    combine = np.add if "add" in instruction.name else np.subtract
    carries, flag = [mask_register(each) for each in carry_in], mask_register(carry_out)
    write = lanewise.result(target, U32)

    def step(waves: Waves) -> None:
        total = combine(reads[0](waves), reads[1](waves), dtype=I64)
        for number in carries:
            total = combine(total, waves.mask(number))
        write(waves, total)
        waves.write_mask(flag, total >> 32 != 0)

    return step


@instruction("v_mad_u64_u32", "v_mad_i64_i32")
def _wide_multiply_add(instruction: Instruction) -> Step:
    """Multiplies and adds in 64 bits. The flag is bit 64 of the exact result."""
    target, carry_out, *operands = instruction.operands
    narrow, wide = (U32, U64) if "u64" in instruction.name else (I32, I64)
    lanewise = Lanewise(instruction)
    a, b, c = lanewise.sources(operands, [narrow, narrow, wide])
    write, flag = lanewise.result(target, wide), mask_register(carry_out)

    def step(waves: Waves) -> None:
        product, addend = a(waves).astype(wide) * b(waves), c(waves)
        total = product + addend
        write(waves, total)
        is_negative = (product & addend | (product ^ addend) & total) < 0
        waves.write_mask(flag, total < addend if wide == U64 else is_negative)

    return step


@instruction("v_bitop3_b32", "v_bitop3_b16")
def _truth_table(instruction: Instruction) -> Step:
    target, *operands = instruction.operands
    dtype, table = U32 if instruction.name.endswith("32") else U16, instruction.take("bitop3", 0)
    lanewise = Lanewise(instruction)
    reads = lanewise.sources(operands, [dtype] * 3)
    write = lanewise.result(target, dtype, keeps_half=dtype == U16)
    # The function as an exclusive or of products of its sources, which takes few steps for the usual ones.
    products = [
        [read for bit, read in zip((4, 2, 1), reads, strict=True) if term & bit]
        for term in range(8)
        if sum(table >> row & 1 for row in range(8) if row & term == row) % 2
    ]
    zero = np.zeros((1, 1, 1), dtype)

    def step(waves: Waves) -> None:
        terms = [reduce(np.bitwise_and, [read(waves) for read in each] or [~zero]) for each in products]
        write(waves, reduce(np.bitwise_xor, terms or [zero]))

    return step
