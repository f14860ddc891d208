"""AITER's attention, in Triton and in assembly, in the emulator."""

import pytest

from kernelproof._schema.choices import every_choice, matching_choices
from support.running import failing_cases

pytestmark = pytest.mark.usefixtures("aiter", "disassembler")


def test_each_binary_that_the_wrapper_names_is_a_choice():
    paths = [path for name in matching_choices("attention*@*") for path in every_choice()[name].binaries]
    assert len(set(paths)) == len(paths) == 32


def test_a_sink_hides_the_maximum_that_a_masked_tile_leaves():
    assert failing_cases("attention_window", "aiter-triton", "probe-offset-logits-*")
    assert not failing_cases("attention", "aiter-triton", "probe-offset-logits-*")


@pytest.mark.parametrize("name", ["gfx950-fwd_hd128_bf16", "gfx950-fwd_hd128_bf16_causal_group"])
def test_the_assembly_reads_each_position(name):
    assert not failing_cases(f"attention_prefill@{name}", "aiter-asm", "probe-one-position-each-*")
