"""RMS norms. The residual sum and the norm's result are rounded to BF16, as between separate kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._torch.block_quantizers import quantize_mxfp4, quantize_mxfp8
from kernelproof.kernels._torch.prepack import quantize_group128, quantize_token

_Kernel = Callable[..., Any]


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, out: Tensor | None = None) -> Tensor:
    _validate.norm(x, None, weight)
    out, wide = _validate.output(out, x.shape, x.dtype, x.device), x.contiguous().float()
    return out.copy_(wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + eps) * weight)


def delivered(results: tuple[Tensor, ...], x: Tensor, residual: Tensor, variant: str | None) -> Any:
    """Writes the results that a variant has in place, of which the residual is last, and gives the others."""
    kept = list(results)
    for operand in {"residual-in-place": [residual], "both-in-place": [residual, x]}.get(variant or "", []):
        operand.copy_(kept.pop())
    return kept[0] if len(kept) == 1 else tuple(kept) or None


def _before(quantize: _Kernel) -> _Kernel:
    def kernel(x: Tensor, weight: Tensor, eps: float, **settings: Any) -> tuple[Tensor, Tensor]:
        return quantize(rms_norm(x, weight, eps), **settings)

    return kernel


def _after_an_add(normalize: _Kernel) -> _Kernel:
    def kernel(
        x: Tensor, residual: Tensor, weight: Tensor, eps: float, variant: str | None = None, **settings: Any
    ) -> Any:
        _validate.norm(x, residual, weight)
        total = (x + residual).contiguous()
        results = normalize(total, weight, eps, **settings)
        return delivered(
            (*(results if isinstance(results, tuple) else [results]), total), x, residual, variant
        )

    return kernel


rms_norm_fp8_token, rms_norm_fp8_group128 = _before(quantize_token), _before(quantize_group128)
rms_norm_mxfp4, rms_norm_mxfp8 = _before(quantize_mxfp4), _before(quantize_mxfp8)
add_rms_norm = _after_an_add(rms_norm)
add_rms_norm_fp8_token = _after_an_add(rms_norm_fp8_token)
add_rms_norm_fp8_group128 = _after_an_add(rms_norm_fp8_group128)
add_rms_norm_mxfp4 = _after_an_add(rms_norm_mxfp4)
add_rms_norm_mxfp8 = _after_an_add(rms_norm_mxfp8)
