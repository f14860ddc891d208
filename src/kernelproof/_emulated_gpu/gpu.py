"""The emulated GPU: how it is to run launches, and what they have shown."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from kernelproof._emulator import dispatch
from kernelproof._emulator.code_object import CodeObject, KernelDescriptor
from kernelproof._emulator.errors import EmulatorError, StrayAccess, Unsupported
from kernelproof._emulator.memory import Region
from kernelproof._emulator.scheduler import Order
from kernelproof._emulator.waves import Rounding

from .extents import is_on_host, is_pinned, regions

MODELS = {"gfx942": ("AMD Instinct MI300X", 304), "gfx950": ("AMD Instinct MI355X", 256)}  # with their CUs

_active: list["Gpu"] = []


class TooLarge(BaseException):
    """Ends a call whose Triton launches take too long. No `except Exception` in a wrapper stops it."""


@dataclass
class Gpu:
    """The emulated GPU of one call. The first fields are its settings, and the rest record its launches."""

    architecture: str
    claims_tensors: bool = True  # `is_cuda` and `device` say that tensors are on it
    refuses_host_tensors: bool = True  # or else a launch takes the host's tensors too
    triton_budget: int | None = None  # the heartbeats left to Triton's launches, before TooLarge is raised
    order: Order = Order.IN_STEP
    rounding: Rounding = field(default_factory=Rounding)
    heartbeat: Callable[[], None] = lambda: None
    raises_strays: bool = True  # or else a stray access is only recorded

    launches: int = 0
    unlaunched: int = 0  # Triton kernels that were called, and did not get as far as their launch
    contended: bool = False  # another order of the waves might change the result
    stray: StrayAccess | None = None
    error: EmulatorError | None = None  # kept even if a wrapper catches it, as a GPU keeps its errors
    addressed: dict[int, torch.Tensor] = field(default_factory=dict)  # tensors whose address has been asked

    def launch(
        self,
        code: CodeObject,
        name: str | None,
        grid: dispatch.Dim3,
        block: dispatch.Dim3,
        arguments: Sequence[Any] | bytes,
        shared_memory: int,
        names: Sequence[str] = (),
        heartbeat: Callable[[], None] | None = None,
    ) -> None:
        """Runs a kernel to its end. `names` are those of its arguments."""
        kernel = code.kernel(name)
        if code.architecture != self.architecture:
            raise RuntimeError(f"{kernel.name} was compiled for {code.architecture}, not {self.architecture}")
        labels = [f"`{each}`" for each in names] + [
            f"argument {i}" for i in range(len(names), len(arguments))
        ]
        tensors = {
            label: each for label, each in zip(labels, arguments, strict=False) if torch.is_tensor(each)
        }
        with torch._C.DisableTorchFunction():
            for label, tensor in tensors.items():
                if not tensor.is_cpu or (
                    self.refuses_host_tensors and is_on_host(tensor) and not is_pinned(tensor)
                ):
                    raise ValueError(f"{label} of {kernel.name} is not on the emulated GPU")
            segment = arguments if isinstance(arguments, bytes) else _laid_out(kernel, arguments)
            memory = regions([*tensors.items(), *((None, each) for each in self.addressed.values())])
        self._run(
            dispatch.Launch(code, kernel, grid, block, segment, shared_memory),
            memory,
            heartbeat or self.heartbeat,
        )

    def _run(self, launch: dispatch.Launch, memory: list[Region], heartbeat: Callable[[], None]) -> None:
        self.launches += all(launch.grid)
        try:
            report = dispatch.run(launch, memory, self.order, self.rounding, heartbeat)
        except EmulatorError as error:
            self.error = self.error or error
            raise
        self.contended |= report.contended
        self.stray = self.stray or report.stray
        if report.stray and self.raises_strays:
            raise report.stray


def active() -> Gpu | None:
    return _active[-1] if _active else None


def refuse(what: str) -> NoReturn:
    """Ends a call that needs what the emulated GPU lacks. It is a skip even if a wrapper catches this."""
    error = Unsupported(what)
    if gpu := active():
        gpu.error = gpu.error or error
    raise error


@contextmanager
def activated(gpu: Gpu) -> Iterator[None]:
    _active.append(gpu)
    try:
        yield
    except EmulatorError as error:
        gpu.error = gpu.error or error
        raise
    finally:
        _active.pop()
        gpu.addressed.clear()


def _laid_out(kernel: KernelDescriptor, values: Sequence[Any]) -> bytes:
    """Gives the argument segment that holds these values."""
    slots = kernel.explicit_arguments
    if len(values) != len(slots):
        raise TypeError(f"{kernel.name} takes {len(slots)} arguments, not {len(values)}")
    segment = bytearray(kernel.argument_bytes)
    for index, (slot, value) in enumerate(zip(slots, values, strict=True)):
        if len(data := _encoded(value, slot.size)) != slot.size:
            raise TypeError(
                f"argument {index} of {kernel.name} has {slot.size} bytes, and cannot be {value!r:.60}"
            )
        segment[slot.offset : slot.offset + slot.size] = data
    return bytes(segment)


def _encoded(value: Any, size: int) -> bytes:
    """Gives the bytes of an argument. Their length is not `size` if the value does not suit its slot."""
    if torch.is_tensor(value):
        return struct.pack("<Q", value.data_ptr())
    if hasattr(value, "dtype"):  # a NumPy scalar says its own type
        return bytes(value.tobytes())
    if isinstance(value, float) and size in (2, 4, 8):
        return torch.tensor([value], dtype=getattr(torch, f"float{8 * size}")).numpy().tobytes()
    if isinstance(value, int | None) and -(1 << 8 * size - 1) <= (value or 0) < 1 << 8 * size:
        return (value or 0).to_bytes(size, "little", signed=(value or 0) < 0)
    return value if isinstance(value, bytes) else b""
