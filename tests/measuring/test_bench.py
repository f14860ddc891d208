import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelproof._measuring.bench import TRIALS, alternate, operand_sets
from kernelproof._measuring.comparison import Benchmark, compare, untimed
from kernelproof._running.selection import request_of
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _parents
from kernelproof.kernels._registry import BUILTINS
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


@pytest.mark.parametrize("operation", _parents.PARENTS)
def test_the_candidate_and_its_parent_are_set_up_to_do_the_same_work(tmp_path, monkeypatch, operation):
    monkeypatch.setattr(_parents, "find_spec", lambda name: None)  # a parent in Triton needs a GPU
    contract = load_contract(small_contract(tmp_path, operation))
    sets = operand_sets(contract, open_bank("synthetic"), "cpu", 0, 300_000)
    candidate = BUILTINS["torch"].load(request_of(contract), "cpu")
    _, parent = _parents.PARENTS[operation].load()
    assert len(sets.weights) > 1 and sets.nbytes >= 300_000
    assert not torch.equal(sets.weights[0][0].float(), sets.weights[1][0].float())
    for packed, unpacked, weights in zip(sets.packed, sets.unpacked, sets.weights, strict=True):
        wanted = parent(*unpacked).float()
        assert (candidate(*packed)[:, : wanted.shape[1]] - wanted).norm() < 0.1 * wanted.norm()
        assert [each.dtype for each in weights] in ([torch.bfloat16], [torch.float8_e4m3fn, torch.float32])


@pytest.mark.parametrize("command", ["bench", "calibrate"])
@pytest.mark.parametrize("device", ["gfx950", "gfx942"])
def test_an_emulated_device_is_not_measured(tmp_path, command, device):
    done = kernelproof(command, "--device", device, "--bank", "synthetic", cwd=tmp_path)
    assert done.returncode == 2 and f"{device} is emulated" in done.stderr


def test_a_result_from_the_emulator_is_not_timed():
    result = SimpleNamespace(contract="c", kernel="k", verdict="pass", environment=None, ran_on="emulator")
    (found,) = compare(None, [result], None, None)
    assert "ran on the emulator" in found.reason and not found.microseconds


def test_one_pair_that_was_not_timed_is_a_lack_of_evidence():
    found = [Benchmark(contract, kernel, "pass", None) for contract in "ab" for kernel in "xy"]
    assert untimed(found) is None
    found[1].reason = "not checked in a graph"
    assert untimed(found) == "No evidence: a on y was not timed."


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


def test_bad_input_leaves_no_earlier_timings(tmp_path):
    (tmp_path / "out.json").write_text('{\n "format": 1,\n "notices": [],\n "results": []\n}')
    assert kernelproof("bench", "--device", "gfx950", "--json", "out.json", cwd=tmp_path).returncode == 2
    assert not (tmp_path / "out.json").exists()
