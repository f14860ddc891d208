"""Measuring the device at hand: how it sums, and how fast kernels run on it."""

from kernelproof._errors import InputError


def require_hardware(device: str | None) -> None:
    """Refuses an emulated device, which is named by its AMD architecture."""
    if device and device.startswith("gfx"):
        raise InputError(
            f"device {device} is emulated on the CPU, so it says nothing of how fast hardware is or how it "
            "sums; on a real AMD GPU, use --device cuda"
        )
