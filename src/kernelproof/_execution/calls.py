"""One guarded call of a kernel, and the record of a job's calls."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kernelproof.kernels import _interpreter
from kernelproof.kernels._registry import Kernel

from .buffers import FINITE, Buffer, nan_byte, to_numpy
from .messages import Job, Outcome, Run, Stop
from .repeats import identical
from .user_kernels import describe

Placed = dict[str, Buffer | float]  # a kernel's arguments, and perhaps `out`


class Calls:
    def __init__(self, kernel: Kernel, job: Job, device: str, announce: Callable[[str], None]) -> None:
        self.kernel, self.job, self.device, self._announce = kernel, job, device, announce
        self.outcome = Outcome()
        self.on_view = False  # while this holds, any exception is a refusal

    def place(self, name: str, layout: str = "contiguous") -> Buffer | float:
        value = self.job.arguments[name]
        if not isinstance(value, np.ndarray):
            return value
        return Buffer.holding(value, self.device, layout, written=name in self.job.in_place)

    def place_out(self, like: np.ndarray, layout: str) -> Buffer:
        """Full of NaN."""
        dtype = getattr(torch, like.dtype.name)
        out = Buffer(like.shape, dtype, self.device, layout, FINITE)
        out.poison(nan_byte(dtype))
        return out

    def launch(self, placed: Placed) -> Any:
        values = {name: each.tensor if isinstance(each, Buffer) else each for name, each in placed.items()}
        keywords = {"out": values.pop("out")} if "out" in values else {}
        return self.kernel(*values.values(), **keywords)

    def call(self, how: str, placed: Placed, too_large: bool = False, launch: Kernel | None = None) -> Any:
        """Call the kernel, wait for the device, and see that it touched only what it may."""
        self._announce(how)
        outputs = (*self.job.in_place, "out")
        try:
            with _interpreter.watch(too_large) as watch:
                try:
                    returned = launch() if launch else self.launch(placed)
                finally:
                    self.outcome.interpreted |= watch.launches > 0
            self._synchronize()
        except _interpreter.TooLarge as error:
            raise Stop("too-large", str(error)) from None
        except (Exception, SystemExit) as error:
            named = bool(self.job.refusal and self.job.refusal in str(error).lower())
            refused = self.on_view or named or isinstance(error, NotImplementedError | ValueError)
            try:
                self._synchronize()
            except Exception:  # a device fault lasts as long as the process
                self.outcome.spoiled, refused = True, False
            if refused:
                # An exception on a view may come halfway, when some of the result has been written.
                self._inspect(placed, f"{how}, before refusing".lstrip(", "), outputs if self.on_view else ())
                words = f"{type(error).__name__}: {error}".removesuffix(": ")
                raise Stop("refused", _with(how, words)) from None
            raise Stop("raised", _with(how, describe(error))) from None
        self._inspect(placed, how, outputs)
        return returned

    def outputs(self, how: str, placed: Placed, returned: Any) -> list[np.ndarray]:
        written = [
            each for name, each in placed.items() if name in self.job.in_place and isinstance(each, Buffer)
        ]
        if written:
            return [buffer.read() for buffer in written]
        several = isinstance(returned, tuple | list) and len(returned) > 1
        outputs = [self._array(how, each) for each in (returned if several else [returned])]
        if isinstance(out := placed.get("out"), Buffer):
            if len(outputs) != 1 or not identical(outputs, [out.read()]):
                self.violation("out", how, "did not write its result to `out`")
            if not isinstance(returned, torch.Tensor) or returned.data_ptr() != out.tensor.data_ptr():
                self.violation("out", how, "did not return `out`")
        return outputs

    def run(
        self, how: str, placed: Placed, too_large: bool = False, launch: Kernel | None = None
    ) -> list[np.ndarray]:
        """A call whose outputs are to be judged."""
        for name in self.job.in_place if self.outcome.runs and not launch else ():
            refill(placed, {name: self.job.arguments[name]})
        outputs = self.outputs(how, placed, self.call(how, placed, too_large, launch))
        runs = self.outcome.runs
        if not any(identical(outputs, run.outputs) for run in runs):
            runs.append(Run(how, outputs))
        return outputs

    def violation(self, check: str, how: str, message: str) -> None:
        """Ends the job, since its buffers may no longer hold the operands."""
        self.outcome.violations.append((check, _with(how, message)))
        raise Stop("done")

    def _array(self, how: str, value: Any) -> np.ndarray:
        if not isinstance(value, torch.Tensor):
            self.violation("type", how, f"returned {type(value).__name__}, not a tensor")
        if value.layout != torch.strided:
            self.violation("type", how, f"returned a tensor of layout {value.layout}, not a dense one")
        if value.device != torch.device(self.device):
            self.violation("device", how, f"returned a tensor on {value.device}, not on {self.device}")
        try:
            return to_numpy(value)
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
    """New contents in the same buffers."""
    for name, value in contents.items():
        if isinstance(buffer := placed[name], Buffer):
            buffer.write(value)
        else:
            placed[name] = value


def _with(how: str, message: str) -> str:
    return f"{message} ({how})" if how else message
