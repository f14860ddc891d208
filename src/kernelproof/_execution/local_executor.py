"""An executor that calls its kernel in this process."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

import numpy as np

from kernelproof.kernels import _interpreter
from kernelproof.kernels._registry import BUILTINS, Kernel, Request

from . import behaviour, machine, user_kernels
from .calls import Calls
from .copies import tracing
from .messages import Copies, Environment, Job, Outcome, Stop

_INTERPRETER_ELEMENTS = 1 << 20  # in the largest operand


class LocalExecutor:
    def __init__(
        self, kernel: str | Kernel, device: str | None, announce: Callable[[str], None] = lambda how: None
    ) -> None:
        self._kernel, self._device, self._announce = kernel, device, announce
        self._function: Kernel | None = None
        self._outcome = Outcome()
        self._copies: Copies | None = None
        self._lines: set[tuple[str, int]] = set()

    def load(self, request: Request, copies: Copies | None = None) -> Environment:
        self._copies, self._lines = copies, set()
        self._device = machine.select_device(self._device)
        if not isinstance(self._kernel, str):
            self._function = self._kernel
            return machine.describe(self._device)
        if find_spec("triton") and (self._device == "cpu" or os.environ.get("TRITON_INTERPRET", "0") != "0"):
            _interpreter.install()
        if self._kernel in BUILTINS:
            self._function = BUILTINS[self._kernel].load(request, self._device)
        elif copies:
            with self._tracing():
                self._function = user_kernels.reload(self._kernel, copies.files)
        else:
            self._function = user_kernels.load(self._kernel)
        return machine.describe(self._device)

    def submit(self, job: Job) -> None:
        assert self._function and self._device
        calls = Calls(self._function, job, self._device, self._announce)
        try:
            with self._tracing():
                behaviour.exercise(calls, max(map(np.size, job.arguments.values())) > _INTERPRETER_ELEMENTS)
        except Stop as stop:
            calls.outcome.status, calls.outcome.message = stop.status, stop.message
        self._outcome = calls.outcome
        self._outcome.lines = self._lines

    def collect(self) -> Outcome:
        return self._outcome

    def close(self) -> None:
        pass

    def _tracing(self) -> AbstractContextManager[None]:
        copies = self._copies
        return tracing(set(copies.files.values()), self._lines) if copies and copies.traced else nullcontext()
