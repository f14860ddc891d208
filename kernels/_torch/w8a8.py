"""E4M3 activations times E4M3 weights."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import matmul, row_chunks, widen


def _dequantized(codes: Tensor, scale: Tensor) -> Tensor:
    return widen(codes).unflatten(1, (scale.shape[1], -1)).mul_(scale[:, :, None]).flatten(1)


def _gemm(x: Tensor, weight: Tensor, x_scale: Tensor, row_scale: Tensor, out: Tensor | None) -> Tensor:
    out = _validate.output(out, (len(x), len(weight)), torch.bfloat16, x.device)
    tokens = _dequantized(x.contiguous(), x_scale)
    for rows in row_chunks(weight):
        out[:, rows] = matmul(tokens, _dequantized(weight[rows].contiguous(), row_scale[rows]).T)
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
