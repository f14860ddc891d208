"""What the probes promise."""

import numpy as np
import pytest

from kernelproof._running.cases import build, plan
from kernelproof._running.prepared import PreparedCase
from kernelproof._schema.load import load_contract
from kernelproof.fixtures._locate import open_bank
from kernelproof.oracles import decode
from kernelproof.oracles._formats import BF16
from support.running import small_contract

BANK = open_bank("synthetic")


def terms_of(tmp_path, probe):
    contract = load_contract(small_contract(tmp_path, "gemm_group64", shapes="{ m = 1, n = 64, k = 7168 }"))
    case = next(case for case in plan(contract, 0, 0) if case.name == probe)
    x, weight, scale = build(contract, case, BANK).arguments.values()
    return x.astype(np.float32) * decode(weight) * scale.repeat(64, axis=1)


@pytest.mark.parametrize(
    "probe", ["integers", "rounding-ties", "large-partial-sums", "subnormal-codes-tiny-input"]
)
def test_an_exact_probe_is_exact_in_the_worst_order(tmp_path, probe):
    terms = terms_of(tmp_path, probe)
    assert np.array_equal(np.sort(terms).cumsum(axis=1)[:, -1], terms.sum(axis=1, dtype=float))


def test_each_weight_of_the_first_probe_matters_to_its_output(tmp_path):
    terms = terms_of(tmp_path, "integers").astype(float)
    total = terms.sum(axis=1, keepdims=True)
    assert ((total - terms).astype(BF16) != total.astype(BF16))[terms != 0].all()
    assert (terms != 0).mean() > 0.999


@pytest.mark.parametrize("name", ["gemm_row", "kda_input", "latent_tail_fp8", "mla_gate", "kv_read"])
def test_references_are_finite_and_inside_envelopes_that_pin_most_outputs(tmp_path, name):
    contract = load_contract(small_contract(tmp_path, name))
    for case in (
        case for case in plan(contract, 2, 0) if case.kind != "refusal" and "nan-in-a-" not in case.id
    ):
        (expected,) = PreparedCase.of(contract, case, BANK).standard.reference.outputs
        low, value, high = (each.astype(float) for each in (expected.low, expected.value, expected.high))
        assert np.isfinite([low, high]).all() and (low <= value).all() and (value <= high).all()
        if name == "kv_read":
            assert np.median(high - low) <= 2e-3 * np.abs(value).max(), case.id
        else:
            assert (low == high).mean() > 0.85, case.id
