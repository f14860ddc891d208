"""AITER's assembly paged attention, as it ships, in the emulator."""

from dataclasses import replace
from fnmatch import fnmatch
from unittest import mock

import numpy as np
import pytest
import torch

from kernelproof import amd
from kernelproof._emulated_gpu import emulating
from kernelproof._running.cases import find, plan
from kernelproof._running.selection import request_of
from kernelproof._schema.known_failures import recorded_failures
from kernelproof._schema.load import load_contract
from kernelproof.kernels._aiter import asm_kv_binaries
from kernelproof.kernels._registry import BUILTINS, Unavailable
from support.running import failing_cases

pytestmark = pytest.mark.usefixtures("aiter", "disassembler")
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def read_one_block(architecture, block):
    """Attends to one token of value 1 in a cache of 32 KiB blocks, as ROCm/aiter issue 3062 does."""
    # NumPy's zeros are pages that take no memory until they are written.
    cache = torch.from_numpy(np.zeros((block + 1, 8, 2048), np.int16)).view(BF16)
    cache[block] = 1
    q = torch.zeros(1, 64, 128, dtype=BF16)
    k, v = cache.unflatten(2, (16, 16, 8)), cache.unflatten(2, (2, 128, 8))
    table, lengths = torch.tensor([[block]]).int(), torch.tensor([1]).int()
    with emulating(architecture):
        attend = asm_kv_binaries.launcher(asm_kv_binaries.table(architecture))
        return attend(q, k, v, table, lengths, 1, high_precision=0).unique().tolist()


@pytest.mark.parametrize("architecture", ["gfx950", "gfx942"])
def test_the_failure_reported_from_hardware_starts_at_block_65536(architecture):
    assert read_one_block(architecture, 65535) == [1.0]
    assert read_one_block(architecture, 65536) == [0.0]


@pytest.mark.parametrize("architecture", ["gfx950", "gfx942"])
def test_the_contracts_reach_every_binary_for_their_types(architecture):
    binaries, chosen = asm_kv_binaries.table(architecture), set()
    for precision, suffix in enumerate(["", "_hp", "_uhp"]):
        for shape in load_contract(f"kv_read_aiter_asm{suffix}").shapes:
            q = torch.empty(1, shape.heads, 128, dtype=BF16)
            k = torch.empty(1, shape.kv_heads, 8, shape.block_size, 16, dtype=FP8)
            chosen.add(asm_kv_binaries.choose(binaries, q, k, max(shape.query_counts), precision))
    fitting = [each for each in binaries if (each.query_type, each.cache_type) == ("bf16", "fp8")]
    # AITER never chooses those for several queries without a causal mask.
    assert chosen == {each for each in fitting if each.block_size == 16 and each.causal == (each.queries > 0)}


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("kv_read_aiter_asm", "4w"),
        ("kv_read_aiter_asm_hp", "4w_hp"),
        ("kv_read_aiter_asm_uhp", "4w_uhp"),
        ("kv_read_aiter_asm@gfx950-pa_bf16_pertokenFp8_gqa8_2tg_4w", "4w"),
    ],
)
def test_the_precision_follows_from_a_contracts_keys_and_not_from_its_name(name, ending):
    request = request_of(replace(load_contract(name), name="mine", lineage=()))
    q, cache = torch.ones(1, 8, 128, dtype=BF16), torch.ones(1, 16, 1, 128).to(FP8)
    indices = [torch.tensor(each).int() for each in ([[0]], [8], [0, 1])]
    with emulating("gfx950"), mock.patch.object(amd, "launch", wraps=amd.launch) as launch:
        BUILTINS["aiter-asm"].load(request, "gfx950")(q, cache, cache, *indices, 1.0, 1.0, 1.0)
    assert launch.call_args.args[0].stem == f"pa_bf16_pertokenFp8_gqa8_2tg_{ending}"


@pytest.mark.parametrize("contract", ["kv_read_aiter_asm_uhp", "kv_read_aiter_asm_uhp_fnuz"])
def test_the_general_probes_find_the_lengths_below_256_and_the_unused_slots(contract):
    (swept,) = failing_cases(contract, "aiter-asm", "probe-sweep-lengths-*", first_only=True)
    assert set(find(load_contract(contract), swept).shape.lengths) & set(range(241, 256))
    assert failing_cases(contract, "aiter-asm", "probe-nan-in-unused-slots-*", first_only=True)
    assert not failing_cases(contract, "aiter-asm", "probe-sharp-logits-lengths1x37*")


def test_the_known_failure_of_the_sweep_has_room_for_no_other_length():
    """Its cases are batches, of which it excuses no greater share than the lengths from 241 to 255 have."""
    (entry,) = (each for each in recorded_failures() if "241 to 255" in each.reason)
    cases = plan(load_contract("kv_read_aiter_asm"), 0, 0)
    batches = [c.shape.lengths for c in cases if any(fnmatch(c.id, each) for each in entry.cases)]
    assert len(batches) == 4
    for lengths in batches:
        assert sum(240 < each < 256 for each in lengths) == int(entry.max_wrong * len(lengths))


@pytest.mark.parametrize(
    ("queries", "heads", "head_size", "block_size", "reason"),
    [
        (5, 8, 128, 16, "from 1 to 4 queries"),
        (1, 17, 128, 16, "no assembly .* 17 heads"),
        (1, 8, 64, 16, "head_size is 64"),
        (1, 8, 128, 32, "no assembly .* block_size is 32"),
    ],
)
def test_it_refuses_what_no_binary_takes(queries, heads, head_size, block_size, reason):
    q, cache = (
        torch.ones(queries, heads, head_size, dtype=BF16),
        torch.ones(1, block_size, 1, head_size).to(FP8),
    )
    indices = [torch.tensor(each).int() for each in ([[0]], [8], [0, queries])]
    with emulating("gfx950"), pytest.raises(ValueError, match=reason):
        kernel = BUILTINS["aiter-asm"].load(request_of(load_contract("kv_read_aiter_asm")), "gfx950")
        kernel(q, cache, cache, *indices, 1.0, 1.0, 1.0)


def test_the_arguments_follow_the_installed_launcher(aiter, machine):
    """A later AITER has `mtp` before `GQA`. Given that layout, this binary takes the one for the other."""
    machine.copy_aiter(aiter, "aiter_meta/hsa/gfx950/pa", "aiter_meta/csrc/py_itfs_cu")
    launcher = "aiter_meta/csrc/py_itfs_cu/asm_pa.cu"
    machine.edit(launcher, "unsigned int GQA;", "unsigned int mtp;\n p3 _p0;\n unsigned int GQA;")
    assert failing_cases("kv_read_aiter_asm_hp", "aiter-asm", "probe-uniform-weights-lengths1x37*")
    machine.edit(launcher, "int mtp;\n p3", "int window;\n p3")
    with pytest.raises(Unavailable, match=r"the assembly of its asm_pa\.cu takes window"):
        failing_cases("kv_read_aiter_asm_hp", "aiter-asm", "*")


def test_a_choice_launches_its_own_binary_on_float16_queries_and_meets_the_lengths_below_256():
    contract = "kv_read_aiter_asm_uhp@gfx950-pa_fp16_pertokenFp8_gqa8_2tg_4w_uhp"
    assert not failing_cases(contract, "aiter-asm", "probe-tiny-weights-*")
    assert failing_cases(contract, "aiter-asm", "probe-shared-prefix-*-lengths290x250-*")
