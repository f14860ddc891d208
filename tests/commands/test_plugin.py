"""The pytest plugin, in a project of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.running import ROOT, read_strict_json, small_contract

FILE = Path(__file__).with_name("kernels_to_check.py")


@pytest.fixture
def run(tmp_path):
    shutil.copytree(ROOT / "tests" / "contracts", tmp_path, dirs_exist_ok=True)
    contract = small_contract(tmp_path, "gemm_row")

    def run(marker, *kernels, more=()):
        command = [sys.executable, "-m", "pytest", "-p", "kernelproof.pytest_plugin", "-v", "-m", marker]
        command += [f"--contract={contract}", "--bank=synthetic", "--device=cpu", "--cases=2", *more]
        command += [f"--kernel={FILE}:{kernel}" for kernel in kernels]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_one_test_for_each_contract_and_kernel_then_one_table(run, tmp_path):
    done = run("contract", "sound", "truncates", more=["--contract-json=out.json"])
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout
    assert "repeat: kernelproof check" in done.stdout and done.stdout.count("ran on") == 1
    assert [each["verdict"] for each in read_strict_json(tmp_path / "out.json")["results"]] == [
        "pass",
        "fail",
    ]


@pytest.mark.parametrize("kernels", [["wants_a_gpu"], ["wants_a_gpu", "sound"]])
def test_a_run_that_checks_nothing_of_a_named_kernel_is_not_green(run, kernels):
    done = run("contract", *kernels)
    assert done.returncode == 3 and "No evidence" in done.stdout and "1 skipped" in done.stdout


@pytest.mark.parametrize("option", ["--bank=./missing", "--contract=gem_row", "--kernel=missing.py:f"])
def test_bad_input_is_exit_2(run, option):
    done = run("contract", "sound", more=[option])
    assert done.returncode == 2 and option.split("=")[1] in done.stdout + done.stderr


def test_the_mutation_marker(run):
    done = run("mutation")
    assert done.returncode == 0 and "1 passed" in done.stdout and "by envelope on" in done.stdout
