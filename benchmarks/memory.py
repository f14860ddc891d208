"""A case's estimated memory over its real peak, with the torch kernel on a CPU. Arguments choose contracts.

The peak is the runner's plus the worker's, though they seldom coincide. A ratio under 1 is an underestimate.
"""

import ctypes
import os
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from kernelproof._execution.worker_executor import WorkerExecutor
from kernelproof._running.cases import plan
from kernelproof._running.memory import needed
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.selection import request_of
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank

_KV = 'kv_heads = 8, head_size = 128, block_size = 16, dtype = "f32"'
SHAPES = [
    ("e4m3_encode", 'size = [4096, 2048], dtype = "f32"'),
    ("e4m3_decode", "size = [4096, 2048]"),
    ("prepack_group64", "n = 4096, k = 2048"),
    ("gemm_row", "m = 1, n = 4096, k = 4096"),
    ("gemm_row", "m = 2048, n = 2048, k = 8"),
    ("gemm_row", "m = 4096, n = 8, k = 2048"),
    ("mla_gate", "m = 1, n = 4096, k = 4096"),
    ("kv_store", f"tokens = 4096, {_KV}"),
    ("kv_store", f"tokens = 33, blocks = 512, {_KV}"),
    ("kv_read", f"lengths = [4096], heads = 8, {_KV}"),
    ("kv_read", f"lengths = [5, 40], heads = 8, blocks = 512, {_KV}"),
    ("gemm_w8a8_block", "m = 1, n = 4096, k = 4096"),
    ("gemm_w8a8", "m = 2048, n = 2048, k = 8"),
    ("gemm_w8a8", "m = 2048, n = 8, k = 2048"),
    ("quantize_token", "m = 2048, k = 2048"),
]
_BF16_KV = _KV.replace("f32", "bf16")
LARGE_SHAPES = [
    ("e4m3_encode", 'size = [8192, 4097], dtype = "bf16"'),
    ("e4m3_decode", "size = [8192, 4097]"),
    ("prepack_row", "n = 8192, k = 4097"),
    ("gemm_row", "m = 1, n = 16384, k = 4097"),
    ("gemm_w8a8", "m = 1, n = 8192, k = 4097"),
    ("quantize_token", "m = 4096, k = 4097"),
    ("kv_store", f"tokens = 33, blocks = 2048, {_BF16_KV}"),
    ("kv_read", f"lengths = [5, 40], heads = 8, blocks = 2048, {_BF16_KV}"),
]


def figure(process: int | str, name: str) -> int:
    found = re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    assert found
    return int(found[1]) * 1024


def children(process: int | str) -> list[str]:
    return Path(f"/proc/{process}/task/{process}/children").read_text().split()


def measure(name: str, keys: str, large: bool) -> None:
    bank = open_bank("synthetic")
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as file:
        print(f'extends = "{name}"\n{"large_" * large}shapes = [{{ {keys} }}]', file=file, flush=True)
        contract = load_contract(file.name)
    shapes = contract.large_shapes if large else contract.shapes
    cases = [case for case in plan(contract, 1, 0, large) if case.shape in shapes and case.kind != "refusal"]
    with closing(WorkerExecutor("torch", "cpu", 600)) as executor:
        executor.load(request_of(contract))
        (server,) = children(os.getpid())
        processes = ("self", *(worker for each in children(server) for worker in children(each)))
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        before = sum(figure(each, "VmRSS") for each in processes)
        for case in {case.kind: case for case in reversed(cases)}.values():
            PreparedCase.of(contract, case, bank).run(executor)
        peak = sum(figure(each, "VmHWM") for each in processes) - before
    ratio = needed(contract, cases[0], bank, ["cpu"]) / peak
    label = "large " * large + shapes[0].label
    print(f"{name:16} {label:72} {peak / 2**20:5.0f} MiB  {ratio:.2f}", flush=True)


def main() -> None:
    for shapes, large in ((LARGE_SHAPES, True), (SHAPES, False)):
        for name, keys in shapes:
            if name in sys.argv or len(sys.argv) == 1:
                measure(name, keys, large)


if __name__ == "__main__":
    main()
