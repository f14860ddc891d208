"""BF16 activations times E4M3 weights."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import matmul, row_chunks, scale_blocks_, widen


def project(x: Tensor, weight: Tensor, scale: Tensor | None = None) -> Tensor:
    """Gives bf16(x · dequantᵀ), with scales by row [N], by group [N, groups], or none."""
    x = x.float()
    sums = x.new_empty((len(x), len(weight)))
    for rows in row_chunks(weight):
        values = widen(weight[rows])
        if scale is not None and scale.ndim == 2:
            scale_blocks_(values, scale[rows])
        sums[:, rows] = matmul(x, values.T)
    if scale is not None and scale.ndim == 1:
        sums *= scale
    return sums.bfloat16()


def gemm_row(x: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.gemm(x, weight, scale, grouped=False)
    out = _validate.output(out, (len(x), len(weight)), torch.bfloat16, x.device)
    return out.copy_(project(x, weight, scale))


def gemm_group64(x: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.gemm(x, weight, scale, grouped=True)
    out = _validate.output(out, (len(x), len(weight)), torch.bfloat16, x.device)
    return out.copy_(project(x, weight, scale))
