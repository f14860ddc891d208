"""Which kernel may serve an operation, for a weight's shape and device."""

import os
from dataclasses import dataclass

import torch

from kernelproof.kernels._registry import BUILTINS, Broken, Kernel, Request, Unavailable

_NAMES = ("aiter", "torch", "triton")
# The weight [N, K] of one tensor-parallel rank of Kimi-K3.
_KIMI_K3 = {
    "kda_input": (6284, 7168),
    "latent_tail_bf16": (7168, 3584),
    "latent_tail_fp8": (7168, 3584),
    "mla_gate": (1536, 7168),
}


@dataclass(frozen=True)
class KernelChoice:
    """What the user asked for: a built-in name, a callable, or None for the default."""

    kernel: str | Kernel | None
    operation: str

    def __post_init__(self) -> None:
        if not (self.kernel is None or callable(self.kernel) or self.kernel in _NAMES):
            raise ValueError(f"kernel is {self.kernel!r}, not a callable or one of {', '.join(_NAMES)}")

    def load(self, shape: tuple[int, int], device: torch.device) -> tuple[str, Kernel]:
        """Gives a kernel's name and the kernel, or raises Unavailable with each candidate's reason."""
        if callable(self.kernel):
            return getattr(self.kernel, "__name__", type(self.kernel).__name__), self.kernel
        request, reasons = Request(self.operation, "e4m3"), []
        for name in [self.kernel] if self.kernel else ["aiter", "triton"]:
            try:
                if name != "torch":
                    self._require_suitable(name, shape, device)
                return name, BUILTINS[name].load(request, str(device))
            except (Unavailable, Broken) as reason:
                reasons.append(f"{name}: {reason}")
        raise Unavailable("; ".join(reasons))

    def _require_suitable(self, name: str, shape: tuple[int, int], device: torch.device) -> None:
        if device.type != "cuda":
            raise Unavailable(f"needs a GPU, but the weight is on {device}")
        if name == "triton" and os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
            raise Unavailable("Triton's interpreter is on")
        if name == self.kernel == "triton":
            return
        if shape != _KIMI_K3[self.operation]:
            raise Unavailable(f"the weight has shape {list(shape)}, not {list(_KIMI_K3[self.operation])}")
        if name == "triton" and (torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0)):
            raise Unavailable(
                'validated on NVIDIA sm_90 only: check it on this GPU, then pass kernel="triton"'
            )
