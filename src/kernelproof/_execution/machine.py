"""The device and the libraries that a kernel runs on."""

import os
import platform
import re
import sys
import warnings
from pathlib import Path

import torch

from kernelproof._errors import InputError
from kernelproof._model.environment import AUTO, DEVICES, EMULATED, Environment, installed_version
from kernelproof.kernels._aiter import package, target

_ROOT = Path("/")
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def select_device(name: str | None) -> str:
    """Gives the named device, or else a GPU if there is one. ROCm's GPUs are `cuda` devices too."""
    if name in EMULATED:
        return name
    name = None if name == AUTO else name
    chosen = name or ("cuda" if has_gpu() else "cpu")
    try:
        device = torch.device(chosen)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device {name!r} is not supported; use {DEVICES}")
    if device.type == "cpu":
        return "cpu"
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {name!r} is not here: torch {torch.__version__} sees {torch.cuda.device_count()} GPUs"
        )
    torch.cuda.set_device(device.index or 0)
    return f"cuda:{device.index or 0}"


def has_gpu() -> bool:
    """Says whether torch can use a GPU. Raises InputError for one that it cannot use and nobody hid."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    if any(not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get(name, "0")) for name in _VISIBLE):
        return False
    if sign := _sign_of_gpu([str(each.message) for each in warned]):
        raise InputError(
            f"torch {torch.__version__} cannot use a GPU, though this machine seems to have one: {sign}. "
            "Mend torch or the driver, or pass --device cpu to check on the CPU"
        )
    return False


def _sign_of_gpu(warned: list[str]) -> str | None:
    if failed := [each for each in warned if "initialization" in each]:
        return failed[0]
    if nodes := [*_ROOT.glob("dev/kfd"), *_ROOT.glob("dev/nvidia[0-9]*")]:
        return f"{nodes[0]} exists"
    if torch.version.hip and (_ROOT / "sys/class/kfd").exists():
        return "AMD's driver is loaded, but there is no /dev/kfd, as in a container that was not given it"
    if count := torch.cuda.device_count():  # torch asks NVML or AMD SMI, which need no working runtime
        return f"the driver counts {count}"
    return None


def describe(device: str, emulated: str | None = None) -> Environment:
    """Gives the device's name and architecture, and the versions of the libraries in this process."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("kernelproof", "numpy", "ml_dtypes", "triton"):
        if version := getattr(sys.modules.get(name), "__version__", None) or installed_version(name):
            versions[name] = version
    versions |= package.imported()
    if device in ("cpu", *EMULATED):
        on_cpu = Environment(device, f"{platform.machine()} CPU", None, versions)
        return on_cpu.emulating(emulated or device) if emulated or device in EMULATED else on_cpu
    versions |= {"hip": torch.version.hip} if torch.version.hip else {"cuda": str(torch.version.cuda)}
    return Environment(device, torch.cuda.get_device_name(device), target.architecture(device), versions)
