"""The three instructions around a reciprocal with which compilers build a correctly rounded division."""

import numpy as np

from ..syntax import VCC, Instruction
from ..waves import Waves
from .fused import fma32, fma64, odd_sum
from .operands import F32, F64, mask_register
from .table import Step, instruction
from .vector import Lanewise, rows

# The exponent by which operands are scaled, the gap that needs it, and the largest tiny exponent.
_LIMITS = {F32: (64, 96, 23), F64: (128, 768, 53)}


def exponent_field(value: np.ndarray) -> np.ndarray:
    info = np.finfo(value.dtype)
    return value.view(f"i{value.itemsize}") >> info.nmant & (1 << info.nexp) - 1


@instruction("v_div_scale_f32", "v_div_scale_f64")
def _scale(instruction: Instruction) -> Step:
    """Scales one of the operands away from the ends of the range, and flags a quotient to be scaled back."""
    target, flag, *operands = instruction.operands
    dtype = F32 if instruction.name.endswith("32") else F64
    lanewise = Lanewise(instruction)
    reads, write = lanewise.sources(operands, [dtype] * 3), lanewise.result(target, dtype)
    (shift, gap, tiny), least = _LIMITS[dtype], np.finfo(dtype).smallest_normal
    flags = mask_register(flag)

    def step(waves: Waves) -> None:
        value, divisor, dividend = np.broadcast_arrays(*(read(waves) for read in reads))
        up, down, size = np.ldexp(value, shift), np.ldexp(value, -shift), np.abs(divisor)
        small_reciprocal = (size > 1 / least) & np.isfinite(size)
        small_quotient = (np.abs(dividend) / least < size) & np.isfinite(size)
        cases = [  # the first that applies: its condition, its result and its flag
            ((dividend == 0) | (divisor == 0), dtype.type("nan"), False),
            (
                exponent_field(dividend) - exponent_field(divisor) >= gap,
                np.where(value == divisor, up, value),
                True,
            ),
            (size < least, up, False),
            (small_reciprocal & small_quotient, np.where(value == divisor, down, value), True),
            (small_reciprocal, down, False),
            (small_quotient, np.where(value == dividend, up, value), True),
            (exponent_field(dividend) <= tiny, up, False),
        ]
        flagged = np.zeros(value.shape, bool)
        for applies, result, is_flagged in reversed(cases):
            if applies.any():
                value, flagged = np.where(applies, result, value), np.where(applies, is_flagged, flagged)
        write(waves, value)
        waves.write_mask(flags, flagged)

    return step


@instruction("v_div_fmas_f32", "v_div_fmas_f64")
def _scale_back(instruction: Instruction) -> Step:
    """Undoes the scaling, by the factor that `_scale` used and not the one in the manual's pseudocode."""
    target, *operands = instruction.operands
    dtype = F32 if instruction.name.endswith("32") else F64
    lanewise = Lanewise(instruction)
    reads, write = lanewise.sources(operands, [dtype] * 3), lanewise.result(target, dtype)
    shift = _LIMITS[dtype][0]

    def step(waves: Waves) -> None:
        a, b, c = (read(waves) for read in reads)
        flagged = waves.mask(VCC)
        if dtype == F32 and not flagged.any():
            return write(waves, fma32(a, b, c))
        scale = np.where(np.abs(c) >= 2, shift, -shift) * flagged
        if dtype == F64:
            return write(waves, fma64(a, b, c, scale))
        return write(waves, np.ldexp(odd_sum(a.astype(F64) * b, c.astype(F64)), scale))

    return step


def _fix_up(quotient: np.ndarray, divisor: np.ndarray, dividend: np.ndarray) -> np.ndarray:
    """Gives the IEEE result where an operand is zero, infinite or NaN, or the quotient is out of range."""
    plain = dividend / divisor
    special = ~np.isfinite(plain) | ~np.isfinite(quotient) | (plain == 0)
    return np.where(special, plain, np.copysign(quotient, plain))


rows("f32 <- f32 f32 f32", v_div_fixup_f32=_fix_up)
rows("f64 <- f64 f64 f64", v_div_fixup_f64=_fix_up)
rows("f16 <- f16 f16 f16", keeps_half=True, v_div_fixup_f16=_fix_up)
