"""The ways in which a device sums, each giving x · Wᵀ of bfloat16 operands as unrounded float32."""

from collections.abc import Callable
from importlib.util import find_spec

import torch

Sum = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def on(device: str) -> dict[str, Sum]:
    sums: dict[str, Sum] = {"float32-chain": _chain, "float32-matmul": _matmul}
    if device != "cpu":
        sums["bf16-matmul"] = _matrix_units
        if find_spec("triton"):
            from kernelproof.kernels._accumulators.triton_dot import chained_dot

            sums["bf16-dot"] = chained_dot
    return sums


def _chain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """One term after another: the order with the most roundings of large partial sums."""
    total = torch.zeros(len(x), len(weight), dtype=torch.float32, device=x.device)
    for left, right in zip(x.float().T.contiguous(), weight.float().T.contiguous(), strict=True):
        total.addr_(left, right)
    return total


def _matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.float() @ weight.float().T


def _matrix_units(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.mm(x, weight.T, out_dtype=torch.float32)
