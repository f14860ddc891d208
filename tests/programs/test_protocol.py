"""A program as a kernel: every operation, every way to go wrong, and what is left behind."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kernelproof._execution.backends import in_processes
from kernelproof._running.cases import plan
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._schema.load import load_contract
from support.running import SMALL_SHAPES, checks, messages, small_contract

PROGRAM = Path(__file__).with_name("oracle_program.py")


@pytest.fixture(autouse=True)
def leaves_no_file(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary files").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield
    assert wait_for(lambda: not list(folder.iterdir()))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def program(*arguments):
    return shlex.join([sys.executable, str(PROGRAM), *map(str, arguments)])


def run(folder, kernel, parent="gemm_row", kind="probe", keys="", **options):
    """On the first case of one kind."""
    contract = load_contract(small_contract(folder, parent, keys))
    case = next(case for case in plan(contract, 1, 0) if case.kind == kind)
    with Runner(Options("synthetic", case=case.id, **options), in_processes) as runner:
        (result,) = runner.run(contract, [kernel])
    return result


def alive(record):
    return [pid for pid in json.loads(record.read_text()) if Path(f"/proc/{pid}").exists()]


@pytest.mark.parametrize("parent", SMALL_SHAPES)
def test_a_sound_program_passes_every_operation(tmp_path, parent):
    result = run(tmp_path, program(), parent, "bank")
    assert result.verdict == "pass", messages(result)


@pytest.mark.parametrize("parent", ["e4m3_encode", "kv_store"])
def test_fnuz_is_named_by_its_dtype_and_by_the_format(tmp_path, parent):
    result = run(tmp_path, program(), parent, keys='format = "e4m3fnuz"')
    assert result.verdict == "pass", messages(result)


@pytest.mark.parametrize(
    ("fault", "parent", "verdict", "check", "words"),
    [
        ("exits", "gemm_row", "error", "raised", "out of widgets"),
        ("segfaults", "gemm_row", "error", "crashed", "signal 11"),
        ("writes-nothing", "gemm_row", "error", "crashed", "wrote no output file"),
        ("writes-a-pipe", "gemm_row", "error", "crashed", "wrote no output file"),
        ("truncates", "gemm_row", "error", "crashed", "file not fully covered"),
        ("refuses", "gemm_row", "fail", "refused", "nothing doing with in.safetensors"),
        ("flattens", "gemm_row", "fail", "shape", "should be [3, 131]"),
        ("widens", "gemm_row", "fail", "dtype", "should be bfloat16"),
        ("misnames", "gemm_row", "fail", "type", "holds result, and should hold out0"),
        ("drops-a-cache", "kv_store", "fail", "type", "should hold k_cache, v_cache"),
        ("changes-an-input", "kv_store", "fail", "memory", "changed the input `k`"),
    ],
)
def test_each_fault_has_its_verdict(tmp_path, fault, parent, verdict, check, words):
    result = run(tmp_path, program(fault), parent)
    assert (result.verdict, checks(result)) == (verdict, {check})
    assert words in messages(result) and len(messages(result)) < 2100


@pytest.mark.parametrize(
    ("fault", "parent", "check"),
    [
        ("caches", "gemm_row", "envelope"),
        ("writes-once", "gemm_row", "crashed"),
        ("varies", "kda_input", "deterministic"),
    ],
)
def test_a_stale_or_changing_output_does_not_pass(tmp_path, fault, parent, check):
    assert check in checks(run(tmp_path, program(fault, tmp_path / "memory"), parent, "state"))


@pytest.mark.parametrize("kind", ["state", "views"])
def test_what_cannot_be_checked_is_said(tmp_path, kind):
    (case,) = run(tmp_path, program(), kind=kind).cases
    assert not case.findings and case.notes[0].startswith("not checked") and "views" in case.notes[0]


def test_a_required_refusal_must_name_its_cause(tmp_path):
    assert run(tmp_path, program(), "kv_store", "refusal").verdict == "pass"
    assert checks(run(tmp_path, program("refuses"), "kv_store", "refusal")) == {"refuses"}


def test_a_program_that_cannot_run_here_is_skipped(tmp_path):
    result = run(tmp_path, program("has-no-gpu"))
    assert result.verdict == "skipped" and "nothing doing" in result.reason


def test_a_file_that_the_system_cannot_run_is_an_error(tmp_path):
    (path := tmp_path / "text").write_text("exit 0")
    path.chmod(0o755)
    result = run(tmp_path, str(path))
    assert result.verdict == "error" and "cannot be started" in messages(result)


def test_children_end_with_the_call(tmp_path):
    assert run(tmp_path, program("leaves-children", tmp_path / "pids")).verdict == "pass"
    assert not alive(tmp_path / "pids")


def test_a_hang_is_an_error_and_is_ended(tmp_path):
    result = run(tmp_path, program("hangs", tmp_path / "pids"), timeout=8)
    assert (result.verdict, checks(result)) == ("error", {"hung"}) and not alive(tmp_path / "pids")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_runner(tmp_path, ending):
    pids = tmp_path / "pids"
    command = [sys.executable, "-m", "kernelproof", "check", small_contract(tmp_path, "gemm_row")]
    command += ["--bank", "synthetic", "--kernel", program("hangs", pids)]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as runner:
        started = wait_for(pids.exists) and alive(pids) and os.listdir(os.environ["TMPDIR"])
        runner.send_signal(ending)
    assert started and wait_for(lambda: not alive(pids))


def test_no_shell_reads_the_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(tmp_path, program() + " ; touch made $(touch made) > made").verdict == "pass"
    assert not (tmp_path / "made").exists()


def test_a_layout_that_is_required_of_a_program_is_left_unchecked(tmp_path):
    assert run(tmp_path, program(), kind="views").verdict == "pass"
    result = run(tmp_path, program(), kind="views", keys='layouts = ["padded"]')
    assert result.verdict == "skipped" and "`layouts` was not checked" in result.unchecked
