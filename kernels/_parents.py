"""The baselines for timing: what each operation's kernel replaces, on the original bfloat16 weights."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch.nn.functional import linear, rms_norm

from kernelproof.kernels._registry import Kernel


@dataclass(frozen=True)
class Parent:
    weight: str  # the argument that holds the weights
    load: Callable[[], tuple[str, Kernel]]  # gives its description too


def _gate(hidden: torch.Tensor, gate_weight: torch.Tensor, attention: torch.Tensor) -> torch.Tensor:
    return torch.sigmoid(linear(hidden, gate_weight)) * attention


def _tail(
    routed: torch.Tensor,
    shared: torch.Tensor,
    rms_weight: torch.Tensor,
    up_weight: torch.Tensor,
    epsilon: float,
) -> torch.Tensor:
    return linear(rms_norm(routed, list(rms_weight.shape), rms_weight, epsilon), up_weight) + shared


def _fused_tail() -> tuple[str, Kernel]:
    if find_spec("triton") is None:
        return PARENTS["latent_tail_bf16"].load()
    from kernelproof.kernels._triton import latent_tail_bf16

    return "the fused BF16 tail in Triton", latent_tail_bf16


_PROJECTION = Parent("weight", lambda: ("the BF16 projection in torch", linear))
PARENTS = {
    "gemm_row": _PROJECTION,
    "gemm_group64": _PROJECTION,
    "kda_input": _PROJECTION,
    "latent_tail_bf16": Parent("up_weight", lambda: ("the unfused BF16 tail in torch", _tail)),
    "latent_tail_fp8": Parent("up_weight", _fused_tail),
    "mla_gate": Parent("gate_weight", lambda: ("the unfused BF16 expression in torch", _gate)),
}
