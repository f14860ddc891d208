"""A case runner in one of Ray's workers, which reads contracts, kernels and banks from its own machine."""

import contextlib
import os
import socket
from dataclasses import dataclass
from typing import Any

from kernelproof._errors import InputError
from kernelproof._running.options import Options
from kernelproof._store.records import BankRecord, Pair

from .case_runner import CaseRunner, Loaded
from .fingerprints import differing, kernel_hashes, same_bank, same_contract
from .ray_cluster import keep_to_own_gpu


@dataclass(frozen=True)
class WorkerSetup:
    """The names and digests of what a worker must find on its own machine."""

    folder: str
    pairs: list[Pair]
    banks: list[BankRecord]
    options: Options


class RayWorker:
    def load(self, setup: WorkerSetup) -> Loaded:
        with contextlib.suppress(OSError):  # a project needs the folder, as may a kernel named by its module
            os.chdir(setup.folder)
        if setup.options.device == "cuda":
            keep_to_own_gpu()
        try:
            self._case_runner = _case_runner(setup)
            return self._case_runner.load()
        except InputError as error:
            raise InputError(f"on the Ray node {socket.gethostname()}: {error}") from None

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls `load`, or after that any method of the case runner."""
        return getattr(self if method == "load" else self._case_runner, method)(*arguments)


def _case_runner(setup: WorkerSetup) -> CaseRunner:
    kernels: dict[str, list[str]] = {}
    for pair in setup.pairs:
        kernels.setdefault(pair.contract_source, []).append(pair.kernel_source)
    firsts = {pair.contract_source: pair for pair in setup.pairs}
    pairs = [(same_contract(firsts[source]), its) for source, its in kernels.items()]
    for kernel, pair in {pair.kernel_source: pair for pair in setup.pairs}.items():
        if files := differing(pair.kernel_hashes, kernel_hashes(kernel)):
            raise InputError(f"kernel {pair.kernel} is not the same as when the run began, in {files[0]}")
    return CaseRunner(pairs, [same_bank(record) for record in setup.banks], setup.options)
