"""The dynamic per-token quantizer, with a row of weights for a token."""

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel


def prepack_row(target: Target) -> Kernel:
    target.require_triton_fp8()
    module = package.operator(target, "dynamic_per_token_quant_fp8_i8", "triton.quant.quant", "triton.quant")

    def kernel(weight: Tensor) -> tuple[Tensor, Tensor]:
        _validate.prepack(weight, target.fp8, grouped=False)
        arguments.dense(weight=weight)  # it would write the codes with the strides of the input
        codes = torch.empty_like(weight, dtype=target.fp8)
        return module.dynamic_per_token_quant_fp8_i8(
            codes, weight, weight.new_empty(len(weight), dtype=torch.float32)
        )

    return kernel
