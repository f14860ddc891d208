"""The catalogue at small shapes. `pytest -m mutation` runs it at the contracts' own."""

import pytest
import torch

from kernelproof._mutation import catalogue, summary
from kernelproof._running.options import Options
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _torch
from kernelproof.kernels._mutants.mutant import Mutant
from kernelproof.operations import OPERATIONS
from support.running import kernelproof, read_strict_json, run_here, small_contract

SHAPES = {
    "kv_read": ", ".join(
        "{ lengths = [1, 20, 270], queries = [1, 20, 2], heads = 4, kv_heads = 2, head_size = 32, "
        f'block_size = 16, dtype = "{dtype}" }}'
        for dtype in ("f32", "bf16")
    )
}


def mutate(contract):
    return catalogue.mutate(load_contract(contract), open_bank("synthetic"), Options())


@pytest.mark.parametrize("name", OPERATIONS)
def test_every_mutant_is_caught_and_no_sound_variant_failed(tmp_path, name):
    report = mutate(contract := small_contract(tmp_path, name, shapes=SHAPES.get(name)))
    assert list(summary.problems(report)) == []
    by_thresholds = sum(each.by_thresholds for each in report.mutants)
    assert by_thresholds < len(report.mutants)
    assert by_thresholds or "implementation" not in load_contract(contract).stated


def bf16_scale(x):
    amax = x.float().abs().amax(1)
    scale = torch.where(amax > 0, amax / 448, 1).bfloat16().float()
    scale = scale.where(scale >= 2.0**-126, 2.0**-126)
    return (x.float() / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def bf16_weights(*operands):
    weights, ids = _torch.moe_routing(*operands)
    return weights.bfloat16().float(), ids


@pytest.mark.parametrize(("name", "kernel"), [("quantize_token", bf16_scale), ("moe_routing", bf16_weights)])
def test_a_value_that_is_only_stored_has_one_mutant_for_bf16_so_that_it_can_be_named(tmp_path, name, kernel):
    assert (run_here(small_contract(tmp_path, name), kernel).diagnosis or "").endswith("is rounded to bf16")


def test_a_factor_of_one_plus_a_term_is_left_out_by_one_mutant():
    names = [each.name for each in catalogue.mutants_of(load_contract("moe_mxfp4_gpt_oss"), "cpu")]
    assert len([name for name in names if name.endswith("leaves out `up + 1`")]) == 1
    assert [name for name in names if name.startswith("`up + 1` leaves out")] == ["`up + 1` leaves out `1`"]


def test_a_contract_that_asks_for_work_in_place_has_a_mutant_for_it(tmp_path):
    report = mutate(small_contract(tmp_path, "mla_gate", 'out_may_be = "attention"'))
    assert list(summary.problems(report)) == []
    assert "`out` is cleared before the inputs are read" in [each.name for each in report.mutants]


def test_a_survivor_a_mutant_that_only_raises_and_a_false_alarm_each_fail(tmp_path, monkeypatch):
    def refuses(*arguments):
        raise ValueError("no")

    variants = [
        Mutant("scale", "harmless", _torch.gemm_row),
        Mutant("scale", "raises", lambda *arguments: 1 / 0),
        Mutant("scale", "refuses", refuses),
        Mutant("sound", "wrong", lambda *arguments: torch.neg(_torch.gemm_row(*arguments))),
    ]
    monkeypatch.setattr(catalogue, "mutants_of", lambda contract, device: variants)
    report = mutate(small_contract(tmp_path, "gemm_row"))
    assert [each.outcome for each in report.problems] == ["survived", "raised", "raised", "false-alarm"]


def test_a_users_threshold_that_cannot_fail_is_exposed(tmp_path):
    contract = small_contract(tmp_path, "gemm_row", "[implementation]\nmax_rrmse = 5.0\natol = 1e6")
    done = kernelproof("mutate", contract, "--bank", "synthetic", "--json", "out.json", cwd=tmp_path)
    assert done.returncode == 1 and "CANNOT FAIL  implementation.max_rrmse" in done.stdout
    (result,) = read_strict_json(tmp_path / "out.json")["results"]
    assert result["idle_thresholds"] == ["implementation.max_rrmse", "implementation.atol"]


def test_a_loose_distance_in_codes_lets_mutants_survive(tmp_path):
    keys = "[implementation]\nbyte_identical = false\nmax_code_distance = 1"
    report = mutate(small_contract(tmp_path, "e4m3_encode", keys))
    assert "`kp.fp8(x)` truncates instead of rounding" in summary.as_data(report)["survivors"]
