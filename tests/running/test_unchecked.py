"""A result that leaves something unchecked is no pass, and no exit 0."""

import pytest

from kernelproof._execution.messages import Environment
from kernelproof._results.model import CaseResult, Finding, Result
from kernelproof._running.selection import Selection
from kernelproof.kernels import _torch
from kernelproof.kernels._interpreter import TooLarge
from kernelproof.testing import assert_contract
from support.running import run_here, small_contract

CPU = Environment("cpu", "CPU", None, {})
TWO = "{ m = 1, n = 9, k = 64 }, { m = 3, n = 9, k = 64 }"
PASSED = CaseResult("a", "pass", "probe")
SKIPPED = CaseResult("b", "skipped", "probe", reason="an instruction is lacking")
KNOWN = CaseResult("c", "fail", "probe", known=True, findings=[Finding("envelope", "wrong")])


def one_row_only(x, weight, scale):
    if len(x) > 1:
        raise TooLarge("too large")
    return _torch.gemm_row(x, weight, scale)


def result(contract, kernel, *cases, reason=None, environment=CPU):
    return Result(contract, kernel, "", "synthetic", 0, environment, reason, cases=list(cases))


@pytest.mark.parametrize(
    ("shapes", "keys", "verdict"),
    [
        (TWO, "", "skipped"),
        (TWO, "interpreter_shapes = [{ m = 1, n = 5, k = 64 }]", "pass"),
        (TWO, "interpreter_shapes = [{ m = 2, n = 5, k = 64 }]", "skipped"),
        ("{ m = 1, n = 9, k = 64 }", "probe_shapes = [{ m = 2, n = 5, k = 64 }]", "pass"),
    ],
)
def test_a_shape_may_be_too_large_only_if_another_stands_in(tmp_path, shapes, keys, verdict):
    found = run_here(small_contract(tmp_path, "gemm_row", keys, shapes), one_row_only)
    assert found.count("pass") and found.count("skipped") and found.verdict == verdict


def test_assert_contract_does_not_pass_with_a_declared_shape_skipped(tmp_path):
    contract = small_contract(tmp_path, "gemm_row", shapes=TWO)
    with pytest.raises(AssertionError, match=r"No evidence.*too large"):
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
