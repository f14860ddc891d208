"""Sharing a run's work among the cores, within the memory of the machine and of its GPU."""

import heapq
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from kernelproof._execution.worker_executor import WorkerExecutor
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof.kernels._registry import BUILTINS

from .memory import available, needed
from .runner import Runner
from .selection import Selection

# What a kernel's process takes for itself. With a GPU it takes as much of the GPU's memory too.
_CPU_WORKER_BYTES, _GPU_WORKER_BYTES = 1 << 29, 1 << 30
_MOST_THREADS = 8
_CASE_ELEMENTS = 1 << 18  # the fixed cost of a case, as a number of elements


@dataclass(frozen=True)
class Shares:
    processes: int
    threads: int  # in each process, for the oracles of its next cases
    groups: list[list[str]]  # of the sources of contracts, which one process runs in turn; the longest first


def share(runner: Runner, selection: Selection, count: int | None) -> Shares:
    """Prepares the runner, and shares its work among `count` cores. With no count, memory decides."""
    cases = runner.prepare(selection)
    costs = {c.source: len(kernels) * _cost(c, cases[c.source]) for c, kernels in selection.pairs}
    on_gpu = [kernel for kernel, device in runner.devices.items() if device.startswith("cuda")]
    groups = sorted(_groups(selection, bool(on_gpu)), key=lambda group: -sum(map(costs.__getitem__, group)))
    cores = count or len(os.sched_getaffinity(0))
    processes = min(cores, len(groups)) or 1
    threads = min(math.ceil(2 * cores / processes) if cores > 1 else 1, cores, _MOST_THREADS)
    if count is None:
        needs = [_need(runner, *pair, cases[pair[0].source]) for pair in selection.pairs]
        workers = max((len(kernels) for _, kernels in selection.pairs), default=0)
        workers *= _GPU_WORKER_BYTES if on_gpu else _CPU_WORKER_BYTES

        def peak(processes: int, cases_ahead: int) -> int:
            return sum(heapq.nlargest(processes, needs)) * (1 + cases_ahead) + workers * processes

        gpu, host = _free_on_gpu(runner, on_gpu), available()
        while processes > 1 and (peak(processes, 1) > host or peak(processes, 0) > gpu):
            processes -= 1
        while threads > 1 and peak(processes, threads) > host:
            threads -= 1
    return Shares(processes, threads, groups)


def _cost(contract: Contract, cases: Sequence[Case]) -> int:
    """Guesses how long a contract takes. For its size, attention is slow to judge and to compile."""
    attends = any("lengths" in type(shape).model_fields for shape in contract.shapes)
    return sum(_CASE_ELEMENTS + case.shape.elements() for case in cases) * (8 if attends else 1)


def _groups(selection: Selection, on_gpu: bool) -> list[list[str]]:
    """Groups the contracts that one process must run in turn.

    A user's kernel meets its contracts in one process, in order, since it may keep state between them.
    On a GPU all such kernels take turns, as they may use any amount of its memory.
    """
    groups: list[tuple[set[str], list[str]]] = []
    order = [contract.source for contract, _ in selection.pairs]
    for contract, kernels in selection.pairs:
        own = {"" if on_gpu else kernel for kernel in kernels if kernel not in BUILTINS}
        joined = [group for group in groups if group[0] & own]
        groups = [group for group in groups if group not in joined]
        sources = [contract.source, *(source for _, its in joined for source in its)]
        groups.append((own.union(*(its for its, _ in joined)), sorted(sources, key=order.index)))
    return [sources for _, sources in groups]


def _need(runner: Runner, contract: Contract, kernels: list[str], cases: Sequence[Case]) -> int:
    devices = [runner.devices.get(kernel, "cpu") for kernel in kernels]
    largest = max(cases, key=lambda case: case.shape.elements(), default=None)
    return needed(contract, largest, runner.bank, devices) if largest else 0


def _free_on_gpu(runner: Runner, on_gpu: list[str]) -> float:
    workers = (runner.executor(kernel) for kernel in on_gpu)
    return next((each.free_on_gpu() for each in workers if isinstance(each, WorkerExecutor)), math.inf)
