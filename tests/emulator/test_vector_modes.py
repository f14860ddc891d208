"""Skipped vector instructions and indexed registers, as AMD's pseudocode and the MI300 guide have them."""

import numpy as np
import pytest
from emulator.pseudocode.comparing import bits
from emulator.pseudocode.interpreter import Scope, program

from kernelproof._emulator.errors import Unsupported
from kernelproof._emulator.memory import Region
from support.assembly import execute, read

ADDRESS = 0x1000
# Each of v0 to v7 holds its own number, and each of a0 to a7 holds 100 more.
NUMBERED = {f"{file}{n}": [[n + 100 * (file == "a")] * 64] for file in "va" for n in range(8)}


def after(name, **variables):
    scope = Scope({key: bits(value, 32) for key, value in variables.items()})
    scope.run(program(name))
    return {key: value.bits for key, value in scope.variables.items()}


@pytest.mark.parametrize("places", [[0, 33, 2, 31], [0, 2, 34, 0], [1, 1, 3, 4]], ids=["some", "all", "none"])
def test_a_wave_that_skips_runs_its_scalar_instructions_alone(places):
    memory = np.zeros(4, np.uint32)
    waves = execute(
        """
        v_mov_b32 v0, s2
        s_setvskip s0, s1
        v_mov_b32 v2, 9
        v_writelane_b32 v3, 9, 0
        v_readfirstlane_b32 s8, v4
        v_cmpx_gt_u32 vcc, 0, v0
        s_mov_b64 exec, -1
        global_atomic_add v0, v1, s[4:5]
        s_mov_b32 s9, 9
        s_setvskip 0, 0
        v_mov_b32 v5, 9
        """,
        NUMBERED | {"s0": 0x8000_0005, "s1": places, "s2": [0, 4, 8, 12], "s4": ADDRESS, "s5": 0, "s8": 8},
        regions=[Region("memory", ADDRESS, memory.view(np.uint8))],
    )
    for i, place in enumerate(places):
        found = [read(waves, name)[i].ravel()[0] for name in ("v2", "v3", "s8", "s9", "v5")]
        skips = after("s_setvskip", S0=0x8000_0005, S1=place)["VSKIP"]
        assert [*found, memory[i]] == ([2, 3, 8, 9, 9, 0] if skips else [9, 9, 4, 9, 9, 64])


@pytest.mark.parametrize(
    ("operands", "text", "changes"),
    [
        ("SRC0", "v_sub_u32 v7, v3, v1", lambda i: {7: 2 + i}),
        ("SRC1", "v_sub_u32 v7, v6, v1", lambda i: {7: 5 - i}),
        ("SRC0,SRC2", "v_mad_u32_u24 v7, 10, v1, v2", lambda i: {7: 12 + i}),
        ("SRC0", "v_accvgpr_read_b32 v7, a1", lambda i: {7: 101 + i}),
        ("SRC0,DST", "v_mov_b32 v4, v0", lambda i: {4 + i: i}),
        ("DST", "v_writelane_b32 v1, 9, 0", lambda i: {1 + i: 9}),
        ("SRC0,DST", "ds_swizzle_b32 v7, v1 offset:0", lambda i: {7: 1}),
    ],
)
def test_each_wave_adds_its_own_index_to_the_chosen_vector_registers(operands, text, changes):
    indices = [0, 3, 0x102, 3]
    body = f"s_set_gpr_idx_on s0, gpr_idx({operands})\n{text}\ns_set_gpr_idx_off\nv_mov_b32 v8, v0"
    waves = execute(body, NUMBERED | {"s0": indices, "m0": 0xFFFF_FFFF})
    chosen = sum(1 << i for i, name in enumerate(("SRC0", "SRC1", "SRC2", "DST")) if name in operands)
    for i, index in enumerate(indices):
        wanted = dict(enumerate([*range(8), 0])) | changes(index & 0xFF)
        assert {n: read(waves, f"v{n}")[i, 0] for n in wanted} == wanted
        assert read(waves, "m0")[i] == after("s_set_gpr_idx_on", S0=index, SRC1=chosen, M0=0xFFFF_FFFF)["M0"]


@pytest.mark.parametrize(
    "text",
    [
        "v_fmac_f32 v0, v1, v2",
        "v_fmamk_f32 v0, v1, 0x40490fdb, v2",
        "v_lshlrev_b32 v0, v1, v2",
        "v_add_co_u32 v0, vcc, v1, v2",
        "v_mov_b32_dpp v0, v1 row_shr:1",
        "v_mov_b32 v0, v255",
    ],
)
def test_an_index_is_refused_where_its_meaning_is_not_plain(text):
    with pytest.raises(Unsupported, match="an index"):
        execute(f"s_set_gpr_idx_on 1, gpr_idx(SRC0)\n{text}", {})
