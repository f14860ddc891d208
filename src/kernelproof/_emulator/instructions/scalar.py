"""The scalar unit's arithmetic. A row says what goes to the destination and what to SCC."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..syntax import EXEC, SCC, Instruction, Operand, parse_operand
from ..waves import Waves
from . import bits
from .compare import ORDERINGS
from .operands import I32, I64, TYPES, U32, U64, destination, mask_register, plain, signature, typed, word
from .table import Step, define

Function = Callable[..., np.ndarray]
_LOGIC: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
_SCC, _EXEC = parse_operand("scc"), parse_operand("exec")


def _rows(types: str, flag: Function | None, **functions: Function) -> None:
    """Defines instructions. `flag` gives SCC from the result as computed and as stored, and the sources.

    Sources beyond an instruction's own are its destination in the `k` forms, and SCC otherwise.
    """
    for name, function in functions.items():
        define(name, partial(_build, types, function, flag))


def _build(types: str, function: Function, flag: Function | None, instruction: Instruction) -> Step:
    result, sources = signature(types)
    target, *operands = instruction.operands
    if instruction.name.startswith(("s_movk", "s_cmovk", "s_addk", "s_mulk")):
        operands = [_immediate(instruction), target]
    elif instruction.name.startswith(("s_bitset", "s_cmov")):
        operands.append(target)
    reads = [typed(plain(each), dtype) for each, dtype in zip([*operands, _SCC], sources, strict=False)]
    write = destination(target)

    def step(waves: Waves) -> None:
        values = [read(waves) for read in reads]
        exact = function(*values)
        stored = exact.astype(result, copy=False)
        write(waves, stored)
        if flag:
            waves.scalars[SCC] = flag(exact, stored, *values).astype(U32)

    return step


def _immediate(instruction: Instruction) -> Operand:
    value = instruction.immediate
    return Operand(
        str(value), "integer", value - (value >> 15 << 16) if "_i32" in instruction.name else value
    )


def _nonzero(exact: np.ndarray, stored: np.ndarray, *sources: np.ndarray) -> np.ndarray:
    return stored != 0


def _overflow(exact: np.ndarray, stored: np.ndarray, *sources: np.ndarray) -> np.ndarray:
    return exact != stored


def _extract(value: np.ndarray, field: np.ndarray) -> np.ndarray:
    return bits.bit_field(value, field, field >> 16 & 0x7F)


def _shift_add(count: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a.astype(I64) << count) + b


def _choose(a: np.ndarray, b: np.ndarray, condition: np.ndarray) -> np.ndarray:
    return np.where(condition, a, b)


def _bit(place: np.ndarray, like: np.ndarray) -> np.ndarray:
    return bits.shifted_left(np.ones_like(like), place)


_ADD, _SUBTRACT = partial(np.add, dtype=I64), partial(np.subtract, dtype=I64)
_rows("u32 <- u32", None, s_mov_b32=np.asarray, s_movk_i32=np.asarray, s_brev_b32=bits.reversed_bits)
_rows("u64 <- u64", None, s_mov_b64=np.asarray, s_brev_b64=bits.reversed_bits)
_rows("u32 <- u32 u32 u32", None, s_cselect_b32=_choose, s_cmov_b32=_choose, s_cmovk_i32=_choose)
_rows("u64 <- u64 u64 u32", None, s_cselect_b64=_choose, s_cmov_b64=_choose)
_rows("i32 <- i32 i32", _overflow, s_add_i32=_ADD, s_addk_i32=_ADD, s_sub_i32=_SUBTRACT)
_rows(
    "u32 <- u32 u32",
    _overflow,
    s_add_u32=_ADD,
    s_sub_u32=_SUBTRACT,
    s_lshl1_add_u32=partial(_shift_add, 1),
    s_lshl2_add_u32=partial(_shift_add, 2),
    s_lshl3_add_u32=partial(_shift_add, 3),
    s_lshl4_add_u32=partial(_shift_add, 4),
)
_rows(
    "u32 <- u32 u32 u32",
    _overflow,
    s_addc_u32=lambda a, b, carry: _ADD(a, b) + carry,
    s_subb_u32=lambda a, b, borrow: _SUBTRACT(a, b) - borrow,
)
_rows("i32 <- i32 i32", None, s_mul_i32=np.multiply, s_mulk_i32=np.multiply, s_mul_hi_i32=bits.high_product)
_rows(
    "u32 <- u32 u32",
    None,
    s_mul_hi_u32=bits.high_product,
    s_bfm_b32=bits.ones,
    s_pack_ll_b32_b16=lambda a, b: a & 0xFFFF | b << 16,
    s_pack_lh_b32_b16=lambda a, b: a & 0xFFFF | b & 0xFFFF_0000,
    s_pack_hh_b32_b16=lambda a, b: a >> 16 | b & 0xFFFF_0000,
)
_rows("u64 <- u32 u32", None, s_bfm_b64=partial(bits.ones, dtype=U64))
_rows("i32 <- i32", None, s_sext_i32_i8=lambda a: a << 24 >> 24, s_sext_i32_i16=lambda a: a << 16 >> 16)
_rows("i32 <- i32", _nonzero, s_abs_i32=np.abs)
_rows("i32 <- i32 i32", _nonzero, s_absdiff_i32=lambda a, b: np.abs(a - b))
_rows("i32 <- i32", None, s_flbit_i32=bits.leading_signs)
_rows("i32 <- i64", None, s_flbit_i32_i64=bits.leading_signs)
for _kind in ("u32", "i32"):
    _types = f"{_kind} <- {_kind} {_kind}"
    _rows(_types, lambda exact, stored, a, b: a < b, **{f"s_min_{_kind}": np.minimum})
    _rows(_types, lambda exact, stored, a, b: a >= b, **{f"s_max_{_kind}": np.maximum})
_rows("u32 <- u32 u32", _nonzero, **{f"s_{name}_b32": each for name, each in _LOGIC.items()})
for _n in (32, 64):
    _rows(f"u{_n} <- u{_n}", _nonzero, **{f"s_not_b{_n}": np.invert})
    _rows(
        f"u{_n} <- u{_n} u32",
        _nonzero,
        **{f"s_lshl_b{_n}": bits.shifted_left, f"s_lshr_b{_n}": bits.shifted_right, f"s_bfe_u{_n}": _extract},
    )
    _rows(f"i{_n} <- i{_n} u32", _nonzero, **{f"s_ashr_i{_n}": bits.shifted_right, f"s_bfe_i{_n}": _extract})
    _rows(
        f"u{_n} <- u32 u{_n}",
        None,
        **{f"s_bitset0_b{_n}": lambda i, a: a & ~_bit(i, a), f"s_bitset1_b{_n}": lambda i, a: a | _bit(i, a)},
    )
    _rows(f"i32 <- u{_n}", _nonzero, **{f"s_bcnt1_i32_b{_n}": np.bitwise_count})
    _rows(f"i32 <- u{_n}", _nonzero, **{f"s_bcnt0_i32_b{_n}": lambda a: np.bitwise_count(~a)})
    _rows(
        f"i32 <- u{_n}",
        None,
        **{
            f"s_ff1_i32_b{_n}": bits.trailing_zeros,
            f"s_ff0_i32_b{_n}": lambda a: bits.trailing_zeros(~a),
            f"s_flbit_i32_b{_n}": bits.leading_zeros,
        },
    )


def _compare(test: Function, types: list[np.dtype], instruction: Instruction) -> Step:
    left, right = instruction.operands
    right = _immediate(instruction) if "cmpk" in instruction.name else right
    a, b = typed(plain(left), types[0]), typed(plain(right), types[1])

    def step(waves: Waves) -> None:
        waves.scalars[SCC] = test(a(waves), b(waves)).astype(U32)

    return step


for _name, _test in (ORDERINGS | {"lg": np.not_equal}).items():
    for _kind in ("u32", "i32", "u64") if _name in ("eq", "lg") else ("u32", "i32"):
        define(f"s_cmp_{_name}_{_kind}", partial(_compare, _test, [TYPES[_kind]] * 2))
    define(f"s_cmpk_{_name}_u32", partial(_compare, _test, [U32, U32]))
    define(f"s_cmpk_{_name}_i32", partial(_compare, _test, [I32, I32]))
for _n, _dtype in ((32, U32), (64, U64)):
    define(f"s_bitcmp0_b{_n}", partial(_compare, lambda a, i: a & _bit(i, a) == 0, [_dtype, U32]))
    define(f"s_bitcmp1_b{_n}", partial(_compare, lambda a, i: a & _bit(i, a) != 0, [_dtype, U32]))


def _on_masks(combine: Function, instruction: Instruction) -> Step:
    """Combines 64-bit masks one dword at a time, which is quicker. A `saveexec` saves EXEC, and sets it."""
    target, left, right, *_ = *map(plain, instruction.operands), _EXEC
    saves, number = "saveexec" in instruction.name, mask_register(target)
    (a_low, a_high), (b_low, b_high) = ([word(each, i, U64) for i in (0, 1)] for each in (left, right))

    def step(waves: Waves) -> None:
        before = b_low(waves), b_high(waves)
        low, high = combine(a_low(waves), before[0]), combine(a_high(waves), before[1])
        if saves:
            waves.write_scalar(number, *before)
        waves.write_scalar(EXEC if saves else number, low, high)
        waves.scalars[SCC] = np.sign(low | high)

    return step


for _name, _combine in _LOGIC.items():
    define(f"s_{_name}_b64", partial(_on_masks, _combine))
for _name, _combine in (_LOGIC | {"andn1": lambda a, b: ~a & b, "orn1": lambda a, b: ~a | b}).items():
    define(f"s_{_name}_saveexec_b64", partial(_on_masks, _combine))
