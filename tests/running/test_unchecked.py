"""A result that leaves something unchecked is no pass, and no exit 0."""

import pytest

from kernelproof._execution.backends import in_this_process
from kernelproof._model.environment import Environment
from kernelproof._model.job import Stop
from kernelproof._model.result import CaseResult, Finding, Result
from kernelproof._running.cases import plan
from kernelproof._running.notices import notices_of
from kernelproof._running.options import Options
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.runner import Runner
from kernelproof._running.selection import Selection, select
from kernelproof._schema.load import load_contract
from kernelproof._schema.project import Project
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _torch
from kernelproof.testing import assert_contract
from support.running import run_here, small_contract

CPU = Environment("cpu", "CPU", None, {})
TWO = "{ m = 1, n = 9, k = 64 }, { m = 3, n = 9, k = 64 }"
SMALL, LARGE = "{ size = [300] }", "{ size = [1100000] }"
PASSED = CaseResult("a", "pass", "probe")
SKIPPED = CaseResult("b", "skipped", "probe", reason="an instruction is lacking")
KNOWN = CaseResult("c", "fail", "probe", known=True, findings=[Finding("envelope", "wrong")])


def one_row_only(x, weight, scale):
    if len(x) > 1:
        raise Stop("unsupported", "an instruction is lacking")
    return _torch.gemm_row(x, weight, scale)


def result(contract, kernel, *cases, reason=None, environment=CPU):
    return Result(contract, kernel, "", "synthetic", 0, environment, reason, cases=list(cases))


@pytest.mark.parametrize(
    ("shapes", "keys"),
    [(TWO, ""), ("{ m = 1, n = 9, k = 64 }", "probe_shapes = [{ m = 2, n = 5, k = 64 }]")],
    ids=["shapes", "probe_shapes"],
)
def test_a_shape_that_is_skipped_keeps_the_others_from_being_a_pass(tmp_path, shapes, keys):
    found = run_here(small_contract(tmp_path, "gemm_row", keys, shapes), one_row_only)
    assert found.count("pass") and (found.verdict, found.unchecked) == (
        "skipped",
        "an instruction is lacking",
    )


@pytest.mark.parametrize(
    ("shapes", "keys", "may_be_left_out"),
    [
        (LARGE, "", False),
        (LARGE, f"interpreter_shapes = [{SMALL}]", True),
        (SMALL, f"probe_shapes = [{LARGE}]", True),
        (SMALL, f"large_shapes = [{LARGE}]", False),
    ],
)
def test_a_shape_is_too_large_to_emulate_only_if_another_stands_in(tmp_path, shapes, keys, may_be_left_out):
    contract = load_contract(small_contract(tmp_path, "e4m3_decode", keys, shapes))
    case = next(each for each in plan(contract, 0, 0, large=True) if each.shape.elements() > 1 << 20)
    assert PreparedCase.of(contract, case, open_bank("synthetic")).job.has_stand_ins == may_be_left_out


def test_assert_contract_does_not_pass_with_a_declared_shape_skipped(tmp_path):
    contract = small_contract(tmp_path, "gemm_row", shapes=TWO)
    with pytest.raises(AssertionError, match=r"No evidence.*is lacking"):
        assert_contract(one_row_only, contract, bank="synthetic", device="cpu", cases=2)


@pytest.mark.parametrize("cases", [(PASSED, SKIPPED), (KNOWN, SKIPPED)])
def test_any_skipped_case_is_a_lack_of_evidence_even_for_a_kernel_that_nobody_named(cases):
    status, line = Selection([], (), ()).status([result("c", "torch", *cases), result("d", "torch", PASSED)])
    assert status == 3 and "torch on c" in line


@pytest.mark.parametrize(("named", "status"), [((), 0), (("aiter",), 3)])
def test_a_kernel_that_cannot_be_loaded_here_is_owed_each_pair_only_if_it_was_named(named, status):
    results = [result("c", "aiter", reason="no FlyDSL", environment=None), result("d", "aiter", PASSED)]
    assert Selection([], (), named).status(results)[0] == status


def test_out_may_be_is_unchecked_for_a_kernel_without_out(tmp_path):
    contract = small_contract(tmp_path, "mla_gate", 'out_may_be = "attention"')
    found = run_here(contract, lambda *arguments, **more: _torch.mla_gate(*arguments, **more))
    assert found.verdict == "skipped" and "takes no `out`" in found.unchecked and found.count("pass")


@pytest.mark.parametrize(("contracts", "status"), [((), 0), (("c", "d"), 3)])
def test_a_pair_for_another_architecture_is_owed_only_if_its_contract_was_named(contracts, status):
    other = result("c", "aiter", reason="wrong architecture: gfx950 has no FNUZ", environment=None)
    assert Selection([], contracts, ("aiter",)).status([other, result("d", "aiter", PASSED)])[0] == status


@pytest.mark.parametrize(
    ("named", "kernel", "device", "whole"),
    [
        ([], "triton", "cpu", False),
        (["e4m3_decode"], "triton", "cpu", True),
        ([], "triton", "gfx950", True),
        ([], "torch", "cpu", True),
    ],
)
def test_our_triton_kernels_get_the_likeliest_sizes_alone_where_nothing_is_named(
    named, kernel, device, whole
):
    contract = next(c for c, _ in select(named, [kernel], Project()).pairs if c.name == "e4m3_decode")
    with Runner(Options("synthetic", device), in_this_process({kernel: kernel})) as runner:
        trial = runner.trial(kernel, contract)
    swept = [case for case in plan(contract, 0, 0) if case.sweep]
    assert list(filter(trial.wants, swept)) == [case for case in swept if whole or case.sweep.foremost]
    assert (
        any("likeliest sizes" in each for each in notices_of(contract, trial.result, runner.options)) != whole
    )
