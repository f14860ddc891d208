"""A campaign's memory from 100 to 1,000 cases, and the share of its time that saving takes: `make bench`."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernelproof._campaigns.campaign import load_campaign
from kernelproof._campaigns.run import CommandLine, run_campaign
from kernelproof._campaigns.scheduler import Scheduler
from kernelproof._store.writer import Writer

SMALL = 'extends = "gemm_row"\nshapes = [{ m = 3, n = 131, k = 203 }]\n'


def measure(contract: str, cases: int, store: Path) -> dict[str, float]:
    seconds = {"save": 0.0, "work": 0.0}

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            start = time.perf_counter()
            method(*arguments)
            seconds[method.__name__] += time.perf_counter() - start

        return call

    Writer.save, Scheduler.work = timed(Writer.save), timed(Scheduler.work)
    campaign = load_campaign("nightly", [contract], ["torch"], [], cases=cases)
    run_campaign(campaign, CommandLine(store, "bench", ""), lambda *_: None, lambda _: None)
    peaks = (
        resource.getrusage(who).ru_maxrss / 1024 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return seconds | dict(zip(("campaign", "kernel"), peaks, strict=True))


def in_a_new_process(contract: str, cases: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=".") as folder:  # on a real disk, which /tmp may not be
        command = [sys.executable, __file__, contract, str(cases), f"{folder}/store.db"]
        figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    share, each = figures["save"] / figures["work"], 1000 * figures["work"] / cases
    print(f"{Path(contract).stem}, {cases} cases of {each:.0f} ms: saving takes {share:.1%} (target 5%)")
    return figures


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        (small := Path(folder, "gemm_row_3x131x203.toml")).write_text(SMALL)
        for contract in ("gemm_group64", str(small)):
            few, many = (in_a_new_process(contract, cases) for cases in (100, 1000))
            for who in ("campaign", "kernel"):
                ratio = many[who] / few[who]
                print(
                    f"  the {who}'s process peaks at {few[who]:.0f} and {many[who]:.0f} MB: {ratio:.2f} times"
                )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))))
    else:
        main()
