"""With no GPU, a kernel gets the verdict of its compiled code."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kernelproof._emulator import dispatch
from kernelproof._execution import user_kernels
from kernelproof._schema.load import load_contract
from support.running import checks, kernelproof, messages, read_strict_json, run_here

KERNELS = Path(__file__).with_name("triton_kernels.py")
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the default device is the GPU")


def judge(name, device="gfx950"):
    contract = load_contract(f"{KERNELS}:magnitude")
    contract = replace(contract, stated=contract.stated | {"sweep": False})
    return run_here(contract, user_kernels.load(f"{KERNELS}:{name}"), device=device)


@pytest.mark.parametrize(
    "name",
    [
        "python_not",
        "with_libdevice",
        "barrier",
        "good_configs",
        "pruned_config",
        "restored_in_tuning",
        "reads_its_config",
    ],
)
def test_a_sound_kernel_passes(name):
    result = judge(name)
    assert (result.verdict, result.ran_on, result.emulated) == ("pass", "emulator", "gfx950"), messages(
        result
    )


@pytest.mark.parametrize(
    ("name", "check", "words"),
    [
        ("python_and", "envelope", "outside the envelope"),
        ("behind_a_fallback", "envelope", "outside the envelope"),
        ("overread", "memory", f"read past the end of `x`: 2 bytes at offset 10 of its 10, at {KERNELS}:22"),
        ("race", "deterministic", "missing barrier"),
        ("bad_first_config", "envelope", "with _magnitude's config (BLOCK=128,"),
        ("bad_last_config", "envelope", "with _magnitude's config (BLOCK=128,"),
        ("spoilt_by_tuning", "envelope", "in the call in which it is autotuned"),
        ("returns_to_the_host", "device", "on cpu, not on gfx950"),
    ],
)
def test_a_faulty_kernel_fails_and_the_cause_is_named(name, check, words):
    result = judge(name)
    assert result.verdict == "fail" and check in checks(result) and words in messages(result)
    assert "BLOCK=256" not in messages(result) or "config" not in name


def test_a_kernel_that_never_ends_is_an_error(monkeypatch):
    monkeypatch.setattr(dispatch, "_WORK", 1 << 20)
    result = judge("endless", "cpu")
    assert (result.verdict, checks(result)) == ("error", {"hung"})


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("unknown", "the instruction v_lerp_u8"),
        ("hides_its_errors", "the instruction v_lerp_u8"),
        ("guess", "its verdict hangs on the rounding of v_rcp_f32"),
        ("torch_only", "it launched no machine code, so nothing ran on gfx950"),
    ],
)
def test_what_the_emulator_cannot_tell_is_no_pass(name, words):
    result = judge(name)
    assert result.verdict == "skipped" and words in result.unchecked


def test_a_kernel_that_fails_before_any_launch_is_not_said_to_have_run_on_hardware():
    result = run_here(load_contract(f"{KERNELS}:magnitude"), torch.neg, device="gfx950")
    assert (result.verdict, result.ran_on, result.place) == ("fail", "emulator", "emulated gfx950")


def test_a_kernel_that_launches_in_some_cases_only_is_partly_emulated():
    plain = user_kernels.load(f"{KERNELS}:plain")
    result = run_here(
        load_contract(f"{KERNELS}:magnitude"), plain, device="gfx950", case="bank-00-k256-seed0"
    )
    assert result.place == "emulated gfx950"
    contract = load_contract(f"{KERNELS}:magnitude")
    contract = replace(contract, stated=contract.stated | {"sweep": False})
    result = run_here(
        contract, lambda x: plain(x) if x.numel() == 5 else torch.where(x < 0, -x, x), device="gfx950"
    )
    assert (result.verdict, result.place) == ("pass", "partly emulated gfx950")
    assert 0 < result.passed_without_launch < len(result.cases)


def test_a_triton_kernel_under_torch_compile_is_a_skip(tmp_path):
    """In a process of its own, since torch.compile remembers whether there was a GPU when it first ran."""
    options = ["--device", "gfx950", "--bank", "synthetic", "--case", "bank-00-k256-seed0"]
    kernel = f"{KERNELS}:under_torch_compile"
    done = kernelproof("check", f"{KERNELS}:magnitude", "--kernel", kernel, *options, cwd=tmp_path)
    assert done.returncode == 3 and "a Triton kernel under torch.compile" in done.stdout, done.stdout


def test_a_guess_that_decides_nothing_is_listed():
    result = judge("harmless_guess")
    assert (result.verdict, result.unpinned) == ("pass", ["v_exp_f32"])


@without_a_gpu
@pytest.mark.parametrize(
    ("name", "device", "verdict", "ran_on"),
    [
        ("behind_a_fallback", None, "fail", "emulator"),
        ("broken_behind_a_fallback", None, "error", "hardware"),
        ("torch_only", None, "pass", "hardware"),
        ("hides_that_it_does_not_compile", None, "skipped", None),
        ("asked_on_import", None, "skipped", None),
        ("asked_on_import", "cpu", "pass", "hardware"),
        ("returns_to_the_host", None, "pass", "emulator"),
        ("behind_a_fallback", "cpu", "pass", "hardware"),
        ("python_and", "cpu", "fail", "emulator"),
    ],
)
def test_only_the_device_cpu_keeps_a_kernel_off_its_gpu_path(name, device, verdict, ran_on):
    result = judge(name, device)
    assert (result.verdict, result.ran_on) == (verdict, ran_on)


def test_a_worker_compiles_whatever_triton_interpret_says_and_reports_where_it_ran(tmp_path):
    options = ["--bank", "synthetic", "--case", "bank-00-k256-seed0", "--json", "out.json"]
    arguments = ["check", f"{KERNELS}:magnitude", "--kernel", f"{KERNELS}:python_and", *options]
    for device, architecture in ([], "gfx950"), (["--device", "gfx942"], "gfx942"):
        done = kernelproof(*arguments, *device, cwd=tmp_path, env=NO_GPU | {"TRITON_INTERPRET": "1"})
        (result,) = read_strict_json(tmp_path / "out.json")["results"]
        assert (done.returncode, result["ran_on"], result["emulated"]) == (1, "emulator", architecture)
        assert result["environment"]["architecture"] == architecture and "not on AMD hardware" in done.stdout
        assert ("--device" in result["cases"][0]["repeat"]) == bool(device)


@pytest.mark.parametrize(
    "body",
    [
        "def f(x):\n    assert x.device.type == 'cpu'\n    return decode(x)",
        "if torch.cuda.is_available():\n    import a_cuda_extension\nf = decode",
        "f = lambda x: torch.from_numpy(decode(x).numpy())",
        "f = torch.compile(decode, backend='eager')",
    ],
)
def test_a_kernel_for_the_cpu_still_passes_with_no_option(tmp_path, body):
    (tmp_path / "k.py").write_text(f"import torch\ndef decode(x):\n    return x.float()\n{body}\n")
    (tmp_path / "c.toml").write_text('extends = "e4m3_decode"\nshapes = [{ size = [9] }]\nsweep = false')
    options = ["--bank", "synthetic", "--cases", 1]
    done = kernelproof("check", "c.toml", "--kernel", "k.py:f", *options, cwd=tmp_path, env=NO_GPU)
    assert done.returncode == 0 and "emulat" not in done.stdout, done.stdout + done.stderr
    assert ("not on its GPU path" in done.stdout) == ("assert" in body or "extension" in body)


@pytest.mark.parametrize(
    ("body", "check"),
    [
        (
            "ZEROS = torch.empty(1 << 24, device='cuda')\nf = lambda x: x.float() - ZEROS[-1]",
            "byte_identical",
        ),
        (
            "from kernelproof import amd\n"
            "f = lambda x: amd.launch(b'', 0, 1, 1, []) if x.is_cuda else x.float()",
            "refused",
        ),
    ],
)
def test_neither_fresh_memory_nor_a_path_for_the_cpu_hides_a_fault(tmp_path, body, check):
    (tmp_path / "k.py").write_text(f"import torch\n{body}\n")
    options = ["--kernel", "k.py:f", "--bank", "synthetic", "--case", "bank-01-size37x203-seed0"]
    done = kernelproof("check", "e4m3_decode", *options, cwd=tmp_path, env=NO_GPU)
    assert done.returncode == 1 and f"{check}: " in done.stdout, done.stdout + done.stderr
