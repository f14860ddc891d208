"""The Triton quantizers to block formats. The choice `downcast` is the one of AITER's MoE."""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import package
from kernelproof.kernels._aiter.choice import Choice
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel

_QUANT = package.triton_modules("quant", "quant")
_OF_MOE = package.triton_modules("moe", "quant_moe")


def quantize_mxfp4(target: Target) -> Kernel:
    if target.choice == "downcast":
        return _downcast(target, torch.uint8)
    quantize = package.operator(target, "dynamic_mxfp4_quant", *_QUANT)

    def kernel(x: Tensor) -> tuple[Tensor, Tensor]:
        _validate.block_quantize(x, 4)
        return quantize(x)

    return kernel


def quantize_mxfp8(target: Target) -> Kernel:
    """Loads `dynamic_mxfp8_quant`, or the quantizer of the MoE in an AITER that lacks it."""
    target.require_triton_fp8()
    module = package.module(target, package.find("dynamic_mxfp8_quant", *_QUANT))
    if target.choice == "downcast" or not hasattr(module, "dynamic_mxfp8_quant"):
        return _downcast(target, target.fp8)

    def kernel(x: Tensor) -> tuple[Tensor, Tensor]:
        _validate.block_quantize(x, 32)
        return module.dynamic_mxfp8_quant(x, quant_dtype=target.fp8)

    return kernel


def quantize_nvfp4(target: Target) -> Kernel:
    target.require_triton_fp8()
    quantize = package.operator(target, "dynamic_nvfp4_quant", *_QUANT)

    def kernel(x: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
        _validate.block_quantize(x, 16, global_scale)
        return quantize(x, global_scale)

    return kernel


def _downcast(target: Target, dtype: torch.dtype) -> Kernel:
    downcast = package.operator(target, "downcast_to_mxfp", *_OF_MOE)

    def kernel(x: Tensor) -> tuple[Tensor, Tensor]:
        _validate.block_quantize(x, 2 if dtype == torch.uint8 else 1)
        return downcast(x, dtype, axis=1)

    return kernel


def choices(architecture: str) -> Iterator[Choice]:
    """Yields each tile of `dynamic_mxfp4_quant` with a shape that leads to it, and the MoE's quantizer."""
    if architecture != "gfx950":
        return
    rows = {1: 1, 2: 2, 4: 3, 8: 7, 16: 13, 32: 27}
    narrow = product({1: 1, 2: 2, 4: 3, 8: 67}.items(), {32: 32, 64: 64, 128: 96, 256: 608}.items())
    shapes = {f"{height}x{width}": (m, k) for (height, m), (width, k) in narrow}
    shapes |= {f"{height}x32-one-wave": (m, 1056) for height, m in rows.items()}
    shapes |= {"32x128": (35, 1184), "64x64": (33, 16416), "downcast": (131, 96)}
    for name, (m, k) in shapes.items():
        yield Choice(name, "quantize_mxfp4_aiter_narrow", {"shapes": [{"m": m, "k": k}]})
    yield Choice("downcast", "quantize_mxfp8", {"shapes": [{"m": 131, "k": 96}]})
