"""Campaigns whose kernels run as AMD machine code on the CPU."""

import json
from dataclasses import replace
from importlib.util import find_spec

import pytest

from kernelproof._cli import app
from support.campaigns import results
from support.reports import MACHINE, Case, Outcome, all_formats, changes, night
from support.running import kernelproof, small_contract

ON_CPU = replace(MACHINE, device="cpu", device_name="x86_64 CPU", architecture=None)
ON_GPU = replace(MACHINE, device_name="MI355X", architecture="gfx950")
NAMED = replace(ON_CPU, device="gfx950").emulating("gfx950")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


def run(folder, *options):
    (folder / "e.toml").write_text('kernels = ["triton"]\nbanks = ["synthetic"]\n[budget]\ncases = 1\n')
    done = kernelproof("campaign", "e.toml", "--store", "s.db", *options, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@needs_triton
@pytest.mark.parametrize("more", [(), ("--ray", "local")] if find_spec("ray") else [()])
def test_a_campaign_runs_on_an_emulated_gpu(tmp_path, more):
    contract = small_contract(tmp_path, "e4m3_decode")
    assert "emulated gfx950" in run(tmp_path, "--contract", contract, "--device", "gfx950", *more).stdout
    (result,) = json.loads(all_formats(tmp_path / "s.db")[1]["json"])["results"]
    assert (result["verdict"], result["ran_on"], result["emulated"]) == ("pass", "emulator", "gfx950")


@needs_triton
def test_with_no_gpu_every_night_runs_each_shape_once_beside_its_stand_ins(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    stand_ins = "interpreter_shapes = [{ size = [2, 8] }]\n"
    contract = small_contract(tmp_path, "e4m3_decode", stand_ins, "{ size = [1025, 1024] }")
    words = f"campaign nightly --store {tmp_path}/s.db --contract {contract} --kernel triton --bank synthetic"
    for _ in "ab":
        assert not app([*words.split(), "--cases", "1"], standalone_mode=False)
        (case,) = [c for c in results(tmp_path / "s.db")[0].cases if c.source != "probe" and "1025" in c.id]
        assert (case.verdict, case.emulated) == ("pass", "gfx950")
    assert "--device gfx950" in case.repeat


def test_every_format_says_what_was_emulated_and_what_was_guessed(tmp_path):
    cases = [Case(0, emulated="gfx942", unpinned=["v_exp_f32"]), Case("refusal")]
    night(tmp_path / "s.db", "1", Outcome(cases), machine=ON_CPU)
    formats = all_formats(tmp_path / "s.db")[1]
    assert all("v_exp_f32" in text and "emulated" in text and "gfx942" in text for text in formats.values())
    assert "| emulated gfx942 |" in formats["markdown"] and "passed, emulated gfx942" in formats["html"]
    assert json.loads(formats["json"])["results"][0]["environment"]["architecture"] == "gfx942"


def test_a_stored_case_of_the_interpreter_is_not_shown_as_hardware(tmp_path):
    night(tmp_path / "s.db", "1", Outcome([Case(0, interpreted=True)]), machine=ON_CPU)
    formats = all_formats(tmp_path / "s.db")[1]
    assert json.loads(formats["json"])["results"][0]["ran_on"] == "interpreter"
    assert "| interpreter |" in formats["markdown"]


EMULATED = {"emulated": "gfx950"}


@pytest.mark.parametrize(
    ("failed", "passed", "settles"),
    [
        ((ON_GPU, None, {}), (NAMED, "gfx950", EMULATED), False),
        ((ON_GPU, None, {}), (ON_CPU, None, EMULATED), False),
        ((NAMED, "gfx950", EMULATED), (ON_GPU, None, {}), False),  # hardware hides a stray read
        ((ON_CPU, None, {"emulated": "gfx942"}), (NAMED, "gfx950", EMULATED), False),
        ((ON_CPU, None, EMULATED), (ON_CPU, "cpu", {}), False),  # the wrapper took its CPU path
        ((ON_CPU, None, EMULATED), (NAMED, "gfx950", EMULATED), True),
        ((ON_CPU, None, EMULATED), (ON_CPU, None, {}), True),  # it now refuses, before any launch
        ((ON_CPU, None, {}), (ON_CPU, "auto", EMULATED), True),
        ((ON_CPU, None, {"interpreted": True}), (ON_GPU, None, {}), True),
    ],
)
def test_only_a_pass_on_the_same_kind_of_device_settles_a_failure(tmp_path, failed, passed, settles):
    for verdict, (machine, device, fields) in (("fail", failed), ("pass", passed)):
        outcome = Outcome([Case(0, verdict, **fields)])
        night(tmp_path / "s.db", verdict, outcome, machine=machine, settings={"device": device})
    assert all_formats(tmp_path / "s.db")[0] == (0 if settles else 3)
    assert changes(tmp_path / "s.db")[0][0] == ("fixed" if settles else "not-retried")
