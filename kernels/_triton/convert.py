"""Device functions that convert between float32 and the narrow formats."""

import triton
import triton.language as tl


@triton.jit
def _encode_in_software(values: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    # The float32 exponent field of the smallest normal code.
    LOWEST: tl.constexpr = 120 if FNUZ else 121
    bits = values.to(tl.int32, bitcast=True)
    sign = (bits >> 24) & 0x80
    magnitude = bits & 0x7FFFFFFF
    exponent = magnitude >> 23
    significand = (magnitude & 0x7FFFFF) | 0x800000
    # A normal code drops 20 bits and a subnormal more; from 25 on, nothing is left.
    dropped = tl.minimum(20 + tl.maximum(LOWEST - exponent, 0), 25)
    odd = (significand >> dropped) & 1
    rounded = (significand + (1 << (dropped - 1)) - 1 + odd) >> dropped
    # The leading bit, and any carry of the rounding, add to the exponent.
    code = (tl.maximum(exponent - LOWEST, 0) << 3) + rounded
    is_nan = magnitude > 0x7F800000
    if FNUZ:
        code = tl.where(code == 0, 0, sign | tl.minimum(code, 0x7F))
        code = tl.where(is_nan, 0x80, code)
    else:
        code = sign | tl.where(is_nan, 0x7F, tl.minimum(code, 0x7E))
    return code.to(tl.uint8)


@triton.jit
def _decode_in_software(codes: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    BIAS: tl.constexpr = 8 if FNUZ else 7
    bits = codes.to(tl.int32)
    magnitude = bits & 0x7F
    normal = (magnitude << 20) + ((127 - BIAS) << 23)
    subnormal = (magnitude.to(tl.float32) * (0.25 / (1 << BIAS))).to(tl.int32, bitcast=True)
    number = tl.where(magnitude < 8, subnormal, normal) | ((bits & 0x80) << 24)
    is_nan = bits == 0x80 if FNUZ else magnitude == 0x7F
    return tl.where(is_nan, 0x7FC00000, number).to(tl.float32, bitcast=True)


@triton.jit
def store_e4m3(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, FNUZ: tl.constexpr) -> None:
    """Rounds float32 values with saturation and stores them: in software if the pointers are to bytes."""
    if pointers.dtype.element_ty == tl.uint8:
        codes = _encode_in_software(values, FNUZ)
    else:
        LARGEST: tl.constexpr = 240.0 if FNUZ else 448.0
        clamped = tl.clamp(values, -LARGEST, LARGEST, propagate_nan=tl.PropagateNan.ALL)
        codes = clamped.to(pointers.dtype.element_ty)
    tl.store(pointers, codes, mask)


@triton.jit
def widen(values: tl.tensor, FNUZ: tl.constexpr) -> tl.tensor:
    """Converts BF16 or E4M3 to float32: in software if the values are bytes."""
    return _decode_in_software(values, FNUZ) if values.dtype == tl.uint8 else values.to(tl.float32)


@triton.jit
def round_to_bf16(values: tl.tensor) -> tl.tensor:
    return values.to(tl.bfloat16).to(tl.float32)
