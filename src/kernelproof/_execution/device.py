"""Where a kernel's calls run: on a real GPU, or on the CPU with an emulated GPU for its launches."""

from dataclasses import dataclass

import numpy as np

from kernelproof._emulated_gpu.gpu import Gpu
from kernelproof._model.environment import EMULATED
from kernelproof._model.job import Job
from kernelproof.kernels._registry import Request

_FEW_ELEMENTS, _MOST_ELEMENTS = 1 << 16, 1 << 20  # of the largest operand
_MOST_HEARTBEATS = 16  # about 125,000 steps; work is counted, so that every machine skips the same cases


@dataclass(frozen=True)
class Device:
    """The device that was selected, and the GPU that is emulated on it, if any."""

    name: str  # cpu, cuda:N or an emulated architecture
    emulated: str | None = None  # the architecture whose code the launches run
    looks_like_gpu: bool = False  # though its tensors are in the CPU's memory
    is_slow: bool = False  # the kernel takes long to emulate at any size

    @property
    def memory(self) -> str:
        """Gives torch's name for where the operands really are."""
        return "cpu" if self.name in EMULATED else self.name

    @property
    def is_named_emulator(self) -> bool:
        return self.name in EMULATED

    def triton_budget(self, job: Job) -> int | None:
        """Gives the heartbeats that a job's Triton launches may take before it is too large, or None.

        Small operands have no limit, so that a kernel that never ends on them is an error and not a skip.
        """
        if not job.has_stand_ins or self.is_named_emulator:
            return None
        elements = max(map(np.size, job.arguments.values()))
        if self.is_slow or elements > _MOST_ELEMENTS:
            return 0
        return _MOST_HEARTBEATS if elements > _FEW_ELEMENTS else None

    def new_gpu(self) -> Gpu | None:
        """Gives the emulated GPU for one call. Unless it was named, it takes the host's tensors too."""
        if not self.emulated:
            return None
        return Gpu(self.emulated, self.looks_like_gpu, self.is_named_emulator, raises_strays=False)


def device_for(selected: str, is_default: bool, request: Request) -> Device:
    """Gives the device. With no GPU, it emulates the architecture of the contract's choice or FP8 format."""
    if selected in EMULATED:
        return Device(selected, selected, looks_like_gpu=True)
    if selected != "cpu":
        return Device(selected)
    by_format = "gfx942" if request.fmt == "e4m3fnuz" else "gfx950"
    return Device("cpu", (request.choice or by_format).partition("-")[0], looks_like_gpu=is_default)
