"""The elements and scales of the block formats, in float32 and integer arithmetic that any device has."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelproof.kernels._torch.arithmetic import scale_blocks_, widen

FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
ToWhole = Callable[[Tensor], Tensor]
# Each rounds a magnitude to a whole number, with ties as a contract's key `ties` has them.
TO_WHOLE: dict[str, ToWhole] = {
    **dict.fromkeys(("even", "either"), torch.round),
    "away": lambda x: x.floor() + (x - x.floor() >= 0.5),
    "toward-zero": lambda x: x.floor() + (x - x.floor() > 0.5),
}


def from_fp4(packed: Tensor) -> Tensor:
    nibbles = torch.stack([packed.long() & 15, packed.long() >> 4], -1).flatten(-2)
    magnitudes = torch.tensor(FP4_MAGNITUDES, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[nibbles]


def to_fp4(values: Tensor) -> Tensor:
    """Packs values of E2M1, with the even element in the low nibble."""
    codes = torch.bucketize(
        values.abs().contiguous(), torch.tensor(FP4_MAGNITUDES[:-1], device=values.device)
    )
    codes = (codes + 8 * values.signbit()).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def from_e8m0(codes: Tensor) -> Tensor:
    return (codes.int() << 23).clamp(min=1 << 22).view(torch.float32).where(codes < 255, torch.nan)


def to_e8m0(scales: Tensor) -> Tensor:
    """Gives the exponent fields of float32 values."""
    return (scales.contiguous().view(torch.int32) >> 23 & 255).to(torch.uint8)


def from_scales(stored: Tensor) -> Tensor:
    """Gives the float32 values of block scales, which are E8M0 in bytes or else E4M3."""
    return from_e8m0(stored) if stored.dtype == torch.uint8 else widen(stored)


def dequantize_fp4(packed: Tensor, scales: Tensor) -> Tensor:
    return scale_blocks_(from_fp4(packed.contiguous()), from_scales(scales.contiguous()))


def shared_scale(amax: Tensor, emax: int, step: float, inclusive: bool) -> Tensor:
    """Gives 2^(e - emax) for an amax of m · 2^e, doubled if m is past the step, or on it and `inclusive`."""
    half, exponent = torch.frexp(amax)
    is_past = 2 * half >= step if inclusive else 2 * half > step
    codes = (exponent + 126 - emax + is_past).clamp(0, 254).where(amax > 0, 0)
    return from_e8m0(codes.where(amax.isfinite(), 255))


def nearest(x: Tensor, largest: float, mantissa_bits: int, bias: int, to_whole: ToWhole) -> Tensor:
    """Rounds to a small float format, which saturates."""
    size = x.abs().clamp(max=largest)
    unit = from_e8m0(to_e8m0(size).int().clamp(min=128 - bias) - mantissa_bits)
    return (to_whole(size / unit) * unit).copysign(x)
