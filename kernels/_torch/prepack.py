"""Quantizers of BF16 weights and activations, which give E4M3 codes and float32 scales."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import divide, narrow, row_chunks

_OCP = torch.float8_e4m3fn


def _pack(
    weight: Tensor, group: int, dtype: torch.dtype, largest: float | None = None
) -> tuple[Tensor, Tensor]:
    largest = largest or torch.finfo(dtype).max
    n, k = weight.shape
    codes = weight.new_empty((n, k), dtype=dtype)
    scale = weight.new_empty((n, k // group), dtype=torch.float32)
    for rows in row_chunks(weight):
        groups = weight[rows].float().unflatten(1, (-1, group))
        amax = groups.abs().amax(dim=2)
        scale[rows] = torch.where(amax > 0, divide(amax, largest), 1.0)
        codes[rows] = narrow(groups.div_(scale[rows, :, None]).clamp_(-largest, largest), dtype).flatten(1)
    return codes, scale


def prepack_row(weight: Tensor, *, dtype: torch.dtype = _OCP) -> tuple[Tensor, Tensor]:
    _validate.prepack(weight, dtype, grouped=False)
    codes, scale = _pack(weight, weight.shape[1], dtype)
    return codes, scale.flatten()


def prepack_group64(weight: Tensor, *, dtype: torch.dtype = _OCP) -> tuple[Tensor, Tensor]:
    _validate.prepack(weight, dtype, grouped=True)
    return _pack(weight, _validate.GROUP, dtype)


def quantize_token(
    x: Tensor, *, dtype: torch.dtype = _OCP, largest: float | None = None
) -> tuple[Tensor, Tensor]:
    _validate.quantize(x, dtype)
    codes, scale = _pack(x, x.shape[1], dtype, largest)
    return codes, scale.flatten()


def quantize_group128(
    x: Tensor, *, dtype: torch.dtype = _OCP, largest: float | None = None
) -> tuple[Tensor, Tensor]:
    _validate.quantize(x, dtype, grouped=True)
    return _pack(x, _validate.BLOCK, dtype, largest)


def quantize_tensor(
    x: Tensor, *, dtype: torch.dtype = _OCP, largest: float | None = None
) -> tuple[Tensor, Tensor]:
    _validate.quantize(x, dtype)
    codes, scale = _pack(x.reshape(1, -1), x.numel(), dtype, largest)
    return codes.view(x.shape), scale.flatten()
