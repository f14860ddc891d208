"""Timing a candidate kernel against its parent, beside the floor of only reading its weights."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch

from kernelproof._execution.buffers import to_torch
from kernelproof._model.contract import Contract
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.kernels import _parents
from kernelproof.kernels._registry import Kernel

TRIALS, REPLAYS = 11, 30
# Neither vendor reports its last-level cache, which is 256 MB on MI300 and MI355.
_LEAST_BYTES, _CACHES = 1 << 30, 4
_MOST_SETS = 1024


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call, over the trials."""

    median: float
    least: float
    most: float

    def __str__(self) -> str:
        return f"{self.median:.2f} µs ({self.least:.2f} to {self.most:.2f})"


@dataclass(frozen=True)
class OperandSets:
    """Operand sets on the device, each with other weights."""

    shape: str
    source: str
    packed: list[tuple[Any, ...]]  # as the contract's kernels take them
    unpacked: list[tuple[Any, ...]]  # with the original bfloat16 weights in place of a packed pair
    weights: list[tuple[torch.Tensor, ...]]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for each in self.weights for tensor in each)


def uncached_bytes(device: str) -> int:
    """Gives a size that exceeds any cache of this GPU several times."""
    return max(_LEAST_BYTES, _CACHES * getattr(torch.cuda.get_device_properties(device), "L2_cache_size", 0))


def operand_sets(contract: Contract, bank: Bank, device: str, seed: int, wanted: int) -> OperandSets:
    """Draws operands at the contract's first shape, until their weights take `wanted` bytes."""
    shape = contract.shapes[0].complete()
    packed, unpacked, weights = [], [], list[tuple[torch.Tensor, ...]]()
    for entry in count():
        operands = contract.operation.from_bank(bank, Draw(entry, seed), shape, contract.numerics)
        values = [
            to_torch(each).to(device) if isinstance(each, np.ndarray) else each
            for each in operands.arguments.values()
        ]
        at = list(operands.arguments).index(_parents.PARENTS[contract.operation.name].weight)
        is_packed = values[at].dtype != torch.bfloat16  # its scales then follow it
        end = at + (2 if is_packed else 1)
        original = values[at] if operands.original is None else to_torch(operands.original).to(device)
        packed.append(tuple(values))
        unpacked.append((*values[:at], original, *values[end:]))
        weights.append(tuple(values[at:end]))
        if len(weights) * sum(each.nbytes for each in weights[0]) >= wanted or len(weights) == _MOST_SETS:
            break
    assert operands.provenance
    return OperandSets(shape.label, operands.provenance.source, packed, unpacked, weights)


def capture(kernel: Kernel, sets: Sequence[tuple[Any, ...]]) -> Callable[[], float]:
    """Captures one graph that calls the kernel on every set, and gives a function that times it."""
    for arguments in sets[:3]:
        kernel(*arguments)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for arguments in sets:
            kernel(*arguments)
    return partial(_trial, graph, len(sets))


def alternate(trials: dict[str, Callable[[], float]]) -> dict[str, Timing]:
    """Times each trial in rounds whose order reverses, so that a drift of the clocks favours none."""
    times: dict[str, list[float]] = {name: [] for name in trials}
    for round_ in range(TRIALS + 1):
        for name in reversed(trials) if round_ % 2 else trials:
            times[name].append(trials[name]())
    warm = {name: each[1:] for name, each in times.items()}
    return {name: Timing(statistics.median(each), min(each), max(each)) for name, each in warm.items()}


def _trial(graph: torch.cuda.CUDAGraph, calls: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end) / (REPLAYS * calls)
