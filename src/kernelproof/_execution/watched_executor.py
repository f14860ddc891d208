"""Executors for campaigns, which must know all that a kernel loads."""

import contextlib
import re
import subprocess
from collections.abc import Iterable

from kernelproof._errors import InputError
from kernelproof._model.environment import Environment
from kernelproof._model.job import Executor

from .footprint import FootprintQuery, file_digest, is_system_file, stamp
from .names import command_of, is_program, kernel_files
from .program_executor import ProgramExecutor
from .worker_executor import WorkerExecutor, WorkerLost

_QUERY_SECONDS = 300  # it may have to start, or to read large libraries


def in_watched_processes(kernel: str, device: str | None, timeout: float) -> Executor:
    return (WatchedProgram if is_program(kernel) else WatchedWorker)(kernel, device, timeout)


def take_footprint(executor: Executor, keys: Iterable[str] = ()) -> dict[str, str]:
    """Gives what the kernel has loaded since this was last asked, and how these keys stand now."""
    return executor.take(tuple(keys)) if isinstance(executor, WatchedProgram | WatchedWorker) else {}


class WatchedWorker(WorkerExecutor):
    """A worker that reports the files that its kernel imports, reads and maps."""

    def __init__(self, kernel: str, device: str | None, timeout: float) -> None:
        super().__init__(kernel, device, timeout)
        self._loaded: dict[str, str] = {}

    def take(self, keys: tuple[str, ...]) -> dict[str, str]:
        with contextlib.suppress(WorkerLost):  # the next case starts another process
            if self.running:
                self._query(FootprintQuery(keys))
        loaded, self._loaded = self._loaded, {}
        if not loaded.keys() >= set(keys):
            raise InputError(f"kernel {self._kernel}: its process ended before it told what it has loaded")
        return loaded

    def _load(self) -> Environment:
        if not self.running:
            self._start()
        self._query(FootprintQuery())
        environment = super()._load()
        self._query(FootprintQuery(just_loaded=True))
        return environment

    def _query(self, query: FootprintQuery) -> None:
        self._send(query)
        reply = self._receive(max(self.timeout, _QUERY_SECONDS))
        assert isinstance(reply, dict)
        self._loaded |= reply


class WatchedProgram(ProgramExecutor):
    """A program whose own files and linked libraries are reported. What it opens later cannot be seen."""

    def __init__(self, kernel: str, device: str | None, timeout: float) -> None:
        super().__init__(kernel, device, timeout)
        listing = subprocess.run(["ldd", command_of(kernel)[0]], capture_output=True, text=True).stdout
        self._files = [path for path in re.findall(r" => (.+) \(0x", listing) if not is_system_file(path)]
        self._files += map(str, kernel_files(kernel))
        self._stamps: dict[str, object] = {}

    def take(self, keys: tuple[str, ...]) -> dict[str, str]:
        changed = [path for path in self._files if self._stamps.get(path) != stamp(path)]
        self._stamps |= {path: stamp(path) for path in changed}
        return {path: file_digest(path) for path in (*keys, *changed)}
