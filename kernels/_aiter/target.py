"""Where an AITER kernel is to run, and whether it can."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

import torch

from kernelproof._emulated_gpu import gpu as emulation
from kernelproof.kernels._registry import Request, Unavailable

FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}
_FORMAT_OF = {"gfx942": "e4m3fnuz", "gfx950": "e4m3"}
_NAMES = {"e4m3": "OCP E4M3", "e4m3fnuz": "E4M3FNUZ"}
_FIRST_NVIDIA_FP8 = 89


def architecture(device: str) -> str | None:
    """Gives a device's architecture, such as gfx950 or sm_90, and None for the CPU."""
    if device == "cpu":
        return None
    if device in _FORMAT_OF:
        return device
    gpu = torch.cuda.get_device_properties(device)
    return gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def native_fp8(architecture: str) -> torch.dtype | None:
    """Gives the E4M3 type of a GPU's matrix units, if they have one."""
    if architecture.startswith("sm_"):
        return FP8_DTYPES["e4m3"] if int(architecture.removeprefix("sm_")) >= _FIRST_NVIDIA_FP8 else None
    return FP8_DTYPES.get("e4m3" if architecture.startswith("gfx12") else _FORMAT_OF.get(architecture, ""))


def require_disassembler() -> None:
    """Raises Unavailable if there is no disassembler, which all machine code but Triton's needs."""
    if not (find_spec("rocm") and find_spec("rocm.llvm")):
        raise Unavailable("no disassembler: it needs rocm-llvm-python, which exists for x86-64 Linux alone")


@dataclass(frozen=True)
class Target:
    """A GPU, and what a contract asks of it."""

    device: str  # as torch names it
    architecture: str
    fmt: str
    emulated: bool = False
    shapes: tuple[dict[str, Any], ...] = ()  # all that the contract states
    choice: str | None = None  # the name of the one binary or tile that is to run
    variant: str | None = None

    @classmethod
    def of(cls, device: str, request: Request) -> Self:
        if (name := architecture(device)) is None:
            raise Unavailable("no GPU: AITER needs one, or an emulated one such as gfx950")
        emulated = device in _FORMAT_OF or emulation.active() is not None
        wanted, _, choice = (request.choice or name).partition("-")
        if wanted != name:
            raise Unavailable(f"wrong architecture: it needs {wanted}, not {name}")
        device = "cuda:0" if emulated else device
        return cls(device, name, request.fmt, emulated, request.shapes, choice or None, request.variant)

    @property
    def amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def rocm(self) -> bool:
        """Says whether ROCm's runtime drives the GPU, so that AITER imports and builds as it was made to."""
        return self.amd and not self.emulated

    @property
    def fp8(self) -> torch.dtype:
        return FP8_DTYPES[self.fmt]

    @property
    def has_sinks_or_window(self) -> bool:
        return any(shape.get("sinks") or shape.get("window") for shape in self.shapes)

    def allows(self, name: str) -> bool:
        """Says whether the contract pins this binary or tile, or none."""
        return self.choice in (None, name)

    def require_amd(self, *architectures: str, fp8: bool = True) -> None:
        """Raises Unavailable unless the GPU is one of these, or by default any that AITER supports.

        AITER fixes its FP8 type by architecture, so with `fp8` the contract must have that format.
        """
        architectures = architectures or tuple(_FORMAT_OF)
        if not self.amd:
            raise Unavailable(
                f"wrong architecture: it needs an AMD GPU, not {self.architecture}; "
                f"--device {architectures[-1]} emulates one"
            )
        if self.architecture not in architectures:
            raise Unavailable(
                f"wrong architecture: it needs {' or '.join(architectures)}, not {self.architecture}"
            )
        if fp8 and (native := _FORMAT_OF[self.architecture]) != self.fmt:
            raise Unavailable(
                f"wrong architecture: AITER's FP8 on {self.architecture} is {_NAMES[native]}, "
                f"not {_NAMES[self.fmt]}"
            )

    def require_triton_fp8(self) -> None:
        if self.amd:
            self.require_amd()
        elif self.fmt == "e4m3fnuz":
            raise Unavailable("wrong architecture: Triton has no E4M3FNUZ type on NVIDIA GPUs")
        elif native_fp8(self.architecture) is None:
            raise Unavailable(
                f"wrong architecture: E4M3 needs sm_{_FIRST_NVIDIA_FP8} or later, not {self.architecture}"
            )
