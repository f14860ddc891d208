"""The emulator's time and memory for one call of AITER's production kernels, on one thread: `make bench`.

The Kimi-K3 kernels need the checkout of docs/emulator.md on PYTHONPATH. An argument names the Python file
of another emulator, which is then timed on the same launches. It has to define
`launch(code object, kernel name, grid, block, bytes of LDS, argument segment, {address: bytes as an array})`.
"""

import runpy
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from kernelproof._emulated_gpu import emulating
from kernelproof._emulator import dispatch
from kernelproof._execution.buffers import Buffer
from kernelproof._running.cases import build, plan
from kernelproof._running.selection import request_of
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels._registry import BUILTINS, Unavailable

TRIALS = 5
CALLS = [
    *((name, "aiter", {}) for name in ("mla_gate", "kda_input", "latent_tail_bf16", "latent_tail_fp8")),
    ("gemm_w8a8", "aiter-triton", {"m": 16, "n": 1536, "k": 7168}),
]


def prepared_call(name: str, kernel: str, sizes: dict[str, int]) -> Callable[[], object]:
    contract = load_contract(name)
    contract = replace(contract, shapes=(contract.shapes[0].model_copy(update=sizes),))
    with emulating("gfx950"):
        function = BUILTINS[kernel].load(request_of(contract), "gfx950")
    case = next(each for each in plan(contract, 1, 0) if each.kind == "bank" and not each.stand_in)
    operands = build(contract, case, open_bank("synthetic")).arguments.values()
    arguments = [
        Buffer.holding(each, "cpu", "contiguous", written=False).tensor if np.ndim(each) else each
        for each in operands
    ]

    def call() -> None:
        with emulating("gfx950"):
            function(*arguments)

    return call


def in_another_emulator(call: Callable[[], object], launch: Callable[..., None]) -> Callable[[], None]:
    def run(each: dispatch.Launch, regions: list, *ways: object) -> dispatch.LaunchReport:
        memory = {region.address: region.data for region in regions}
        geometry = each.grid, each.block, each.shared_memory
        launch(each.code.binary, each.kernel.name, *geometry, each.arguments, memory)
        return dispatch.LaunchReport(False, None)

    def other() -> None:
        with patch.object(dispatch, "run", run):
            call()

    return other


def measure(title: str, *calls: Callable[[], object]) -> None:
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(TRIALS + 1):  # the first compiles
        for call, seconds in zip(calls, times, strict=True):
            start = time.process_time()
            call()
            seconds.append(time.process_time() - start)
    tracemalloc.start()
    calls[0]()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ours, *others = (statistics.median(seconds[1:]) for seconds in times)
    beside = "".join(f"; the other takes {each:.2f} s, {each / ours:.1f} times as long" for each in others)
    print(f"{title}: {ours:.2f} s, in {peak / 1e6:.0f} MB beyond its operands{beside}", flush=True)


def main() -> None:
    others = [runpy.run_path(path)["launch"] for path in sys.argv[1:]]
    for name, kernel, sizes in CALLS:
        try:
            call = prepared_call(name, kernel, sizes)
        except Unavailable as reason:
            print(f"{name} of {kernel}: {reason}")
        else:
            measure(f"{name} of {kernel}", call, *(in_another_emulator(call, each) for each in others))


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
