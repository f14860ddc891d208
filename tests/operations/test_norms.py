"""The norms' variants, and the faults that need more rows or columns than the catalogue's tests have."""

import pytest

from kernelproof._running.mutants import mutants_of
from kernelproof._schema.load import load_contract
from kernelproof.kernels import _torch
from support.running import SMALL_SHAPES, failing_cases, run_here, small_contract


@pytest.mark.parametrize(
    "name", ["add_rms_norm_in_place", "fused_add_rms_norm", "add_rms_norm_mxfp8_in_place"]
)
def test_a_form_in_place_passes_its_own_kernel_and_fails_one_that_writes_nothing(tmp_path, name):
    operation = load_contract(name).operation.name
    contract = small_contract(tmp_path, name, shapes=SMALL_SHAPES[operation])
    assert run_here(contract, "torch").verdict == "pass"

    def forgetful(*operands):
        *results, _ = getattr(_torch, operation)(*operands)
        return tuple(results) if len(results) > 1 else results[0]

    assert failing_cases(contract, forgetful, "probe-heavy-ends-*")


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm_mxfp4"])
@pytest.mark.parametrize(("words", "rows"), [("persistent", 8300), ("first 32768", 2)])
def test_the_contracts_shapes_reach_a_second_pass(name, words, rows):
    faults = [each for each in mutants_of(load_contract(name), "cpu") if words in each.name]
    assert faults
    for each in faults:
        assert failing_cases(name, each.kernel, f"probe-heavy-ends-m{rows}-*"), each.name
