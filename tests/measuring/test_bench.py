import itertools
from pathlib import Path

import pytest
import torch

from kernelproof._measuring.bench import TRIALS, alternate
from support.running import kernelproof, read_strict_json, small_contract

FILE = Path(__file__).parents[1] / "commands" / "kernels_to_check.py"


def bench(folder, kernel, device, shapes=None):
    options = [
        "--kernel",
        kernel,
        "--bank",
        "synthetic",
        "--device",
        device,
        "--cases",
        1,
        "--json",
        "out.json",
    ]
    done = kernelproof("bench", small_contract(folder, "gemm_row", shapes=shapes), *options, cwd=folder)
    return done, read_strict_json(folder / "out.json")["results"][0]


def test_trials_alternate_and_the_first_round_only_warms_up():
    clock = itertools.count()
    timings = alternate({"a": lambda: next(clock), "b": lambda: next(clock)})
    assert (timings["b"].least, timings["a"].least, timings["b"].most) == (2, 3, 2 * TRIALS)


def test_a_candidate_that_fails_its_contract_is_not_timed(tmp_path):
    done, result = bench(tmp_path, f"{FILE}:truncates", "cpu")
    assert (done.returncode, result["verdict"], result["microseconds"]) == (1, "fail", {})


def test_without_a_gpu_there_is_no_evidence(tmp_path):
    done, result = bench(tmp_path, "torch", "cpu")
    assert (done.returncode, result["verdict"], result["microseconds"]) == (3, "pass", {})
    assert "needs a GPU" in done.stdout


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_the_candidate_the_parent_and_the_floor_are_timed(tmp_path):
    done, result = bench(tmp_path, "triton", "cuda", "{ m = 1, n = 4096, k = 8192 }")
    assert done.returncode == 0 and result["rotated_bytes"] >= 1 << 30
    assert set(result["microseconds"]) == {"candidate", "parent", "floor"}
