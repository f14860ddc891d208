"""E4M3 encode and decode."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.arithmetic import narrow


def e4m3_encode(x: Tensor, *, dtype: torch.dtype = torch.float8_e4m3fn, out: Tensor | None = None) -> Tensor:
    _validate.encode(x, dtype)
    return _validate.output(out, x.shape, dtype, x.device).copy_(narrow(x, dtype))


def e4m3_decode(codes: Tensor, *, out: Tensor | None = None) -> Tensor:
    _validate.decode(codes)
    return _validate.output(out, codes.shape, torch.float32, codes.device).copy_(codes)
