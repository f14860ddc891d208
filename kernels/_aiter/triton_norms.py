"""The RMS norms, with their fused residual add and quantizers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.choice import Choice
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import NO_KERNEL, Kernel, Unavailable

Results = tuple[Tensor, ...]
# The shapes that lead a wrapper to each of its paths.
_OF_RMSNORM = {"persistent": (611, 80), "blocked": (1, 32784)}
_OF_GROUPS = {"1-wave": (3, 384), "4-waves": (3, 1152), "8-waves": (3, 2176), "16-waves": (3, 4224)}
_OF_MXFP4 = {"masked": (3, 160), "unmasked": (3, 256)}
_PATHS = {
    "": _OF_RMSNORM | {"padded": (3, 203)},
    "_fp8_token": _OF_RMSNORM,
    "_fp8_group128": _OF_GROUPS,
    "_mxfp4": _OF_MXFP4,
}


def rms_norm(target: Target) -> Kernel:
    """Gives the kernel for the norm with or without an add, as do the other loaders."""
    if target.choice == "padded":
        return _adapted(_load(target, "normalization", "fused_add_rmsnorm_pad", "fused_add_rmsnorm_pad"))
    plain, adding = (
        _load(target, "normalization", "rmsnorm", f) for f in ("rms_norm", "rmsnorm2d_fwd_with_add")
    )

    def normalize(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Tensor | Results:
        if residual is None:
            return plain(x, weight, eps)
        out, total = torch.empty_like(x), torch.empty_like(x)
        adding(out, x, residual, total, weight, eps)
        return out, total

    return _adapted(normalize)


def rms_norm_fp8_token(target: Target) -> Kernel:
    target.require_triton_fp8()
    plain, adding = (
        _load(target, "normalization", "rmsnorm", f"rmsnorm2d_fwd_with_{each}dynamicquant")
        for each in ("", "add_")
    )

    def normalize(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Results:
        codes, scale = torch.empty_like(x, dtype=target.fp8), x.new_empty(len(x), dtype=torch.float32)
        if residual is None:
            plain(codes, x, scale, weight, eps)
            return codes, scale
        adding(codes, x, residual, total := torch.empty_like(x), scale, weight, eps)
        return codes, scale, total

    return _adapted(normalize)


def rms_norm_fp8_group128(target: Target) -> Kernel:
    target.require_triton_fp8()
    return _fused(
        _load(target, "quant", "fused_fp8_quant", "fused_rms_fp8_group_quant"), dtype_quant=target.fp8
    )


def rms_norm_mxfp4(target: Target) -> Kernel:
    return _fused(_load(target, "quant", "fused_mxfp4_quant", "fused_rms_mxfp4_quant"))


def rms_norm_mxfp8(target: Target) -> Kernel:
    """Gives the kernel for the norm alone, since AITER has none with an add."""
    target.require_triton_fp8()
    quantize = _load(target, "quant", "fused_mxfp8_quant", "fused_rms_mxfp8_quant")
    return _adapted(lambda x, weight, eps, residual: quantize(x, weight, eps))


add_rms_norm, add_rms_norm_fp8_token = rms_norm, rms_norm_fp8_token
add_rms_norm_fp8_group128, add_rms_norm_mxfp4 = rms_norm_fp8_group128, rms_norm_mxfp4


def _fused(quantize: Kernel, **keywords: Any) -> Kernel:
    """Adapts a function that gives the codes with their scales first, and the sum or None last."""

    def normalize(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None) -> Results:
        pair, *_, total = quantize(x, weight, eps, res1=residual, **keywords)
        return pair if residual is None else (*pair, total)

    return _adapted(normalize)


def _adapted(normalize: Kernel) -> Kernel:
    """Gives a kernel with a contract's arguments. AITER takes the strides of x for other tensors too."""

    def kernel(x: Tensor, *operands: Any) -> Any:
        *_, residual, weight, eps = None, *operands
        _validate.norm(x, residual, weight)
        arguments.require_contiguous(
            x=x, weight=weight, **({} if residual is None else {"residual": residual})
        )
        return normalize(x, weight, eps, residual)

    return kernel


def _load(target: Target, folder: str, module: str, function: str) -> Kernel:
    if target.variant:  # every variant writes the residual in place, and AITER's functions return it
        raise Unavailable(NO_KERNEL)
    modules = package.triton_modules(folder, module)
    return package.operator(target, function, *modules, absent=["aiter.utility.dtypes"])


def choices(architecture: str) -> Iterator[Choice]:
    """Yields a shape for each path of each wrapper. A later AITER has one more, past 8192 rows."""
    for kind, paths in _PATHS.items():
        suffix = "_fnuz" if "fp8" in kind and architecture == "gfx942" else ""
        for name, (m, k) in paths.items():
            for add in ("", "add_"):
                yield Choice(name, f"{add}rms_norm{kind}{suffix}", _reaching(m, k))
    yield Choice("many-rows", "rms_norm", _reaching(8195, 24))


def _reaching(m: int, k: int) -> dict[str, Any]:
    """Gives a choice's keys. A large shape is slow to emulate, and gets only the probes of every shape."""
    if m * k < 1 << 15:
        return {"shapes": [{"m": m, "k": k}]}
    return {"shapes": [{"m": 3, "k": 80}], "probe_shapes": [{"m": m, "k": k}]}
