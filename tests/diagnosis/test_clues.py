"""What is said of a failure that no mutant explains, and that nothing is made up."""

import numpy as np
import pytest
import torch
from diagnosis.faults import gemms  # noqa: F401
from diagnosis.faults.norms import rms_norm
from diagnosis.reported_faults import FAULTS, randn

from kernelproof._diagnosis.appearance import appearance
from kernelproof._diagnosis.judged_output import JudgedOutput
from kernelproof._diagnosis.shared_operands import shared_operands
from kernelproof._model.result import CaseResult, Finding, Result
from kernelproof._results.clues import clues
from kernelproof._running.diagnosis import UNDIAGNOSED
from kernelproof.kernels import _torch as sound
from kernelproof.operations._operation import Expected
from kernelproof.testing import assert_matches
from support.running import run_here, small_contract

RIGHT = np.random.default_rng(0).normal(size=(40, 24)).astype(np.float32)


def test_the_place_of_the_wrong_elements_is_given(tmp_path):
    assert (
        "by column, the last in each tile of 4"
        in clues(FAULTS["dead_columns"].result(tmp_path))["wrong elements"]
    )


@pytest.mark.parametrize("size", [0.01, 0.3])
def test_errors_that_no_change_gives_are_not_named(size):
    def kernel(x, weight):
        y = rms_norm(x.float(), weight)
        return (y * (1 + size * torch.randn(y.shape, generator=torch.Generator().manual_seed(1)))).bfloat16()

    with pytest.raises(AssertionError) as failure:
        assert_matches(kernel, rms_norm, (randn(6, 80), randn(80)))
    assert "likely fault" not in str(failure.value) and "matches" not in str(failure.value)


def test_a_dropped_tail_is_told_by_its_sizes_and_its_nearest_pass(tmp_path):
    def kernel(x, weight, scale):
        whole = x.shape[1] // 8 * 8
        return sound.gemm_row(x * (torch.arange(x.shape[1]) < whole), weight, scale)

    shapes = ", ".join(f"{{ m = 3, n = 20, k = {k} }}" for k in (33, 32, 65, 88, 104, 94, 115))
    found = clues(run_here(small_contract(tmp_path, "gemm_row", shapes=shapes), kernel, cases=7))
    assert found["likely fault"].startswith(
        "`kp.dot(x, weight)` drops the terms past the last full tile of 8"
    )
    assert "k is no multiple of 4 or 8" in found["failed cases"]
    assert found["nearest pass"].endswith("in k 32 for 33")


def test_a_case_that_fails_on_views_alone_differs_in_layout(tmp_path):
    def kernel(codes):
        return codes.as_strided(codes.shape, codes.contiguous().stride()).float()

    found = clues(run_here(small_contract(tmp_path, "e4m3_decode"), kernel))
    assert found["nearest pass"].endswith("in the layout of its operands")


def test_a_wrong_scale_is_named_though_its_last_bit_is_not_the_mutants(tmp_path):
    def kernel(x):  # on a GPU, torch divides by a number in this way
        amax = x.float().abs().amax(dim=1)
        scale = torch.where(amax > 0, amax * (1 / 240), 1.0)
        return (x.float() / scale[:, None]).clamp(-240, 240).to(torch.float8_e4m3fnuz), scale

    contract = small_contract(tmp_path, "quantize_token_fnuz224", shapes="{ m = 33, k = 515 }")
    assert run_here(contract, kernel).diagnosis == "takes 240 for the largest code, not 224"


def test_a_floor_and_a_narrow_running_sum_are_named():
    def in_bf16(x, weight):
        total = torch.zeros(len(x), len(weight), dtype=x.dtype)
        for a, b in zip(x.float().split(64, 1), weight.float().split(64, 1), strict=True):
            total = (total + a @ b.T).to(x.dtype)
        return total

    def scaled(x, floor=0.0):
        amax = x.abs().amax(-1, keepdim=True)
        return x / (amax.clamp(min=floor) if floor else amax)

    with pytest.raises(AssertionError, match="running sum to bf16 between tiles of 64"):
        assert_matches(
            in_bf16, lambda x, w: (x.float() @ w.float().T).bfloat16(), (randn(8, 200), randn(24, 200))
        )
    with pytest.raises(AssertionError, match=r"is raised to at least 0\.0001"):
        assert_matches(lambda x: scaled(x, 1e-4), scaled, (torch.randn(8, 32),))


def test_a_misread_index_is_named():
    def reference(table, scale, ids):
        return table[ids] * scale[ids, None]

    example = randn(50, 8), randn(50), torch.arange(24) * 7 % 40
    with pytest.raises(AssertionError, match="`ids` is one too high"):
        assert_matches(lambda table, scale, ids: reference(table, scale, ids + 1), reference, example)


def test_a_passing_run_is_not_diagnosed_and_a_broken_diagnosis_leaves_the_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelproof._running.diagnosis._judged", lambda *_: 1 / 0)
    contract = small_contract(tmp_path, "gemm_row")
    passed, failed = (run_here(contract, lambda *x, by=by: sound.gemm_row(*x) * by) for by in (1, 3))
    assert (passed.verdict, clues(passed), [case.notes for case in passed.cases if case.clues]) == (
        "pass",
        {},
        [],
    )
    assert not any(UNDIAGNOSED in note for case in passed.cases for note in case.notes)
    assert failed.verdict == "fail" and "ZeroDivisionError" in failed.cases[0].notes[-1]


def output(got):
    got = got.astype(np.float32)
    return JudgedOutput(Expected("y", ("row", "column"), RIGHT), got, got != RIGHT)


@pytest.mark.parametrize(
    ("got", "words"),
    [
        (RIGHT * 0, "are zero"),
        (-RIGHT, "have the wrong sign"),
        (RIGHT * 0.8, "are 0.8 times the right values"),
        (RIGHT + 3, "are the right values plus 3"),
        (RIGHT * np.arange(2, 42)[:, None], "are the right values times a factor for each row"),
        (RIGHT + np.arange(1, 25), "are the right values plus a term for each column"),
        (np.roll(RIGHT, -1, 1), "hold the right values of the column 1 later"),
        (RIGHT.T.reshape(RIGHT.shape), "are the right values in column-major order"),
        (RIGHT[::-1], "are the right values in another order"),
        (RIGHT.clip(-1, 1), "are all ±1"),
        (np.nextafter(RIGHT, np.float32(0)), "are one step nearer to zero, as after truncating"),
        (np.random.default_rng(1).normal(size=RIGHT.shape), None),
    ],
)
def test_what_the_wrong_values_look_like(got, words):
    assert appearance(output(got), None) == words


def test_what_the_operands_of_the_wrong_elements_share():
    rng = np.random.default_rng(0)
    ids, lengths = rng.integers(8, size=(40, 2)), rng.permutation(20) * 5 + 200
    operands = {"ids": ids, "lengths": lengths, "starts": np.arange(0, 41, 2), "x": RIGHT * 2}

    def shared(wrong):
        return shared_operands(output(RIGHT + wrong), operands)

    assert shared((ids == 3).any(1)[:, None]) == "lie in just those rows whose `ids` has 3"
    band = ((lengths > 240) & (lengths < 265)).repeat(2)[:, None]
    assert shared(band) == "lie in just those sequences whose `lengths` is from 245 to 260"
    assert shared(RIGHT < 0) == "lie just where the right value is negative"
    assert [shared(rng.random((40, 1)) < share) for share in (0.03, 0.1, 0.5) * 20] == [None] * 60


def test_a_fault_that_fits_few_of_the_searched_cases_is_not_named():
    def named(*explanations):
        cases = [
            CaseResult(
                "", "fail", "probe", findings=[Finding("envelope", "")], explanations=each, searched=True
            )
            for each in explanations
        ]
        return clues(Result("", "", "", "", 0, cases=cases)).get("likely fault", "").partition(" (")[0]

    assert [named({"a": 0}, {}), named({"a": 0}, {"b": 0}, {"c": 0}), named({"a fitted number": 2})] == [
        ""
    ] * 3
    assert named({"a": -1, "b": 0}, {"a": -1, "b": 0}, {"b": 0}) == "b"
