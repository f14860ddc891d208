"""An executor that calls its kernel in this process."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from kernelproof._emulated_gpu import emulating
from kernelproof._errors import InputError
from kernelproof._model.environment import AUTO, EMULATED, Environment
from kernelproof._model.job import Copies, Job, Outcome, Stop
from kernelproof.kernels._registry import BUILTINS, NO_KERNEL, Kernel, Request, Unavailable

from . import behaviour, machine, user_kernels
from .allocations import poisoned_allocations
from .calls import Calls
from .copies import tracing
from .device import Device, device_for
from .no_interpreter import without_interpreter
from .reach import reaches_triton

_IMPORTED_EARLY = (
    "its Triton kernel never ran, perhaps as it looked for a GPU on import: "
    "name the kernel by a string, or give the device cpu to judge it without Triton"
)


class LocalExecutor:
    """Calls a function, or a kernel that it imports. `announce` is told of each call before it starts."""

    runs_apart = False

    def __init__(
        self, kernel: str | Kernel, device: str | None, announce: Callable[[str], None] = lambda how: None
    ) -> None:
        self._kernel, self._asked, self._announce = kernel, device, announce
        self._device = Device("cpu")
        self._function: Kernel | None = None
        self._outcome = Outcome()
        self._copies: Copies | None = None
        self._lines: set[tuple[str, int]] = set()
        self._has_answered = False
        self._import_error: str | None = None  # what importing it raised on the emulated GPU
        self._why_on_cpu: str | None = None
        self._if_unlaunched: str | None = None  # why a pass says nothing if no machine code is launched

    def load(self, request: Request, copies: Copies | None = None) -> Environment:
        self._copies, self._lines, self._has_answered = copies, set(), False
        self._why_on_cpu = self._if_unlaunched = None
        selected = machine.select_device(self._asked)
        self._device = device_for(selected, self._asked in (None, AUTO), request)
        if not isinstance(self._kernel, str):
            self._function = self._kernel
            if self._device.looks_like_gpu and reaches_triton(self._kernel):
                self._if_unlaunched = _IMPORTED_EARLY
        elif self._kernel in BUILTINS:
            return self._load_builtin(self._kernel, request)
        else:
            if self._import_error:  # it stays as it was imported for the CPU
                self._turn_to_cpu(self._import_error)
            try:
                self._load_own(self._kernel)
            except InputError as error:
                if not self._turn_to_cpu(str(error)):
                    raise
                self._import_error = str(error)
                self._load_own(self._kernel)
        return machine.describe(selected)

    def submit(self, job: Job) -> None:
        self._outcome = outcome = self._exercise(job)
        self._has_answered |= bool(outcome.runs or outcome.emulated)
        is_rejected = outcome.status in ("raised", "refused", "unsupported") and not job.refusal
        if is_rejected and self._turn_to_cpu(outcome.message):
            self._outcome = self._exercise(job)
        if self._why_on_cpu:
            self._outcome.notes.append(f"not on its GPU path, which needs a real GPU: {self._why_on_cpu}")
        self._outcome.unlaunched = self._outcome.unlaunched or self._if_unlaunched
        self._outcome.lines = self._lines

    def collect(self) -> Outcome:
        outcome, self._outcome = self._outcome, Outcome()
        return outcome

    def close(self) -> None:
        pass

    def _load_builtin(self, name: str, request: Request) -> Environment:
        builtin, device = BUILTINS[name], self._device
        if request.is_own:
            raise Unavailable(NO_KERNEL)
        if builtin.machine_code:
            is_slow = request.operation in builtin.slow_to_emulate
            self._device = replace(device, looks_like_gpu=bool(device.emulated), is_slow=is_slow)
        elif device.name in EMULATED:
            raise Unavailable(f"it is made of torch's operators, which an emulated {device.name} cannot run")
        else:
            self._device = Device(device.name)
        with self._importing():
            self._function = builtin.load(request, self._device.emulated or device.name)
        return machine.describe(device.name, self._device.emulated)

    def _load_own(self, name: str) -> None:
        with self._importing(), poisoned_allocations(), self._tracing():
            copies = self._copies
            self._function = user_kernels.reload(name, copies.files) if copies else user_kernels.load(name)

    def _exercise(self, job: Job) -> Outcome:
        assert self._function
        calls = Calls(self._function, job, self._device, self._announce)
        try:
            with without_interpreter(), self._tracing():
                behaviour.exercise(calls)
        except Stop as stop:
            calls.outcome.status, calls.outcome.message = stop.status, stop.message
        return calls.outcome

    def _turn_to_cpu(self, why: str) -> bool:
        """Shows CPU tensors to a kernel that rejects a GPU that nobody asked for, and says whether it did.

        Code that has imported a GPU compiler or launcher is held to its GPU path, however that fails.
        """
        device = self._device
        if device.name != "cpu" or not device.looks_like_gpu or self._has_answered:
            return False
        if not sys.modules.keys().isdisjoint(("triton", "flydsl", "kernelproof.amd")):
            return False
        self._device, self._why_on_cpu = replace(device, looks_like_gpu=False), why
        return True

    @contextmanager
    def _importing(self) -> Iterator[None]:
        gpu = self._device.new_gpu()
        with without_interpreter(), emulating(gpu) if gpu else nullcontext():
            yield

    def _tracing(self) -> AbstractContextManager[None]:
        copies = self._copies
        return tracing(set(copies.files.values()), self._lines) if copies and copies.traced else nullcontext()
