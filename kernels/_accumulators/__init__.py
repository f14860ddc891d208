"""The ways in which a device sums, each giving x · Wᵀ as unrounded float32."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch

from kernelproof.kernels._aiter import target
from kernelproof.kernels._validate import BLOCK

Sum = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def on(device: str) -> dict[str, Sum]:
    """Gives the ways in which this device sums bfloat16 operands."""
    sums: dict[str, Sum] = {"float32-chain": _chain, "float32-matmul": _matmul}
    if device != "cpu":
        sums["bf16-matmul"] = _matrix_units
        if find_spec("triton"):
            from kernelproof.kernels._accumulators.triton_dot import chained_dot

            sums["bf16-dot"] = chained_dot
    return sums


def fp8_dtype(device: str) -> torch.dtype | None:
    architecture = target.architecture(device)
    return target.native_fp8(architecture) if architecture else None


def fp8_on(device: str) -> dict[str, Sum]:
    """Gives the ways to sum FP8 operands. Those named fast never move a partial sum to float32."""
    if fp8_dtype(device) is None:
        return {}
    sums: dict[str, Sum] = {
        "fp8-scaled-mm": partial(_scaled_mm, fast=False),
        "fp8-scaled-mm-fast": partial(_scaled_mm, fast=True),
    }
    if find_spec("triton"):
        from kernelproof.kernels._accumulators.triton_dot import chained_dot

        sums["fp8-dot"] = partial(chained_dot, step=BLOCK, promote=True)
        sums["fp8-dot-fast"] = partial(chained_dot, step=BLOCK)
    return sums


def _scaled_mm(x: torch.Tensor, weight: torch.Tensor, fast: bool) -> torch.Tensor:
    one = torch.ones((), device=x.device)
    return torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.float32, use_fast_accum=fast)


def _chain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Sums one term after another, which is the order with the most roundings of large partial sums."""
    total = torch.zeros(len(x), len(weight), dtype=torch.float32, device=x.device)
    for left, right in zip(x.float().T.contiguous(), weight.float().T.contiguous(), strict=True):
        total.addr_(left, right)
    return total


def _matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.float() @ weight.float().T


def _matrix_units(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.mm(x, weight.T, out_dtype=torch.float32)
