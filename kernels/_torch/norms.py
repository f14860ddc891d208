"""RMS norms. The residual sum and the norm's result are rounded to BF16, as between separate kernels."""

from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._registry import Kernel, with_settings
from kernelproof.kernels._torch.block_quantizers import quantize_mxfp4, quantize_mxfp8
from kernelproof.kernels._torch.prepack import quantize_group128, quantize_token


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, out: Tensor | None = None) -> Tensor:
    _validate.norm(x, None, weight)
    out, wide = _validate.output(out, x.shape, x.dtype, x.device), x.contiguous().float()
    return out.copy_(wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + eps) * weight)


def write_in_place(results: tuple[Tensor, ...], x: Tensor, residual: Tensor, variant: str | None) -> Any:
    """Writes the results that a variant has in place, and gives the others. The last is the new residual."""
    kept = list(results)
    for operand in {"residual-in-place": [residual], "both-in-place": [residual, x]}.get(variant or "", []):
        operand.copy_(kept.pop())
    return kept[0] if len(kept) == 1 else tuple(kept) or None


def _quantizing(quantize: Kernel) -> Kernel:
    def kernel(x: Tensor, weight: Tensor, eps: float, **settings: Any) -> tuple[Tensor, Tensor]:
        return with_settings(quantize, settings)(rms_norm(x, weight, eps))

    return kernel


def _after_an_add(normalize: Kernel) -> Kernel:
    def kernel(
        x: Tensor, residual: Tensor, weight: Tensor, eps: float, variant: str | None = None, **settings: Any
    ) -> Any:
        _validate.norm(x, residual, weight)
        total = (x + residual).contiguous()
        normed = with_settings(normalize, settings)(total, weight, eps)
        results = normed if isinstance(normed, tuple) else (normed,)
        return write_in_place((*results, total), x, residual, variant)

    return kernel


rms_norm_fp8_token, rms_norm_fp8_group128 = _quantizing(quantize_token), _quantizing(quantize_group128)
rms_norm_mxfp4, rms_norm_mxfp8 = _quantizing(quantize_mxfp4), _quantizing(quantize_mxfp8)
add_rms_norm = _after_an_add(rms_norm)
add_rms_norm_fp8_token = _after_an_add(rms_norm_fp8_token)
add_rms_norm_fp8_group128 = _after_an_add(rms_norm_fp8_group128)
add_rms_norm_mxfp4 = _after_an_add(rms_norm_mxfp4)
add_rms_norm_mxfp8 = _after_an_add(rms_norm_mxfp8)
