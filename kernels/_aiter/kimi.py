"""The four Kimi-K3 FlyDSL kernels and their two quantizers. They refuse other shapes and views themselves."""

from functools import partial

import torch
from torch import Tensor

from kernelproof.kernels._aiter import arguments, flydsl_release, package
from kernelproof.kernels._aiter.target import Target, require_disassembler
from kernelproof.kernels._registry import Kernel, Unavailable

_KDA, _TAIL_FP8 = "kimi_k3_kda_input_group64", "latent_moe_tail_fp8"
_KDA_ROWS, _KDA_PADDING = 6284, 4
# What the quantizers' modules import for their launches, and the quantizers never use.
_NEED_FLYDSL = tuple(
    f"aiter.ops.flydsl.{name}" for name in ("utils", "kernels.tensor_shim", f"kernels.{_KDA}_gfx950")
)


def _kernel(name: str, target: Target) -> Kernel:
    target.require_amd("gfx950")
    package.find(name, f"flydsl.{name}")
    if obstacle := flydsl_release.obstacle():
        raise Unavailable(obstacle)
    if target.emulated:
        require_disassembler()
    return package.operator(target, name, f"flydsl.{name}")


latent_tail_bf16 = partial(_kernel, "latent_moe_tail")
latent_tail_fp8 = partial(_kernel, _TAIL_FP8)
mla_gate = partial(_kernel, "kimi_k3_mla_gate")


def kda_input(target: Target) -> Kernel:
    project = _kernel(_KDA, target)

    def kernel(hidden: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
        return project(hidden, weight, scale, output=out)

    return kernel


def _quantizer(name: str, module: str, target: Target) -> Kernel:
    if target.fmt != "e4m3":
        raise Unavailable(f"no such operator: {name} writes OCP E4M3 alone")
    package.find(name, f"flydsl.{module}")
    absent = () if target.amd and not flydsl_release.obstacle() else _NEED_FLYDSL
    return package.operator(target, name, f"flydsl.{module}", absent=absent)


prepack_row = partial(_quantizer, "quantize_latent_moe_tail_weight", _TAIL_FP8)


def prepack_group64(target: Target) -> Kernel:
    quantize = _quantizer(f"quantize_{_KDA}", _KDA, target)

    def kernel(weight: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the rows of zeros that an engine's weight has below, which AITER expects and drops."""
        if len(weight) != _KDA_ROWS:
            raise ValueError(f"weight has {len(weight)} rows, but AITER packs {_KDA_ROWS}")
        arguments.require_contiguous(weight=weight)
        return quantize(torch.nn.functional.pad(weight, (0, 0, 0, _KDA_PADDING)))

    return kernel
