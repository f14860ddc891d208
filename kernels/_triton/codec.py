"""E4M3 encode and decode."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._triton.convert import store_e4m3, widen
from kernelproof.kernels._triton.launch import codes_argument, is_fnuz, launch

_BLOCK = 1 << 11


@triton.jit
def _encode(x: tl.tensor, out: tl.tensor, size: tl.tensor, FNUZ: tl.constexpr, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    store_e4m3(out + index, tl.load(x + index, index < size).to(tl.float32), index < size, FNUZ)


@triton.jit
def _decode(
    codes: tl.tensor, out: tl.tensor, size: tl.tensor, FNUZ: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, widen(tl.load(codes + index, index < size), FNUZ), index < size)


def e4m3_encode(x: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn, out: Tensor | None = None) -> Tensor:
    _validate.encode(x, dtype)
    out = _validate.output(out, x.shape, dtype, x.device)
    size = x.numel()
    launch(
        _encode, triton.cdiv(size, _BLOCK), x.contiguous(), codes_argument(out), size, is_fnuz(out), _BLOCK
    )
    return out


def e4m3_decode(codes: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.decode(codes)
    out = _validate.output(out, codes.shape, torch.float32, codes.device)
    source, size = codes_argument(codes).contiguous(), codes.numel()
    launch(_decode, triton.cdiv(size, _BLOCK), source, out, size, is_fnuz(codes), _BLOCK)
    return out
