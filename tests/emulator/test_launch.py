"""Whole launches of hand-written assembly: control flow, memory, orders of waves, and failing closed."""

import re

import numpy as np
import pytest
import torch

from kernelproof import amd
from kernelproof._emulated_gpu import emulating
from kernelproof._emulated_gpu.gpu import Gpu
from kernelproof._emulator import dispatch
from kernelproof._emulator.errors import Endless, Fault, StrayAccess, Unsupported
from kernelproof._emulator.memory import POISON
from kernelproof._emulator.scheduler import Order
from support.assembly import assemble

# s[4:5] and s[6:7] are the two tensors, v1 is 4 × the thread's place in its block, and v2 in the grid.
START = """
s_load_dwordx4 s[4:7], s[0:1], 0
v_lshlrev_b32 v1, 2, v0
s_lshl_b32 s3, s2, 10
v_add_u32 v2, s3, v1
"""
STORE = "\nglobal_store_dword v2, v3, s[6:7]"
THREADS = 256


def run(body, x=None, groups=1, order=Order.IN_STEP, size=None):
    """Gives the output, which has an element for each thread, and the GPU."""
    x = torch.arange(groups * THREADS, dtype=torch.int32) if x is None else x
    out = torch.zeros(size or groups * THREADS, dtype=torch.int32)
    with emulating(Gpu("gfx950", order=order)) as gpu:
        amd.launch(assemble(START + body, pointers=2, lds=2048), None, groups, THREADS, [x, out])
    return out.numpy(), gpu


@pytest.mark.parametrize("order", Order)
def test_waves_that_part_in_loops_and_branches_meet_again(order):
    """Each wave loops (workgroup + its place) % 3 + 1 times, and then the odd workgroups double."""
    out, _ = run(
        """
        v_readfirstlane_b32 s8, v0
        s_lshr_b32 s8, s8, 6
        s_add_u32 s8, s8, s2
        v_mov_b32 v3, v0
        reduce: s_cmp_lt_u32 s8, 3
        s_cbranch_scc1 loop
        s_sub_u32 s8, s8, 3
        s_branch reduce
        loop: v_add_u32 v3, 1000, v3
        s_sub_u32 s8, s8, 1
        s_cbranch_scc0 loop
        s_barrier
        s_bitcmp1_b32 s2, 0
        s_cbranch_scc0 done
        v_lshlrev_b32 v3, 1, v3
        done:"""
        + STORE,
        groups=7,
        order=order,
    )
    group, thread = np.divmod(np.arange(7 * THREADS), THREADS)
    assert (out == (thread + 1000 * ((group + thread // 64) % 3 + 1)) << group % 2).all()


def test_a_grid_larger_than_a_batch_runs_every_workgroup_once():
    out, gpu = run("global_load_dword v3, v2, s[4:5]" + STORE, groups=300)
    assert (out == np.arange(300 * THREADS)).all() and not gpu.contended


def test_a_skipped_block_keeps_its_scalar_writes_from_the_waves_that_skip_it():
    body = """
        s_mov_b32 s8, 1
        v_cmp_gt_u32 vcc, 10, v0
        s_and_saveexec_b64 s[10:11], vcc
        s_cbranch_execz after
        s_mov_b32 s8, 2
        after: s_mov_b64 exec, s[10:11]
        v_mov_b32 v3, s8"""
    assert run(body + STORE)[0].tolist() == [2] * 64 + [1] * 192


@pytest.mark.parametrize("body", ["v_mov_b32 v3, v200", "v_mov_b32 v3, s50", "ds_read_b32 v3, v1"])
def test_registers_and_lds_start_as_poison(body):
    assert (run(body + STORE)[0] == POISON).all()


def exchange(writer, barrier):
    """One wave writes LDS, and then all of them read it."""
    return f"""
        v_readfirstlane_b32 s8, v0
        v_and_b32 v4, 255, v1
        s_cmp_eq_u32 s8, {64 * writer}
        s_cbranch_scc0 wait
        ds_write_b32 v4, v0
        wait: {"s_barrier" if barrier else "s_nop 0"}
        ds_read_b32 v3, v4{STORE}"""


def test_waves_in_different_code_leave_a_barrier_side_by_side():
    """The first wave overwrites LDS long after the barrier, and the others read it at once."""
    delay = "s_nop 0\n" * 40
    body = f"""
        v_readfirstlane_b32 s8, v0
        v_and_b32 v4, 255, v1
        s_cmp_eq_u32 s8, 0
        s_cbranch_scc0 others
        ds_write_b32 v4, v0
        s_barrier
        {delay}
        ds_write_b32 v4, v1
        s_endpgm
        others: s_barrier
        ds_read_b32 v3, v4{STORE}"""
    out, gpu = run(body)
    assert (out[64:] == np.tile(np.arange(64), 3)).all() and gpu.contended
    assert (run(body, order=Order.FORWARD)[0] != out).any()


@pytest.mark.parametrize("writer", [0, 3])
def test_a_missing_barrier_is_suspected_in_step_and_shows_in_another_order(writer):
    right = np.tile(np.arange(64) + 64 * writer, 8)
    out, gpu = run(exchange(writer, barrier=False), groups=2)
    assert (out == right).all() and gpu.contended
    assert any((run(exchange(writer, False), groups=2, order=each)[0] != right).any() for each in Order)
    for order in Order:
        out, gpu = run(exchange(writer, barrier=True), groups=2, order=order)
        assert (out == right).all() and not gpu.contended


@pytest.mark.parametrize(
    ("body", "contended"),
    [
        ("ds_write_b32 v1, v0\nds_read_b32 v3, v1", False),
        ("ds_write_b32 v1, v0\ns_barrier\nds_read_b32 v3, v1 offset:256\nds_write_b32 v1, v3", True),
        ("v_and_b32 v4, 255, v1\nds_write_b32 v4, v4", False),  # every wave writes the same values
        ("v_and_b32 v4, 255, v1\nds_write_b32 v4, v0", True),
        ("global_store_dword v1, v2, s[6:7]", True),
        ("global_store_dword v2, v0, s[6:7]\nglobal_load_dword v3, v1, s[6:7]", True),
    ],
)
def test_whether_the_order_of_waves_can_matter(body, contended):
    assert run(body, groups=2)[1].contended == contended


@pytest.mark.parametrize(("tiles", "splits"), [(1, 2), (2, 2), (4, 4), (56, 2), (64, 8)])
def test_a_store_that_races_with_the_atomics_of_other_workgroups_shows_in_some_order(tiles, splits):
    """The first workgroups store their tile's part of a sum, and the later ones add theirs."""
    body = f"""
        v_mov_b32 v3, 1
        s_cmp_ge_u32 s2, {tiles}
        s_cbranch_scc1 reduce
        global_store_dword v2, v3, s[6:7]
        s_endpgm
        reduce: s_sub_u32 s2, s2, {tiles}
        v_subrev_u32 v2, {1024 * tiles}, v2
        s_cmp_ge_u32 s2, {tiles}
        s_cbranch_scc1 reduce
        global_atomic_add v2, v3, s[6:7]"""
    sums = [run(body, groups=tiles * splits, order=each, size=tiles * THREADS)[0] for each in Order]
    assert any((each != splits).any() for each in sums)


@pytest.mark.parametrize("order", Order)
def test_workgroups_that_wait_for_one_in_a_later_batch_are_not_endless(order):
    body = """
        v_mov_b32 v4, 0
        v_mov_b32 v5, 1
        v_cmp_eq_u32 vcc, 0, v0
        s_and_saveexec_b64 s[10:11], vcc
        global_atomic_add v4, v5, s[4:5]
        s_mov_b64 exec, s[10:11]
        poll: global_load_dword v3, v4, s[4:5] sc0 sc1
        v_cmp_gt_u32 vcc, 140, v3
        s_cbranch_vccnz poll"""
    out, _ = run(body + STORE, torch.zeros(1, dtype=torch.int32), groups=140, order=order)
    assert (out == 140).all()


def test_a_kernel_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(dispatch, "_WORK", 1 << 20)
    with pytest.raises(Endless, match="never ends"):
        run("again: s_branch again")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            "global_load_dword v9, v2, s[4:5] offset:4",
            "read past the end of argument 0: 4 bytes at offset 1,024",
        ),
        ("global_store_dword v2, v0, s[6:7] offset:-4", "wrote before the start of argument 1"),
        ("global_atomic_add v2, v0, s[6:7] offset:4", "updated past the end of argument 1"),
        ("s_load_dword s9, s[4:5], 1024", "read past the end of argument 0"),
        ("s_mov_b64 s[4:5], 0\nglobal_load_dword v9, v2, s[4:5]", "at address 0x0, far from any tensor"),
    ],
)
def test_an_access_outside_the_tensors_is_a_fault_even_if_its_value_is_unused(body, words):
    with pytest.raises(StrayAccess, match=re.escape(words)):
        run(body)


def test_a_stray_write_changes_nothing():
    whole = np.zeros(THREADS + 1, np.int32)
    x, out = torch.zeros(1), torch.from_numpy(whole[:THREADS])
    with pytest.raises(StrayAccess):
        amd.launch(
            assemble(START + "global_store_dword v2, v0, s[6:7] offset:4", pointers=2), None, 1, 256, [x, out]
        )
    assert whole.tolist() == [0, *range(THREADS - 1), 0]


def test_a_buffer_access_that_its_descriptor_masks_is_sound():
    descriptor = "s_mov_b64 s[8:9], s[4:5]\ns_mov_b32 s10, {}\ns_mov_b32 s11, 0x20000\n"
    body = descriptor + "buffer_load_dword v3, v2, s[8:11], 0 offen" + STORE
    x = torch.ones(10, dtype=torch.int32)
    assert run(body.format(40), x)[0].tolist() == [1] * 10 + [0] * 246
    with pytest.raises(StrayAccess):
        run(body.format(44), x)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("v_lerp_u8 v3, v0, v0, v0", "the instruction v_lerp_u8"),
        ("v_add_f32_e64 v3, v0, v0 mul:2", "the modifier mul"),
        ("s_setreg_imm32_b32 hwreg(HW_REG_MODE, 0, 2), 1\nv_add_f32 v3, v0, v0", "rounding mode 1"),
        ("s_getreg_b32 s8, hwreg(HW_REG_HW_ID)", "the hardware register"),
        ("s_mov_b64 s[8:9], src_shared_base", "the operand or modifier src_shared_base"),
        (".long 0xffffffff", "no instruction"),
    ],
)
def test_what_is_unknown_is_named_and_never_guessed(body, words):
    with pytest.raises(Unsupported, match=words):
        run(body)


def test_a_trap_is_a_fault():
    with pytest.raises(Fault, match="trapped"):
        run("s_trap 2")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"code_object": b"junk"}, ValueError, "no AMD GPU code object"),
        ({"code_object": b"__CLANG_OFFLOAD_BUNDLE__"}, ValueError, "--no-gpu-bundle-output"),
        ({"name": "other"}, ValueError, "no kernel 'other'; it has k"),
        ({"arguments": [None]}, TypeError, "takes 2 arguments, not 1"),
        ({"arguments": [None, "text"]}, TypeError, "argument 1 of k has 8 bytes"),
        ({"arguments": [None, 1 << 64]}, TypeError, "argument 1 of k has 8 bytes"),
        ({"block": 2048}, RuntimeError, "1 to 1024 threads"),
        ({"grid": (1, 1, 1, 1)}, TypeError, "one to three sizes"),
        ({"shared_memory": 200_000}, RuntimeError, "gfx950 has 163840"),
    ],
)
def test_a_bad_launch_names_its_cause(change, error, words):
    good = {
        "code_object": assemble("", pointers=2),
        "name": "k",
        "grid": 1,
        "block": 64,
        "arguments": [None, 0],
    }
    amd.launch(**good)
    with pytest.raises(error, match=words):
        amd.launch(**good | change)


def test_a_code_object_of_the_other_architecture_is_refused():
    with emulating("gfx942"), pytest.raises(RuntimeError, match="compiled for gfx950, not gfx942"):
        amd.launch(assemble(""), None, 1, 64, [])
