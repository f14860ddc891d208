"""An executor whose kernel lives in a process of its own, which it may crash or hang."""

import os
import sys
from typing import cast

from kernelproof._errors import InputError
from kernelproof._model.environment import Environment
from kernelproof._model.job import Copies, Job, Outcome
from kernelproof._process_endings import describe_exit
from kernelproof.kernels._registry import BUILTINS, Request

from . import channel
from .worker_process import WorkerProcess

_LOAD_SECONDS = 300


class WorkerLost(Exception):
    """The worker has crashed or hung, and has been ended."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class WorkerExecutor:
    runs_apart = True

    def __init__(self, kernel: str, device: str | None, timeout: float) -> None:
        self._kernel, self._device, self.timeout = kernel, device, timeout
        self._request: Request | None = None
        self.copies: Copies | None = None  # for the next `load` to import
        self._lost: Outcome | None = None
        self._process: WorkerProcess | None = None
        self._start()

    @property
    def running(self) -> bool:
        return self._process is not None

    def load(self, request: Request) -> Environment:
        self._request = request
        try:
            return self._load()
        except WorkerLost as lost:
            raise InputError(f"kernel {self._kernel} cannot be loaded: {lost.outcome.message}") from None

    def submit(self, job: Job) -> None:
        try:
            if self._process is None:
                self._load()
            self._send(job)
        except WorkerLost as lost:
            self._lost = lost.outcome
        except Exception as error:  # it loaded before, so this is the kernel's doing and not bad input
            self.close()
            self._lost = Outcome("crashed", f"could not be loaded again: {error}")

    def collect(self) -> Outcome:
        outcome: object = self._lost
        self._lost = None
        try:
            outcome = outcome or self._receive(self.timeout)
        except WorkerLost as lost:
            outcome = lost.outcome
        assert isinstance(outcome, Outcome)
        if outcome.spoiled:
            self.close()
        return outcome

    def free_on_gpu(self) -> int:
        """Gives the free bytes of the GPU on which the kernel has been loaded, or 0 if that fails."""
        try:
            self._send(channel.FREE_ON_GPU)
            return cast(int, self._receive(_LOAD_SECONDS))
        except WorkerLost:
            return 0

    def close(self) -> None:
        if self._process is not None:
            self._process.end()
            self._process = None

    def _start(self) -> None:
        self._process = WorkerProcess(self._kernel, self._device)
        self._connection = self._process.connection

    def _load(self) -> Environment:
        if self._process is None:
            self._start()
        self._send((self._request, self.copies, [path for path in sys.path if os.path.isabs(path)]))
        builds = BUILTINS[self._kernel].load_seconds if self._kernel in BUILTINS else 0
        reply = self._receive(max(self.timeout, _LOAD_SECONDS, builds))
        if isinstance(reply, Exception):
            raise reply
        assert isinstance(reply, Environment)
        return reply

    def _send(self, message: object) -> None:
        self._connection.settimeout(max(self.timeout, _LOAD_SECONDS))
        try:
            channel.send(self._connection, message)
        except OSError:
            raise self._lose("", None) from None

    def _receive(self, timeout: float) -> object:
        """Waits for a reply. The worker announces each call, so a timeout or a crash can name it."""
        self._connection.settimeout(timeout)
        how = ""
        try:
            while isinstance(reply := channel.receive(self._connection), str):
                how = reply
        except TimeoutError:
            raise self._lose(how, timeout) from None
        except Exception:  # the end of the stream, or what a corrupted process made of it
            raise self._lose(how, None) from None
        return reply

    def _lose(self, how: str, waited: float | None) -> WorkerLost:
        assert self._process is not None
        code = self._process.status(0 if waited else 5)
        self.close()
        where = f" ({how})" if how else ""
        if code is None and waited:
            return WorkerLost(Outcome("hung", f"no answer within the timeout of {waited:g} s{where}"))
        cause = "no exit status" if code is None else describe_exit(code)
        return WorkerLost(Outcome("crashed", f"its process ended with {cause}{where}"))
