"""AITER's real Triton kernels, as machine code in the emulator."""

import json
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest

from kernelproof._execution.backends import in_processes
from kernelproof._model.result import Finding
from kernelproof._running.cases import plan
from kernelproof._running.notices import notices_of
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._schema.known_failures import mark_known, recorded_failures
from kernelproof._schema.load import load_contract
from support.running import failing_cases

pytestmark = pytest.mark.usefixtures("aiter")
ZEROS = "probe-all-zeros-m7-k515-seed0"


def run(name, kernel, case):
    options = Options("synthetic", "cpu", case=case, known_failures=False)
    with Runner(options, in_processes) as runner:
        return runner.run(load_contract(name), kernel)


def test_the_shipped_k_tile_is_found_on_an_ordinary_case():
    contract = load_contract("gemm_group64_fnuz")
    case = next(each.id for each in plan(contract, 1, 0) if each.stand_in)
    capped, shipped = run(contract.name, ["aiter-triton", "aiter-triton-k128"], case)
    assert (capped.verdict, capped.ran_on, shipped.verdict) == ("pass", "emulator", "fail")
    assert capped.environment.architecture == "gfx942"
    assert shipped.worst("implementation")["rrmse"].value > 0.1
    mark_known(shipped, contract, recorded_failures())
    assert shipped.known


@pytest.fixture(scope="module")
def zeros():
    return run("quantize_token_aiter", ["aiter-triton"], ZEROS)[0]


@pytest.mark.parametrize(
    ("change", "known"),
    [(None, True), ("version", True), ("finding", False), ("symptom", False), ("kernel", False)],
)
def test_a_failure_is_known_by_what_fails_and_not_by_its_version(zeros, change, known):
    result = deepcopy(zeros)
    findings = result.cases[0].findings
    match change:
        case "version":
            result.environment.versions["aiter"] = "0.2.0"
        case "finding":
            findings.append(Finding("memory", "wrote outside `x`"))
        case "symptom":
            findings[0].symptoms.append("codes: number for zero")
        case "kernel":
            result.kernel = "triton"
    mark_known(result, load_contract("quantize_token_aiter"), recorded_failures())
    assert (result.verdict, result.known) == ("fail", known)


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--no-known-failures"], 1)])
def test_exit_status(aiter, python, tmp_path, flags, status):
    command = f"-m kernelproof check quantize_token_aiter --kernel aiter-triton --case {ZEROS}"
    done = python(
        *command.split(), "--bank", "synthetic", "--device", "gfx950", "--json", tmp_path / "r", *flags
    )
    (result,) = json.loads((tmp_path / "r").read_text())["results"]
    assert (done.returncode, result["verdict"], result["known"]) == (status, "fail", not flags)
    assert result["environment"]["versions"]["aiter_path"] == str(aiter)


def test_the_reproducers_give_the_output_shown(python, clang):
    done = python(Path(__file__).with_name("reproduce.py"))
    assert done.returncode == 0, done.stdout + done.stderr


def test_one_process_runs_each_architecture_with_its_own_fp8_type(machine):
    for name, fp8 in (("", "e4m3fn"), ("_fnuz", "e4m3fnuz"), ("", "e4m3fn")):
        assert not failing_cases(f"quantize_group128_aiter{name}", "aiter-triton", "probe-ties-m7-*")
        assert str(sys.modules["aiter.ops.triton.fused_fp8_quant"].fp8_dtype) == f"torch.float8_{fp8}"


def test_the_key_path_of_the_cache_write_is_judged(aiter, machine):
    machine.copy_aiter(aiter, "aiter/ops/triton")
    file = "aiter/ops/triton/_triton_kernels/fused_kv_cache.py"
    machine.edit(
        file, "k_pe = k_pe * k_scale_rcprl", "k_pe = k_pe * k_scale_rcprl * 1.01"
    )  # over a step of bfloat16
    assert failing_cases("kv_store_aiter", "aiter-triton", "probe-ties-tokens3-*")


def test_a_rotation_by_zero_is_no_fault():
    assert not failing_cases("kv_store_aiter", "aiter-triton", "probe-specials-and-more-tokens5-*")


def test_a_read_past_the_scales_is_known_and_few_cases_do_not_call_it_mended():
    (result,) = run("gemm_w8a8", ["aiter-triton"], "probe-integers-m1-k320-n272-seed0")
    contract = load_contract("gemm_w8a8")
    assert not notices_of(contract, result, Options()) and result.known
    result.cases[0] = replace(result.cases[0], verdict="pass", findings=[], known=False)
    assert "now passes" in notices_of(contract, result, Options())[0]
    (notice,) = notices_of(replace(contract, unasked=True), result, Options())
    assert "a few cases at one shape" in notice
