"""FP4 activations times FP4 weights."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import matmul, row_chunks
from kernelproof.kernels._torch.block_formats import dequantize_fp4


def _gemm(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, alpha: float, out: Tensor | None
) -> Tensor:
    out = _validate.output(out, (len(x), len(weight)), torch.bfloat16, x.device)
    tokens = dequantize_fp4(x, x_scale)
    for rows in row_chunks(weight):
        out[:, rows] = matmul(tokens, dequantize_fp4(weight[rows], weight_scale[rows]).T) * alpha
    return out


def gemm_mxfp4(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, out: Tensor | None = None
) -> Tensor:
    _validate.fp4_gemm(x, weight, x_scale, weight_scale, 32, torch.uint8)
    return _gemm(x, weight, x_scale, weight_scale, 1.0, out)


def gemm_nvfp4(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    alpha: float,
    *,
    out: Tensor | None = None,
) -> Tensor:
    _validate.fp4_gemm(x, weight, x_scale, weight_scale, 16, torch.float8_e4m3fn)
    return _gemm(x, weight, x_scale, weight_scale, alpha, out)
