"""BF16 weights to E4M3 codes and float32 scales."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import divide, narrow, row_chunks


def _pack(weight: Tensor, group: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    n, k = weight.shape
    codes = weight.new_empty((n, k), dtype=dtype)
    scale = weight.new_empty((n, k // group), dtype=torch.float32)
    for rows in row_chunks(weight):
        groups = weight[rows].float().unflatten(1, (-1, group))
        amax = groups.abs().amax(dim=2)
        scale[rows] = torch.where(amax > 0, divide(amax, torch.finfo(dtype).max), 1.0)
        codes[rows] = narrow(groups.div_(scale[rows, :, None]), dtype).flatten(1)
    return codes, scale


def prepack_row(weight: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    _validate.prepack(weight, dtype, grouped=False)
    codes, scale = _pack(weight, weight.shape[1], dtype)
    return codes, scale.flatten()


def prepack_group64(weight: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    _validate.prepack(weight, dtype, grouped=True)
    return _pack(weight, _validate.GROUP, dtype)
