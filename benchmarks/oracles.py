"""Speed and memory of the oracles beside the usual ways, on one thread: `make bench`."""

import statistics
import time
import tracemalloc
from collections.abc import Callable

import ml_dtypes
import numpy as np
import torch
from threadpoolctl import threadpool_limits

from kernelproof import oracles

TRIALS = 9


def compare(title: str, ours: Callable[[], object], theirs: Callable[[], object], target: float) -> None:
    times: dict[Callable[[], object], list[float]] = {ours: [], theirs: []}
    for _ in range(TRIALS + 1):
        for run, seconds in times.items():
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
    fast, slow = (statistics.median(seconds[1:]) for seconds in times.values())
    print(f"{title}: {fast:.3f} s against {slow:.3f} s, {slow / fast:.1f} times as fast (target {target})")


def main() -> None:
    rng = np.random.default_rng(0)
    x = 100 * rng.standard_normal(16_000_000, np.float32)
    compare(
        "encode of 16 million float32 against ml_dtypes",
        lambda: oracles.encode(x),
        lambda: x.astype(ml_dtypes.float8_e4m3fn),
        target=4,
    )

    hidden = rng.standard_normal((1, 7168), np.float32).astype(ml_dtypes.bfloat16)
    weight = rng.standard_normal((6284, 7168), np.float32).astype(ml_dtypes.bfloat16)
    codes, scale = oracles.prepack_group64(weight)

    def in_torch() -> torch.Tensor:
        values = torch.from_numpy(codes).view(torch.float8_e4m3fn).float().view(6284, 112, 64)
        dequantized = (values * torch.from_numpy(scale)[..., None]).view(6284, 7168)
        return (torch.from_numpy(hidden.astype(np.float32)) @ dequantized.T).bfloat16()

    tracemalloc.start()
    oracles.kda_input(hidden, codes, scale)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    compare("kda_input against torch float32", lambda: oracles.kda_input(hidden, codes, scale), in_torch, 4)
    print(f"kda_input peak memory beyond its operands: {peak / 1e6:.0f} MB (target under 128)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
