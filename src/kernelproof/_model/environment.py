"""Devices, and where a kernel ran."""

from dataclasses import dataclass, replace
from importlib import metadata

AUTO = "auto"  # as a device: the same as naming none
EMULATED = ("gfx942", "gfx950")  # devices whose machine code runs on the CPU
DEVICES = "cpu, cuda, cuda:N (on ROCm too), or an emulated gfx942 or gfx950"


@dataclass(frozen=True)
class Environment:
    device: str
    device_name: str
    architecture: str | None  # such as sm_90 or gfx950
    versions: dict[str, str]

    def emulating(self, architecture: str) -> "Environment":
        """Gives this CPU as the place where that architecture's machine code runs."""
        if self.architecture:
            return self
        return replace(
            self, device_name=f"{architecture}, emulated on {self.device_name}", architecture=architecture
        )


def installed_version(distribution: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=distribution)), None)
