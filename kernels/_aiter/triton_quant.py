"""The dynamic quantizers. For `prepack_row`, a row of weights is a token."""

from functools import partial

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel


def quantize_token(target: Target, per_tensor: bool = False) -> Kernel:
    name = "dynamic_per_tensor_quant_fp8_i8" if per_tensor else "dynamic_per_token_quant_fp8_i8"
    quantize = _load(target, name, "quant")

    def kernel(x: Tensor) -> tuple[Tensor, Tensor]:
        _validate.quantize(x, target.fp8)
        arguments.require_contiguous(x=x)  # it would write the codes with the strides of the input
        # The tensor's scale is an atomic maximum, which AITER's own callers start from zero.
        scale = (
            x.new_zeros(1, dtype=torch.float32) if per_tensor else x.new_empty(len(x), dtype=torch.float32)
        )
        return quantize(torch.empty_like(x, dtype=target.fp8), x, scale)

    return kernel


prepack_row = quantize_token
quantize_tensor = partial(quantize_token, per_tensor=True)


def quantize_group128(target: Target) -> Kernel:
    """Loads the quantizer that first flattens [M, heads, D], with one head. AITER has no plainer one."""
    quantize = _load(target, "fused_flatten_fp8_group_quant", "fused_fp8_quant")

    def kernel(x: Tensor) -> tuple[Tensor, Tensor]:
        _validate.quantize(x, target.fp8, grouped=True)
        return quantize(x[:, None], _validate.BLOCK, dtype_quant=target.fp8)

    return kernel


def _load(target: Target, function: str, module: str) -> Kernel:
    target.require_triton_fp8()
    return package.operator(target, function, *package.triton_modules("quant", module))
