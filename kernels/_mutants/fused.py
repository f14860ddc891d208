"""The operations around a dot product: the GEMMs, the latent tail and the MLA gate."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.floats import flushed, ulps, via_bf16, via_f16
from kernelproof.kernels._mutants.gemm_steps import Gemm
from kernelproof.kernels._mutants.gemms import Scales, of_bf16_activations, ties_away
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Change, Mutant, Step, with_changes
from kernelproof.kernels._mutants.needs import more_than
from kernelproof.kernels._mutants.norms import of_any_rms_norm
from kernelproof.kernels._mutants.state import stale_in_graph


def _dots(device: str, rounded: str, scales: Scales) -> list[Change]:
    changes = of_bf16_activations(device, rounded, scales)
    return [Change(each.kind, each.name, each.needs, dot=Gemm(**each.steps)) for each in changes]


def _gemms(scales: Scales, request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    return with_changes(Gemm(), of_bf16_activations(device, "store", scales))


@dataclass(frozen=True)
class _Padded:
    dot: Gemm = Gemm()
    padding: float = 0.0

    def __call__(self, *operands: torch.Tensor) -> torch.Tensor:
        y = self.dot(*operands)
        return torch.nn.functional.pad(y, (0, -y.shape[1] % 16), value=self.padding)


def kda_input(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    unclean = Change("state", "padding is not zero", lambda shape: shape["n"] % 16 > 0, padding=1e-30)
    return with_changes(_Padded(), [*_dots(device, "store", "groups"), unclean])


@dataclass(frozen=True)
class _Tail:
    dot: Gemm = Gemm()
    mean_square: Step = lambda x: (x * x).mean(1)
    inverse: Step = lambda mean_square, epsilon: torch.rsqrt(mean_square + epsilon)
    normalize: Step = lambda x, weight, inverse: x * inverse * weight
    store: Step = via_bf16

    def __call__(
        self, routed: torch.Tensor, shared: torch.Tensor, rms_weight: torch.Tensor, *rest: Any
    ) -> torch.Tensor:
        *up, epsilon = rest
        inverse = self.inverse(self.mean_square(routed.float()), epsilon)[:, None]
        h = via_bf16(self.normalize(routed.float(), rms_weight.float(), inverse))
        return self.store(self.dot(h, *up).float() + shared).bfloat16()


def _tails(scales: Scales, request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    rsqrt, long = torch.rsqrt, more_than(k=128, n=16)
    changes = [
        *_dots(device, "the projection", scales),
        *of_any_rms_norm("epsilon", long),
        Change(
            "sound",
            "divides by the root, 3 ulps low",
            inverse=lambda m, e: torch.sqrt(m + e),
            normalize=lambda x, weight, root: flushed(ulps(x * weight / root, -3)),
        ),
        Change("nonlinear", "epsilon is fixed at 1e-5", inverse=lambda m, e: rsqrt(m + 1e-5)),
        Change(
            "nonlinear", "epsilon is held in bf16", long, inverse=lambda m, e: rsqrt(m + via_bf16(m * 0 + e))
        ),
        Change(
            "nonlinear", "the mean is taken off first", long, mean_square=lambda x: x.var(1, correction=0)
        ),
        Change(
            "precision", "h is rounded before its weight too", normalize=lambda x, w, r: via_bf16(x * r) * w
        ),
        ties_away("the last sum"),
    ]
    return with_changes(_Tail(), changes)


@dataclass(frozen=True)
class _Gate:
    dot: Gemm = Gemm()
    sigmoid: Step = torch.sigmoid
    round_gate: Step = via_bf16
    store: Step = via_bf16

    def __call__(
        self, hidden: torch.Tensor, gate_weight: torch.Tensor, attention: torch.Tensor
    ) -> torch.Tensor:
        gate = self.round_gate(self.sigmoid(self.dot(hidden, gate_weight).float()))
        return self.store(gate * attention.float()).bfloat16()


def mla_gate(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    def two_sided(g: torch.Tensor) -> torch.Tensor:
        small = ulps(torch.exp(-g.abs()), 3)
        return ulps(torch.where(g < 0, small, 1.0) / (1 + small), -3)

    changes = [
        *_dots(device, "the logit", None),
        Change("sound", "sigmoid from either side, a few ulps off", sigmoid=two_sided),
        Change(
            "nonlinear",
            "sigmoid by tanh loses its small values",
            sigmoid=lambda g: 0.5 + 0.5 * (g / 2).tanh(),
        ),
        Change("nonlinear", "the logit is clamped to ±30", sigmoid=lambda g: g.clamp(-30, 30).sigmoid()),
        Change("nonlinear", "SiLU in place of the sigmoid", sigmoid=torch.nn.functional.silu),
        Change("precision", "exp is rounded to bf16", sigmoid=lambda g: 1 / (1 + via_bf16((-g).exp()))),
        Change("precision", "the sigmoid passes through f16", round_gate=lambda s: via_bf16(via_f16(s))),
        ties_away("the product"),
    ]
    yield from with_changes(_Gate(), changes)
    if device != "cpu":  # most kernels here wait for the host, which a graph cannot capture
        yield stale_in_graph(_Gate())


gemm_row, gemm_group64 = partial(_gemms, "rows"), partial(_gemms, "groups")
latent_tail_bf16, latent_tail_fp8 = partial(_tails, None), partial(_tails, "rows")
