"""What the probes of attention can tell apart."""

import pytest

from kernelproof._running.mutants import mutants_of
from kernelproof._schema.load import load_contract
from support.running import failing_cases


def kernel_named(contract, words):
    (found,) = (each for each in mutants_of(load_contract(contract), "cpu") if each.name.endswith(words))
    return found.kernel


@pytest.mark.parametrize("contract", ["attention", "attention_noncausal"])
def test_a_denominator_in_bf16_fails_though_truncated_weights_pass(contract):
    probe = "probe-constant-values-lengths1x37x*"
    assert failing_cases(contract, kernel_named(contract, "rounds its total to bf16"), probe)
    assert not failing_cases(contract, kernel_named(contract, "lazily, and truncates the weights"), probe)


def test_only_its_variant_lets_a_result_be_truncated():
    kernel = kernel_named("attention_prefill_truncated", "truncates its result")
    assert failing_cases("attention_prefill", kernel, "probe-two-keys-*")
    assert not failing_cases("attention_prefill_truncated", kernel, "probe-two-keys-*")
