"""BF16 weights and activations to E4M3 codes and float32 scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._triton.convert import store_e4m3
from kernelproof.kernels._triton.launch import codes_argument, is_fnuz, launch

_TILE = 1 << 11
_OCP = torch.float8_e4m3fn


@triton.jit
def _magnitude_bits(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads the bits of the magnitudes. They order as those do, and their maximum keeps a NaN."""
    return tl.load(pointers, mask, 0.0).to(tl.int16, bitcast=True).to(tl.int32) & 0x7FFF


@triton.jit
def _scale(amax_bits: tl.tensor, largest: tl.tensor) -> tl.tensor:
    amax = (amax_bits << 16).to(tl.float32, bitcast=True)
    # A device may flush a subnormal scale to zero, so none falls below 2^-126.
    return tl.where(amax > 0, tl.maximum(tl.div_rn(amax, largest), 1.1754943508222875e-38), 1.0)


@triton.jit
def _quotients(pointers: tl.tensor, mask: tl.tensor, scale: tl.tensor, largest: tl.tensor) -> tl.tensor:
    quotients = tl.div_rn(tl.load(pointers, mask, 0.0).to(tl.float32), scale)
    return tl.clamp(quotients, -largest, largest, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["groups"])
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

    amax_bits = tl.zeros((BLOCK_GROUPS,), tl.int32)
    for start in range(0, width, BLOCK_WIDTH):
        mask = (group[:, None] < groups) & (start + column < width)
        amax_bits = tl.maximum(amax_bits, tl.max(_magnitude_bits(weight + start + index, mask), axis=1))
    scale = _scale(amax_bits, largest)
    tl.store(scales + group, scale, group < groups)

    for start in range(0, width, BLOCK_WIDTH):
        mask = (group[:, None] < groups) & (start + column < width)
        quotients = _quotients(weight + start + index, mask, scale[:, None], largest)
        store_e4m3(codes + start + index, quotients, mask, FNUZ)


@triton.jit
def _find_amax(x: tl.tensor, amax_bits: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.atomic_max(amax_bits, tl.max(_magnitude_bits(x + index, index < size)))


@triton.jit
def _pack_tensor(
    x: tl.tensor,
    amax_bits: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    size: tl.tensor,
    largest: tl.tensor,
    FNUZ: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    scale = _scale(tl.load(amax_bits), largest)
    tl.store(scales, scale, tl.program_id(0) == 0)
    store_e4m3(codes + index, _quotients(x + index, index < size, scale, largest), index < size, FNUZ)


def _pack(
    weight: Tensor, width: int, dtype: torch.dtype, largest: float | None = None
) -> tuple[Tensor, Tensor]:
    """Gives one scale to each run of `width` elements."""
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
        float(largest or torch.finfo(dtype).max),
        FNUZ=is_fnuz(codes),
        BLOCK_GROUPS=block_groups,
        BLOCK_WIDTH=block_width,
    )
    return codes, scales


def prepack_row(weight: Tensor, *, dtype: torch.dtype = _OCP) -> tuple[Tensor, Tensor]:
    _validate.prepack(weight, dtype, grouped=False)
    return _pack(weight, weight.shape[1], dtype)


def prepack_group64(weight: Tensor, *, dtype: torch.dtype = _OCP) -> tuple[Tensor, Tensor]:
    _validate.prepack(weight, dtype, grouped=True)
    codes, scales = _pack(weight, _validate.GROUP, dtype)
    return codes, scales.view(len(weight), -1)


def quantize_token(
    x: Tensor, *, dtype: torch.dtype = _OCP, largest: float | None = None
) -> tuple[Tensor, Tensor]:
    _validate.quantize(x, dtype)
    return _pack(x, x.shape[1], dtype, largest)


def quantize_group128(
    x: Tensor, *, dtype: torch.dtype = _OCP, largest: float | None = None
) -> tuple[Tensor, Tensor]:
    _validate.quantize(x, dtype, grouped=True)
    codes, scales = _pack(x, _validate.BLOCK, dtype, largest)
    return codes, scales.view(len(x), -1)


def quantize_tensor(
    x: Tensor, *, dtype: torch.dtype = _OCP, largest: float | None = None
) -> tuple[Tensor, Tensor]:
    _validate.quantize(x, dtype)
    x, size, largest = x.contiguous(), x.numel(), float(largest or torch.finfo(dtype).max)
    amax_bits = x.new_zeros(1, dtype=torch.int32)
    codes, scale = x.new_empty(x.shape, dtype=dtype), x.new_empty(1, dtype=torch.float32)
    tiles = triton.cdiv(size, _TILE)
    launch(_find_amax, tiles, x, amax_bits, size, TILE=_TILE)
    launch(
        _pack_tensor,
        tiles,
        x,
        amax_bits,
        codes_argument(codes),
        scale,
        size,
        largest,
        FNUZ=is_fnuz(codes),
        TILE=_TILE,
    )
    return codes, scale
