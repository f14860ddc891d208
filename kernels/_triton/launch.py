"""Where a kernel runs: the device, its architecture, and how E4M3 is handed to it."""

from typing import Any

import torch
import triton
from torch import Tensor


def _require_supported(device: torch.device) -> None:
    if device.type != "cuda":
        raise ValueError(f"the Triton kernels need a GPU, but the operands are on the {device.type} device")


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Runs a one-dimensional grid on the current stream of the first argument's device."""
    _require_supported(arguments[0].device)
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)


def _hardware_format(tensor: Tensor) -> torch.dtype | None:
    """Gives the E4M3 format that the tensor's device converts in hardware."""
    _require_supported(tensor.device)
    with torch.cuda.device_of(tensor):
        target = triton.runtime.driver.active.get_current_target()
    if target.backend == "cuda":
        return torch.float8_e4m3fn if target.arch >= 90 else None
    return {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}.get(target.arch)


def codes_argument(tensor: Tensor) -> Tensor:
    """Gives E4M3 that the hardware cannot convert as bytes, which selects the software codec."""
    if tensor.itemsize > 1 or tensor.dtype == _hardware_format(tensor):
        return tensor
    return tensor.view(torch.uint8)


def is_fnuz(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float8_e4m3fnuz
