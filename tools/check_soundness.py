"""Runs every sound variant of the catalogue over many seeds, and on a GPU the built-in kernels too.

A GPU gets the variants that need one and the plain one. The others stay on the CPU, since jobs that share a
GPU wait for each other at every call.

Usage: python tools/check_soundness.py [CONTRACT]... [--seeds 20] [--jobs 1] [--bank B] [--device D]
"""

import argparse
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from kernelproof._execution.local_executor import LocalExecutor
from kernelproof._execution.machine import select_device
from kernelproof._model.contract import Contract
from kernelproof._running.cases import plan
from kernelproof._running.mutants import mutants_of
from kernelproof._running.options import Options
from kernelproof._running.prepared import one_blas_thread
from kernelproof._running.runner import Runner
from kernelproof._running.selection import request_of
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels._mutants.mutant import Mutant
from kernelproof.kernels._registry import BUILTINS
from kernelproof.operations import OPERATIONS

BUILT_IN = ("triton", "scaled-mm")


def sound_variants(contract: Contract, device: str) -> list[Mutant]:
    return [each for each in mutants_of(contract, device) if each.kind == "sound"]


@one_blas_thread
def run_seed(bank_name: str | None, device: str | None, task: tuple[str, int]) -> tuple[int, list[str]]:
    """Gives how many verdicts were reached, and the false alarms among them."""
    contract, bank, device = load_contract(task[0]), open_bank(bank_name), select_device(device)
    request = request_of(contract)
    kernels = {v.name: LocalExecutor(v.kernel, "cpu") for v in sound_variants(contract, "cpu")}
    if device != "cpu":
        plain, *others = sound_variants(contract, device)
        on_gpu = [plain, *(each for each in others if each.name not in kernels)]
        kernels |= {each.name: LocalExecutor(each.kernel, device) for each in on_gpu}
        kernels |= {name: LocalExecutor(name, device) for name in BUILT_IN if BUILTINS[name].has(request)}
    runner = Runner(Options(), lambda name, *_: kernels[name], bank)
    cases = plan(contract, max(len(contract.shapes), 2), task[1])
    cases = [case for case in cases if case.kind in ("bank", "probe") and not case.stand_in]
    answers = (
        each for case in cases for each in runner.call(runner.build(contract, case, []), list(kernels))
    )
    alarms = [
        f"{contract.name}, {each.kernel}, {each.result.id}: {each.result.findings[:1] or each.result.reason}"
        for each in answers
        if each.result.verdict != "pass"
    ]
    return len(cases) * len(kernels), alarms


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contracts", nargs="*", default=list(OPERATIONS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--bank")
    parser.add_argument("--device")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    # Each job would otherwise start a thread for every core, and they would spin against each other.
    os.environ["OMP_NUM_THREADS"] = str(max((os.cpu_count() or 1) // options.jobs, 1))
    os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "THP_MEM_ALLOC_ENABLE": "1"}
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    tasks = [(contract, seed) for seed in seeds for contract in options.contracts]
    verdicts = failures = 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(partial(run_seed, options.bank, options.device), tasks)
        for (contract, seed), (count, alarms) in zip(tasks, results, strict=True):
            verdicts, failures = verdicts + count, failures + len(alarms)
            for alarm in alarms:
                print(alarm, flush=True)
            if contract == options.contracts[-1]:
                print(f"through seed {seed}: {failures} false alarms in {verdicts} verdicts", flush=True)
    return 1 if failures or not verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
