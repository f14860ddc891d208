"""AITER's real Triton kernels, in the interpreter."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest

from kernelproof._results.model import Finding
from kernelproof._running import runner as running
from kernelproof._running.selection import select
from kernelproof._schema.known_failures import mark_known, recorded_failures
from kernelproof._schema.load import load_contract
from kernelproof.kernels._aiter import package
from kernelproof.kernels._registry import Unavailable

ZERO_ROWS = "probe-zero-rows-n11-k515-seed0"


@pytest.fixture(scope="module", autouse=True)
def the_release_on_record():
    try:
        version = package._version(package.locate())
    except Unavailable as reason:
        pytest.skip(str(reason))
    if version != "0.1.7.post2.dev18":
        pytest.skip(f"the defects are on record for another AITER than {version}")


@pytest.fixture(scope="module")
def runner():
    with running.Runner(running.Options("synthetic", "cpu", cases=1, known_failures=False)) as runner:
        yield runner


@pytest.fixture(scope="module")
def quantizer_result(runner):
    return runner.run(load_contract("prepack_row_aiter"), ["aiter-triton"])[0]


def failed(result):
    return [case for case in result.cases if case.findings]


def test_the_shipped_k_tile_is_found_on_ordinary_cases(runner):
    contract = load_contract("gemm_group64_fnuz")
    capped, shipped = runner.run(contract, ["aiter-triton", "aiter-triton-k128"])
    assert (capped.verdict, capped.ran_on, shipped.verdict) == ("pass", "interpreter", "fail")
    assert shipped.worst("implementation")["rrmse"].value > 0.1
    assert mark_known(shipped, contract.lineage, recorded_failures()) == []
    assert shipped.known


def test_the_zero_row_is_the_quantizers_one_failure(quantizer_result):
    ids = [case.id for case in failed(quantizer_result)]
    assert ZERO_ROWS in ids and all(each.startswith("probe-zero-rows-") for each in ids)
    assert "is nan" in failed(quantizer_result)[0].findings[0].message


@pytest.mark.parametrize("change", [None, "version", "finding", "case", "kernel"])
def test_only_the_failure_on_record_is_excused(quantizer_result, change):
    result = deepcopy(quantizer_result)
    match change:
        case "version":
            result.environment.versions["aiter"] = "0.2.0"
        case "finding":
            failed(result)[0].findings.append(Finding("memory", "wrote outside `weight`"))
        case "case":
            failed(result)[0].id = ZERO_ROWS.replace("zero-rows", "ties")
        case "kernel":
            result.kernel = "triton"
    mark_known(result, ("prepack_row_aiter", "prepack_row"), recorded_failures())
    assert result.verdict == "fail"
    assert select([], []).status([result])[0] == (1 if change else 0)


def test_a_known_failure_that_passes_is_reported(runner, monkeypatch):
    entry = next(each for each in recorded_failures() if each.contracts == ["prepack_row_aiter"])
    mended = entry.model_copy(update={"cases": ["probe-ties-*"], "reason": "ties go astray"})
    monkeypatch.setattr(running, "recorded_failures", lambda: [entry, mended])
    monkeypatch.setattr(runner, "options", replace(runner.options, known_failures=True))
    runner.run(load_contract("prepack_row_aiter"), ["aiter-triton"])
    assert runner.notices == [
        "A known failure of aiter-triton now passes on prepack_row_aiter: ties go astray"
    ]


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--no-known-failures"], 1)])
def test_exit_status(python, tmp_path, flags, status):
    command = f"-m kernelproof check prepack_row_aiter --kernel aiter-triton --case {ZERO_ROWS}"
    done = python(
        *command.split(), "--bank", "synthetic", "--device", "cpu", "--json", tmp_path / "r", *flags
    )
    (result,) = json.loads((tmp_path / "r").read_text())["results"]
    assert (done.returncode, result["verdict"], result["known"]) == (status, "fail", not flags)
    assert result["environment"]["versions"]["aiter_path"] == str(package.locate())


def test_the_reproducers_give_the_output_shown(python):
    done = python(Path(__file__).with_name("reproduce.py"))
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "probes"),
    [
        ("quantize_token_aiter_fnuz", ["zeros", "all-zeros"]),
        ("quantize_tensor_aiter_fnuz", ["all-zeros"]),
        ("quantize_group128_aiter_fnuz", []),
    ],
)
def test_the_activation_quantizers_fail_on_zeros_alone(runner, name, probes):
    contract = replace(load_contract(name), brief=True)
    (result,) = runner.run(contract, ["aiter-triton"])
    assert [case.id for case in failed(result)] == [f"probe-{probe}-m7-k515-seed0" for probe in probes]
    assert mark_known(result, contract.lineage, recorded_failures()) == []
    assert result.status == ("known" if probes else "pass")
