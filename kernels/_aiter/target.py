"""Where an AITER kernel is to run, and whether it can."""

from dataclasses import dataclass

import torch

from kernelproof.kernels._registry import Unavailable

_DTYPES = {"e4m3": torch.float8_e4m3fn, "e4m3fnuz": torch.float8_e4m3fnuz}
_FORMAT_OF = {"gfx942": "e4m3fnuz", "gfx950": "e4m3"}
_NAMES = {"e4m3": "OCP E4M3", "e4m3fnuz": "E4M3FNUZ"}
_FIRST_NVIDIA_FP8 = 89


def architecture(device: str) -> str | None:
    """Such as gfx950 or sm_90, and None for the CPU."""
    if device == "cpu":
        return None
    gpu = torch.cuda.get_device_properties(device)
    return gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"


def native_fp8(architecture: str) -> torch.dtype | None:
    """The E4M3 type of a GPU's matrix units, if they have one."""
    if architecture.startswith("sm_"):
        return _DTYPES["e4m3"] if int(architecture.removeprefix("sm_")) >= _FIRST_NVIDIA_FP8 else None
    return _DTYPES.get("e4m3" if architecture.startswith("gfx12") else _FORMAT_OF.get(architecture, ""))


@dataclass(frozen=True)
class Target:
    device: str
    architecture: str | None
    fmt: str

    @property
    def rocm(self) -> bool:
        return (self.architecture or "").startswith("gfx")

    @property
    def fp8(self) -> torch.dtype:
        return _DTYPES[self.fmt]

    def require_hip(self, *architectures: str) -> None:
        """AITER fixes its FP8 type by architecture, so the contract's format must be that one."""
        architectures = architectures or tuple(_FORMAT_OF)
        if not self.rocm:
            raise Unavailable(
                f"not HIP: it needs an AMD GPU and ROCm's torch, not {self.architecture or 'a CPU'}"
            )
        if self.architecture not in architectures:
            raise Unavailable(
                f"wrong architecture: it needs {' or '.join(architectures)}, not {self.architecture}"
            )
        if (native := _FORMAT_OF[self.architecture]) != self.fmt:
            raise Unavailable(
                f"wrong architecture: AITER's FP8 on {self.architecture} is {_NAMES[native]}, "
                f"not {_NAMES[self.fmt]}"
            )

    def require_triton_fp8(self) -> None:
        """The interpreter has both formats."""
        if self.rocm:
            self.require_hip()
        elif self.architecture and self.fmt == "e4m3fnuz":
            raise Unavailable("wrong architecture: Triton has no E4M3FNUZ type on NVIDIA GPUs")
        elif self.architecture and int(self.architecture.removeprefix("sm_")) < _FIRST_NVIDIA_FP8:
            raise Unavailable(
                f"wrong architecture: E4M3 needs sm_{_FIRST_NVIDIA_FP8} or later, not {self.architecture}"
            )
