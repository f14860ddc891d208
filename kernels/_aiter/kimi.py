"""The four Kimi-K3 FlyDSL kernels and their two quantizers. They refuse other shapes and views themselves."""

from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel, Unavailable

_KDA, _TAIL_FP8 = "kimi_k3_kda_input_group64", "latent_moe_tail_fp8"
_KDA_ROWS, _KDA_PADDING = 6284, 4


def _kernel(name: str, target: Target) -> Kernel:
    target.require_hip("gfx950")
    kernel = getattr(package.operator(target, name, f"flydsl.{name}"), name)
    if find_spec("flydsl") is None:
        raise Unavailable("no FlyDSL: the package flydsl is not installed")
    return kernel


latent_tail_bf16 = partial(_kernel, "latent_moe_tail")
latent_tail_fp8 = partial(_kernel, _TAIL_FP8)
mla_gate = partial(_kernel, "kimi_k3_mla_gate")


def kda_input(target: Target) -> Kernel:
    project = _kernel(_KDA, target)

    def kernel(hidden: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
        return project(hidden, weight, scale, output=out)

    return kernel


def _quantizer(name: str, module: str, target: Target) -> Kernel:
    quantize = getattr(package.operator(target, name, f"flydsl.{module}"), name)
    if target.architecture is None:
        raise Unavailable(f"no GPU: {name} takes only tensors on one")
    if target.fmt != "e4m3":
        raise Unavailable(f"no such operator: {name} writes OCP E4M3 alone")
    return quantize


prepack_row = partial(_quantizer, "quantize_latent_moe_tail_weight", _TAIL_FP8)


def prepack_group64(target: Target) -> Kernel:
    quantize = _quantizer(f"quantize_{_KDA}", _KDA, target)

    def kernel(weight: Tensor) -> tuple[Tensor, Tensor]:
        """AITER takes the weight as an engine holds it, with rows of zeros below, and drops those."""
        if len(weight) != _KDA_ROWS:
            raise ValueError(f"weight has {len(weight)} rows, but AITER packs {_KDA_ROWS}")
        arguments.dense(weight=weight)
        return quantize(torch.nn.functional.pad(weight, (0, 0, 0, _KDA_PADDING)))

    return kernel
