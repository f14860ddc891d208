"""The three Kimi-K3 layers, each with its call to a kernel and its unfused expression."""

import torch
from torch import Tensor
from torch.nn import functional

from kernelproof.kernels._registry import Kernel, Unavailable
from kernelproof.kernels._torch import prepack_group64, prepack_row
from kernelproof.kernels.dispatch import _guards
from kernelproof.kernels.dispatch._choice import KernelChoice
from kernelproof.kernels.dispatch._module import Device, Dispatched, Operands, Ready, parameter


class KDAProjection(Dispatched):
    """`hidden · weightᵀ`, zero-padded to a multiple of 16. Its kernel, `kda_input`, needs `fp8=True`."""

    def __init__(
        self,
        in_features: int = 7168,
        out_features: int = 6284,
        *,
        fp8: bool = False,
        kernel: str | Kernel | None = None,
        device: Device = None,
    ) -> None:
        prepack = prepack_group64 if fp8 else None
        super().__init__(KernelChoice(kernel, "kda_input"), (out_features, in_features), prepack, device)

    def forward(self, hidden: Tensor) -> Tensor:
        return self._dispatch(hidden)

    def _make_ready(self) -> Ready:
        if not self._prepack:
            raise Unavailable("FP8 is off: pass fp8=True")
        return super()._make_ready()

    def _operands(self, hidden: Tensor) -> Operands:
        return {"hidden": (hidden, (1, self._shape[1]))}

    def _fused(self, kernel: Kernel, hidden: Tensor) -> Tensor:
        return kernel(hidden, self._codes, self._scale)

    def _unfused(self, hidden: Tensor) -> Tensor:
        projected = functional.linear(hidden, self.weight)
        return functional.pad(projected, (0, -projected.shape[-1] % 16))


class LatentTail(Dispatched):
    """`rms_norm(routed) · weightᵀ + shared`. Its kernel is `latent_tail_bf16` or `latent_tail_fp8`."""

    def __init__(
        self,
        in_features: int = 3584,
        out_features: int = 7168,
        *,
        epsilon: float = 1e-5,
        fp8: bool = False,
        kernel: str | Kernel | None = None,
        device: Device = None,
    ) -> None:
        choice = KernelChoice(kernel, "latent_tail_fp8" if fp8 else "latent_tail_bf16")
        super().__init__(choice, (out_features, in_features), prepack_row if fp8 else None, device)
        self.rms_weight = parameter((in_features,), device)
        self.epsilon = float(epsilon)

    def forward(self, routed: Tensor, shared: Tensor) -> Tensor:
        return self._dispatch(routed, shared, refusal=_guards.epsilon(self.epsilon))

    def _operands(self, routed: Tensor, shared: Tensor) -> Operands:
        n, k = self._shape
        return {"routed": (routed, (1, k)), "shared": (shared, (1, n)), "rms_weight": (self.rms_weight, (k,))}

    def _fused(self, kernel: Kernel, routed: Tensor, shared: Tensor) -> Tensor:
        weights = (self._codes, self._scale) if self._prepack else (self.weight,)
        return kernel(routed, shared, self.rms_weight, *weights, self.epsilon)

    def _unfused(self, routed: Tensor, shared: Tensor) -> Tensor:
        values = routed.float()
        inverse_rms = torch.rsqrt(values.square().mean(dim=-1, keepdim=True) + self.epsilon)
        normed = (values * inverse_rms * self.rms_weight).to(routed.dtype)
        return functional.linear(normed, self.weight) + shared


class MLAGate(Dispatched):
    """`sigmoid(hidden · weightᵀ) × attention`. Its kernel is `mla_gate`."""

    def __init__(
        self,
        in_features: int = 7168,
        out_features: int = 1536,
        *,
        kernel: str | Kernel | None = None,
        device: Device = None,
    ) -> None:
        super().__init__(KernelChoice(kernel, "mla_gate"), (out_features, in_features), None, device)

    def forward(self, hidden: Tensor, attention: Tensor) -> Tensor:
        return self._dispatch(hidden, attention)

    def _operands(self, hidden: Tensor, attention: Tensor) -> Operands:
        n, k = self._shape
        return {"hidden": (hidden, (1, k)), "attention": (attention, (1, n))}

    def _fused(self, kernel: Kernel, hidden: Tensor, attention: Tensor) -> Tensor:
        return kernel(hidden, self.weight, attention)

    def _unfused(self, hidden: Tensor, attention: Tensor) -> Tensor:
        return functional.linear(hidden, self.weight).sigmoid() * attention
