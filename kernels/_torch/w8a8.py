"""E4M3 activations times E4M3 weights."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import matmul, row_chunks, scale_blocks_, widen


def _dequantized(codes: Tensor, scale: Tensor) -> Tensor:
    return scale_blocks_(widen(codes.contiguous()), scale)


def _gemm(x: Tensor, weight: Tensor, x_scale: Tensor, row_scale: Tensor, out: Tensor | None) -> Tensor:
    out = _validate.output(out, (len(x), len(weight)), torch.bfloat16, x.device)
    tokens = _dequantized(x, x_scale)
    for rows in row_chunks(weight):
        out[:, rows] = matmul(tokens, _dequantized(weight[rows], row_scale[rows]).T)
    return out


def gemm_w8a8(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, out: Tensor | None = None
) -> Tensor:
    _validate.w8a8(x, weight, x_scale, weight_scale, blocked=False)
    return _gemm(x, weight, x_scale[:, None], weight_scale[:, None], out)


def gemm_w8a8_block(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, out: Tensor | None = None
) -> Tensor:
    _validate.w8a8(x, weight, x_scale, weight_scale, blocked=True)
    blocks = torch.arange(len(weight), device=x.device) // _validate.BLOCK
    return _gemm(x, weight, x_scale, weight_scale[blocks], out)
