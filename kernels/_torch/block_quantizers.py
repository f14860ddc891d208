"""Quantizers to MXFP4, MXFP8, NVFP4, and FP8 with a power of two for each 128 columns."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.block_formats import TO_WHOLE, nearest, shared_scale, to_e8m0, to_fp4


class Element(NamedTuple):
    """The float format of a block's elements."""

    largest: float
    mantissa_bits: int
    bias: int


E2M1, E4M3 = Element(6.0, 1, 1), Element(448.0, 3, 7)
_FP8 = {torch.float8_e4m3fn: E4M3, torch.float8_e4m3fnuz: Element(240.0, 3, 8)}
_LEAST_SCALES = {"least-zero": 0.0, "least-subnormal": 2.0**-9, "least-normal": 2.0**-6}


def quantize_blocks(x: Tensor, size: int, element: Element, rule: str, ties: str) -> tuple[Tensor, Tensor]:
    """Gives the elements, and the power of two that each `size` columns share, both as float32."""
    emax = int(math.log2(element.largest))
    # For each rule: the mantissa of the amax past which the scale doubles, and whether it does on it too.
    steps = {
        "floor": (2.0, True),
        "ceil": (1.0, False),
        "rceil": (element.largest / 2**emax, False),
        "even": (2 - 2.0 ** -(element.mantissa_bits + 1), True),
        "even-fp4": (1.75, True),
        "half": (1.5, True),
    }
    blocks = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % size)).unflatten(1, (-1, size))
    scale = shared_scale(blocks.abs().amax(-1), emax, *steps[rule])
    return nearest(blocks / scale[..., None], *element, TO_WHOLE[ties]).flatten(1)[:, : x.shape[1]], scale


def to_mxfp4(x: Tensor, scale_rule: str = "rceil", ties: str = "even") -> tuple[Tensor, Tensor]:
    """Gives the packed codes and the E8M0 scales of a matrix of any float type."""
    codes, scale = quantize_blocks(x, _validate.MX_BLOCK, E2M1, scale_rule, ties)
    return to_fp4(codes), to_e8m0(scale)


def quantize_mxfp4(x: Tensor, *, scale_rule: str = "rceil", ties: str = "even") -> tuple[Tensor, Tensor]:
    _validate.block_quantize(x, 2)
    return to_mxfp4(x, scale_rule, ties)


def quantize_mxfp8(
    x: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn, scale_rule: str = "rceil", ties: str = "even"
) -> tuple[Tensor, Tensor]:
    _validate.quantize(x, dtype)
    codes, scale = quantize_blocks(x, _validate.MX_BLOCK, _FP8[dtype], scale_rule, ties)
    return codes.to(dtype).contiguous(), to_e8m0(scale)


def quantize_group128_ue8m0(
    x: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn, scale_rule: str = "rceil", ties: str = "even"
) -> tuple[Tensor, Tensor]:
    _validate.quantize(x, dtype)
    codes, scale = quantize_blocks(x, _validate.BLOCK, _FP8[dtype], scale_rule, ties)
    return codes.to(dtype).contiguous(), scale


def quantize_nvfp4(
    x: Tensor,
    global_scale: Tensor,
    *,
    scale_rule: str = "least-zero",
    ties: str = "even",
    variant: str | None = None,
) -> tuple[Tensor, Tensor]:
    _validate.block_quantize(x, 16, global_scale)
    blocks, g = x.float().unflatten(1, (-1, 16)), 1 / global_scale if variant == "inverse" else global_scale
    scale = (blocks.abs().amax(-1) / (6 * g)).clamp(_LEAST_SCALES[scale_rule], 448).to(torch.float8_e4m3fn)
    divisor = (scale.float() * g)[..., None]
    quotient = torch.where(divisor > 0, blocks / divisor, 0)
    return to_fp4(nearest(quotient, *E2M1, TO_WHOLE[ties]).flatten(1)), scale.contiguous()
