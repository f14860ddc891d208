"""`kernelproof check`, as a user runs it."""

import re
import shlex
from pathlib import Path

import pytest

from support.running import kernelproof, read_strict_json, small_contract

FILE = Path(__file__).with_name("kernels_to_check.py")


def check(folder, *kernels, more=()):
    names = [
        word
        for kernel in kernels
        for word in ("--kernel", kernel if kernel == "torch" else f"{FILE}:{kernel}")
    ]
    common = ["--bank", "synthetic", "--device", "cpu", "--cases", 2, "--json", "out.json"]
    done = kernelproof("check", small_contract(folder, "gemm_row"), *names, *common, *more, cwd=folder)
    return done, {
        each["kernel"].rpartition(":")[2]: each for each in read_strict_json(folder / "out.json")["results"]
    }


def test_a_crash_or_a_hang_is_an_error_with_its_case_and_the_others_go_on(tmp_path):
    done, results = check(tmp_path, "segfaults_once", "exits", "hangs", "sound", more=["--timeout", 10])
    assert done.returncode == 1 and "chatter" not in done.stdout
    assert [each["verdict"] for each in results.values()] == ["error", "error", "error", "pass"]
    (crashed,) = [case for case in results["segfaults_once"]["cases"] if case["verdict"] != "pass"]
    assert "zero-input" in crashed["id"] and "signal 11" in crashed["findings"][0]["message"]
    assert [case["verdict"] for case in results["exits"]["cases"][:4]] == ["error"] * 3 + ["skipped"]
    assert results["hangs"]["cases"][0]["findings"][0]["check"] == "hung"


def test_a_failure_says_what_is_wrong_and_its_command_repeats_it(tmp_path):
    done, results = check(tmp_path, "truncates", "torch", more=["--seed", 4])
    assert done.returncode == 1 and results["torch"]["verdict"] == "pass"
    assert re.search(r"RRMSE is [\d.]+, the limit is 0.0005", done.stdout)
    assert re.search(r"worst: result\[\d+, \d+\] is .* should be", done.stdout)
    assert "matches: `kp.bf16(kp.dot(x, weight))` truncates instead of rounding" in done.stdout
    failed = results["truncates"]["cases"][1]
    assert failed["envelope"]["outside"] > 0 and 0.9 < failed["envelope"]["pinned"] <= 1
    again = kernelproof(*shlex.split(failed["repeat"])[1:], "--json", "again.json", cwd=tmp_path)
    assert again.returncode == 1 and read_strict_json(tmp_path / "again.json")["results"][0]["cases"] == [
        failed
    ]


def test_a_named_kernel_that_ran_nothing_is_no_evidence_and_its_message_stays_text(tmp_path):
    done, results = check(tmp_path, "wants_a_gpu", "torch")
    assert (done.returncode, results["wants_a_gpu"]["verdict"]) == (3, "skipped")
    assert r"[bold]no[/] \x1b[2J" in done.stdout and "\x1b" not in done.stdout


def test_without_a_gpu_triton_is_emulated_on_small_shapes_and_says_so(tmp_path):
    pytest.importorskip("triton")
    options = [
        "--kernel",
        "triton",
        "--bank",
        "synthetic",
        "--device",
        "cpu",
        "--cases",
        1,
        "--json",
        "out.json",
    ]
    done = kernelproof("check", "mla_gate", *options, cwd=tmp_path)
    (result,) = read_strict_json(tmp_path / "out.json")["results"]
    assert (done.returncode, result["ran_on"]) == (0, "emulator") and "emulated gfx950" in done.stdout
    first, *others = result["cases"]
    assert "n1536" in first["id"] and first["verdict"] == "pass"
    assert all(case["waived"] == ("n1536" in case["id"]) for case in others)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gem_row"], "did you mean gemm_row"),
        (["missing.toml"], "does not exist"),
        (["gemm_row", "--kernel", "tritn"], "did you mean triton"),
        (["gemm_row", "--kernel", "missing.py:f"], "missing.py does not exist"),
        (["gemm_row", "--kernel", f"{FILE}:sond"], "did you mean sound"),
        (["gemm_row", "--kernel", "no_such_module:f"], "ModuleNotFoundError"),
        (["--kernel", f"{FILE}:sound"], "name the contract"),
        (["gemm_row", "--kernel", "torch", "--device", "cuda:99"], "cuda:99"),
        (["gemm_row", "--json", "missing/out.json"], "does not exist"),
        (["gemm_row", "--cases", "-1"], "--cases"),
        (["gemm_row", "--case", "bank-00"], "no case"),
    ],
)
def test_bad_input_is_one_message_and_exit_2(tmp_path, arguments, cause):
    done = kernelproof("check", *arguments, "--bank", "synthetic", cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


def test_list_shows_contracts_and_kernels(tmp_path):
    assert {"kda_input", "kv_read", "torch", "triton"} <= set(
        kernelproof("list", cwd=tmp_path).stdout.split()
    )
