"""One guarded call of a kernel, and the record of a job's calls."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kernelproof._emulated_gpu import emulating
from kernelproof._emulated_gpu.extents import confine, is_on_host
from kernelproof._emulated_gpu.gpu import Gpu, TooLarge
from kernelproof._emulated_gpu.triton_compiler import CompilerCrash, CompilerError
from kernelproof._emulator.errors import EmulatorError, Endless, StrayAccess, Unsupported
from kernelproof._emulator.scheduler import Order
from kernelproof._model.job import Attempt, Job, Outcome, Stop, identical
from kernelproof.kernels._registry import Kernel

from .allocations import GuardedAllocations, poisoned_allocations
from .autotuning import ConfigChoice
from .buffers import FINITE_BYTE, Buffer, nan_byte, result_to_numpy, results_of
from .device import Device
from .user_kernels import describe

Placed = dict[str, Any]  # a kernel's arguments, with a Buffer for each array, and perhaps `out`


@dataclass(frozen=True)
class Conditions:
    """What a real GPU would leave to chance in a call, and a check chooses."""

    config: int = 0  # of each autotuned kernel
    tunes: bool = False  # the autotuner first tries that config on the operands
    order: Order = Order.IN_STEP
    other_rounding: bool = False  # the emulator takes its second guess at unpinned roundings


class Calls:
    """Makes the calls of one job, and collects their outcome.

    Each call has a `how`, the words that tell it from a plain call in messages, such as `x transposed`.
    """

    def __init__(self, kernel: Kernel, job: Job, device: Device, announce: Callable[[str], None]) -> None:
        self.kernel = job.through(kernel) if job.through else kernel
        self.job, self._device, self._announce = job, device, announce
        self.device = device.memory
        self.outcome = Outcome()
        self.on_view = False  # while this holds, any exception is a refusal
        self.conditions = Conditions()
        self.choice = ConfigChoice()  # what the last call's autotuners had, and took
        self.gpu: Gpu | None = None  # the emulated GPU of the last call

    def place(self, name: str, layout: str | None = None) -> Any:
        """Puts an operand in guarded memory, with the job's strides unless a layout is named."""
        value = self.job.arguments[name]
        if not isinstance(value, np.ndarray):
            return value
        strides = layout or self.job.strides.get(name) or "contiguous"
        return Buffer.holding(value, self.device, strides, written=name in self.job.in_place)

    def place_out(self, like: np.ndarray, layout: str) -> Buffer:
        """Gives a guarded `out` that is full of NaN."""
        dtype = getattr(torch, like.dtype.name)
        out = Buffer(like.shape, dtype, self.device, layout, FINITE_BYTE)
        out.poison(nan_byte(dtype))
        return out

    def launch(self, placed: Placed) -> Any:
        values = {name: each.tensor if isinstance(each, Buffer) else each for name, each in placed.items()}
        keywords = {"out": values.pop("out")} if self._added_out(placed) else {}
        return self.kernel(*values.values(), **keywords)

    def call(self, how: str, placed: Placed, launch: Kernel | None = None) -> Any:
        """Calls the kernel, waits for the device, and checks that it touched only what it may."""
        self._announce(how)
        outputs = (*self.job.in_place, *self._added_out(placed))
        try:
            returned = self._under_conditions(how, placed, launch or (lambda: self.launch(placed)))
            self._synchronize()
        except Stop:
            raise
        except (Exception, SystemExit) as error:
            how = self.described(how)
            named = bool(self.job.refusal and self.job.refusal in str(error).lower())
            refused = self.on_view or named or isinstance(error, NotImplementedError | ValueError)
            if isinstance(error, CompilerError):  # no refusal, except of a view that is not required
                refused = self.on_view and not self.job.layouts
            try:
                self._synchronize()
            except Exception:  # a device fault lasts as long as the process
                self.outcome.spoiled, refused = True, False
            if refused:
                # An exception on a view may come halfway, when some of the result has been written.
                self._inspect(placed, _joined(how, "before refusing"), outputs if self.on_view else ())
                words = f"{type(error).__name__}: {error}".removesuffix(": ")
                raise Stop("refused", _with_context(how, words)) from None
            raise Stop("raised", _with_context(how, describe(error))) from None
        self._inspect(placed, self.described(how), outputs)
        return returned

    def described(self, how: str) -> str:
        """Gives `how`, with the configs that the last call's autotuned kernels took."""
        taken = [f"with {' and '.join(self.choice.taken)}"] if self.choice.taken else []
        return _joined(how, *taken)

    def outputs(self, how: str, placed: Placed, returned: Any) -> list[np.ndarray]:
        """Gives copies of a call's results, and then of its operands in place."""
        outputs = [self._array(how, each) for each in results_of(self.job, returned)]
        if self._added_out(placed):
            out = placed["out"]
            if len(outputs) != 1 or not identical(outputs, [out.read()]):
                self.violation("out", how, "did not write its result to `out`")
            if not isinstance(returned, torch.Tensor) or returned.data_ptr() != out.tensor.data_ptr():
                self.violation("out", how, "did not return `out`")
        return outputs + [placed[name].read() for name in self.job.in_place]

    def run(self, how: str, placed: Placed, launch: Kernel | None = None) -> list[np.ndarray]:
        """Makes a call, and keeps its outputs to be judged."""
        for name in self.job.in_place if self.outcome.runs and not launch else ():
            refill(placed, {name: self.job.arguments[name]})
        outputs = self.outputs(how, placed, self.call(how, placed, launch))
        runs = self.outcome.runs
        if not any(identical(outputs, run.outputs) for run in runs):
            runs.append(Attempt(self.described(how), outputs))
        return outputs

    def run_guarded(self, how: str, placed: Placed, is_judged: bool = True) -> list[np.ndarray]:
        """Makes a call in which what the kernel allocates starts as poison, before a guard band."""
        allocations = GuardedAllocations()

        def launch() -> Any:
            with poisoned_allocations(), allocations:
                return self.launch(placed)

        refill(placed, {name: self.job.arguments[name] for name in self.job.in_place if self.outcome.runs})
        if is_judged:
            outputs = self.run(how, placed, launch)
        else:
            outputs = self.outputs(how, placed, self.call(how, placed, launch))
        if overrun := allocations.overrun():
            self.violation("memory", self.described(how), overrun)
        return outputs

    def violation(self, check: str, how: str, message: str) -> None:
        """Records a violation and ends the job, since its buffers may no longer hold the operands."""
        self.outcome.violations.append((check, _with_context(how, message)))
        raise Stop("done")

    def _added_out(self, placed: Placed) -> set[str]:
        """Gives `out` if it is passed beside the operands, one of which may itself have that name."""
        return placed.keys() - self.job.arguments.keys()

    def _under_conditions(self, how: str, placed: Placed, launch: Kernel) -> Any:
        self.choice = ConfigChoice(self.conditions.config, self.conditions.tunes)
        self.gpu = self._device.new_gpu()
        if gpu := self.gpu:
            gpu.order, gpu.rounding.other = self.conditions.order, self.conditions.other_rounding
            gpu.triton_budget = None if self.outcome.emulated else self._device.triton_budget(self.job)
            gpu.heartbeat = lambda: self._announce(how)  # the timeout is not for the emulator's slowness
            for name, each in placed.items():
                if isinstance(each, Buffer):
                    confine(each.tensor, name)
        try:
            with self.choice.applied(), emulating(gpu) if gpu else nullcontext():
                return launch()
        except TooLarge:
            raise Stop(
                "too-large", f"too large to emulate unless --device {self._device.emulated} asks for it"
            ) from None
        finally:
            if gpu:
                self._record(gpu, self.described(how))

    def _record(self, gpu: Gpu, how: str) -> None:
        """Notes what the emulator saw. Its errors count even if the kernel's wrapper has caught them."""
        outcome = self.outcome
        outcome.emulated = gpu.architecture if gpu.launches else outcome.emulated
        if gpu.unlaunched > 0:
            outcome.unlaunched = "its Triton kernel failed before its launch, and only a fallback ran"
        outcome.unpinned |= gpu.rounding.unpinned
        stray = gpu.error if isinstance(gpu.error, StrayAccess) else gpu.stray
        if stray and not any(check == "memory" for check, _ in outcome.violations):
            outcome.violations.append(("memory", _with_context(how, str(stray))))
        if gpu.error:
            raise _stop_for(gpu.error, how)

    def _array(self, how: str, value: Any) -> np.ndarray:
        if not isinstance(value, torch.Tensor):
            self.violation("type", how, f"returned {type(value).__name__}, not a tensor")
        if value.layout != torch.strided:
            self.violation("type", how, f"returned a tensor of layout {value.layout}, not a dense one")
        if value.device != torch.device(self.device):
            self.violation("device", how, f"returned a tensor on {value.device}, not on {self.device}")
        if self._device.is_named_emulator and is_on_host(value):
            self.violation("device", how, f"returned a tensor on cpu, not on {self._device.name}")
        try:
            return result_to_numpy(value)
        except (TypeError, RuntimeError):
            self.violation("dtype", how, f"returned a tensor of {value.dtype}")
            raise

    def _inspect(self, placed: Placed, how: str, writable: tuple[str, ...]) -> None:
        written = [placed[name] for name in writable if name in placed]  # `out` may also be an input
        for name, buffer in placed.items():
            if isinstance(buffer, Buffer) and (damage := buffer.damage(buffer in written)):
                self.violation("memory", how, f"{damage} `{name}`")

    def _synchronize(self) -> None:
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)


def refill(placed: Placed, contents: dict[str, Any]) -> None:
    """Puts new contents in the same buffers."""
    for name, value in contents.items():
        if isinstance(buffer := placed[name], Buffer):
            buffer.write(value)
        else:
            placed[name] = value


def _stop_for(error: EmulatorError, how: str) -> Stop:
    if isinstance(error, Unsupported):
        return Stop("unsupported", f"the emulator does not run {error}")
    if isinstance(error, StrayAccess):
        return Stop("done")
    if isinstance(error, CompilerCrash):
        return Stop("crashed", _with_context(how, str(error)))
    return Stop("hung" if isinstance(error, Endless) else "raised", _with_context(how, str(error)))


def _joined(*phrases: str) -> str:
    return ", ".join(filter(None, phrases))


def _with_context(how: str, message: str) -> str:
    return f"{message} ({how})" if how else message
