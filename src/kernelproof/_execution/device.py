"""Where a kernel's calls run: on a real GPU, or on the CPU with an emulated GPU for its launches."""

from dataclasses import dataclass

from kernelproof._emulated_gpu.gpu import Gpu

from .messages import EMULATED


@dataclass(frozen=True)
class Device:
    name: str  # cpu, cuda:N or an emulated architecture
    emulated: str | None = None  # the architecture whose code the launches run
    looks_like_gpu: bool = False  # though its tensors are in the CPU's memory

    @property
    def memory(self) -> str:
        """Gives torch's name for where the operands really are."""
        return "cpu" if self.name in EMULATED else self.name

    @property
    def is_named_emulator(self) -> bool:
        return self.name in EMULATED

    def new_gpu(self) -> Gpu | None:
        """Gives the emulated GPU for one call. Unless it was named, it takes the host's tensors too."""
        if not self.emulated:
            return None
        return Gpu(self.emulated, self.looks_like_gpu, self.is_named_emulator, raises_strays=False)


def device_for(selected: str, is_default: bool, fmt: str) -> Device:
    """With no GPU, launches run on the architecture whose FP8 is the contract's."""
    if selected in EMULATED:
        return Device(selected, selected, looks_like_gpu=True)
    if selected != "cpu":
        return Device(selected)
    return Device("cpu", "gfx942" if fmt == "e4m3fnuz" else "gfx950", looks_like_gpu=is_default)
