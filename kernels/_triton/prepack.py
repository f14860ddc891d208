"""BF16 weights to E4M3 codes and float32 scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._triton.convert import store_e4m3
from kernelproof.kernels._triton.launch import INTERPRETED, codes_argument, is_fnuz, launch

_TILE = 1 << 16 if INTERPRETED else 1 << 11


@triton.jit
def _pack_groups(
    weight: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    largest: tl.tensor,
    FNUZ: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    index = group[:, None] * width + column

    # Magnitudes order as their bits do. Unlike a float maximum, this keeps a NaN.
    amax_bits = tl.zeros((BLOCK_GROUPS,), tl.int32)
    for start in range(0, width, BLOCK_WIDTH):
        mask = (group[:, None] < groups) & (start + column < width)
        bits = tl.load(weight + start + index, mask, 0.0).to(tl.int16, bitcast=True)
        amax_bits = tl.maximum(amax_bits, tl.max(bits.to(tl.int32) & 0x7FFF, axis=1))
    amax = (amax_bits << 16).to(tl.float32, bitcast=True)
    scale = tl.where(amax > 0, tl.div_rn(amax, largest), 1.0)
    tl.store(scales + group, scale, group < groups)

    for start in range(0, width, BLOCK_WIDTH):
        mask = (group[:, None] < groups) & (start + column < width)
        values = tl.load(weight + start + index, mask, 0.0).to(tl.float32)
        store_e4m3(codes + start + index, tl.div_rn(values, scale[:, None]), mask, FNUZ)


def _pack(weight: Tensor, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Give one scale to each run of `width` elements."""
    groups = weight.numel() // width
    codes = weight.new_empty(weight.shape, dtype=dtype)
    scales = weight.new_empty(groups, dtype=torch.float32)
    block_width = min(triton.next_power_of_2(width), _TILE)
    block_groups = _TILE // block_width
    launch(
        _pack_groups,
        triton.cdiv(groups, block_groups),
        weight.contiguous(),
        codes_argument(codes),
        scales,
        groups,
        width,
        torch.finfo(dtype).max,
        FNUZ=is_fnuz(codes),
        BLOCK_GROUPS=block_groups,
        BLOCK_WIDTH=block_width,
    )
    return codes, scales


def prepack_row(weight: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    _validate.prepack(weight, dtype, grouped=False)
    return _pack(weight, weight.shape[1], dtype)


def prepack_group64(weight: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    _validate.prepack(weight, dtype, grouped=True)
    codes, scales = _pack(weight, _validate.GROUP, dtype)
    return codes, scales.view(len(weight), -1)
