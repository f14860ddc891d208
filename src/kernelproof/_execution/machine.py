"""The device and the libraries that a kernel runs on."""

import platform
import sys
from importlib import metadata

import torch

from kernelproof._errors import InputError
from kernelproof.kernels._aiter import package, target

from .messages import AUTO, Environment


def select_device(name: str | None) -> str:
    """The named device, or else a GPU if there is one. ROCm's GPUs are `cuda` devices too."""
    name = None if name == AUTO else name
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device {name!r} is not supported; use cpu, cuda or cuda:N, on ROCm too")
    if device.type == "cpu":
        return "cpu"
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {name!r} is not here: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        )
    torch.cuda.set_device(device.index or 0)
    return f"cuda:{device.index or 0}"


def describe(device: str) -> Environment:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("kernelproof", "numpy", "ml_dtypes", "triton"):
        if version := getattr(sys.modules.get(name), "__version__", None) or _installed(name):
            versions[name] = version
    versions |= package.imported()
    if device == "cpu":
        return Environment(device, f"{platform.machine()} CPU", None, versions)
    versions |= {"hip": torch.version.hip} if torch.version.hip else {"cuda": str(torch.version.cuda)}
    return Environment(device, torch.cuda.get_device_name(device), target.architecture(device), versions)


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
