"""What the pseudocode leaves to the manual's prose or to hardware: divisions, modes and a buffer's range."""

import mpmath
import numpy as np
import pytest
from emulator.pseudocode.operands import Field, draw

from kernelproof._emulator.errors import Unsupported
from kernelproof._emulator.instructions import build
from kernelproof._emulator.memory import Region
from kernelproof._emulator.syntax import Instruction
from support.assembly import IEEE_MODE, execute, read

SATURATING_MODE, FLUSHING_MODE = IEEE_MODE | 1 << 23, 0x300
# As LLVM expands n / d. The float32 form takes one more step of refinement.
_DIVISION = """
v_div_scale_{t} {a}, s[0:1], {d}, {d}, {n}
v_rcp_{t} {r}, {a}
v_div_scale_{t} {b}, vcc, {n}, {d}, {n}
v_fma_{t} {e}, -{a}, {r}, 1.0
v_fma_{t} {r}, {e}, {r}, {r}
{refine}
v_fma_{t} {e}, -{a}, {q}, {b}
v_div_fmas_{t} {q}, {e}, {r}, {q}
v_div_fixup_{t} {q}, {q}, {d}, {n}
"""
_REFINE = {
    32: "v_mul_{t} {q}, {b}, {r}\nv_fma_{t} {e}, -{a}, {q}, {b}\nv_fma_{t} {q}, {e}, {r}, {q}",
    64: "v_fma_{t} {e}, -{a}, {r}, 1.0\nv_fma_{t} {r}, {r}, {e}, {r}\nv_mul_{t} {q}, {b}, {r}",
}


def one(text, *words, architecture="gfx950", mode=IEEE_MODE, other_rounding=False):
    """Gives v0 after the instruction, which finds the words in v1 and on."""
    registers = {f"v{i}": [[each] * 64] for i, each in enumerate([0, *words])}
    return read(execute(text, registers, architecture, mode, other_rounding), "v0")[0, 0]


def bits(value):
    return int(np.float32(value).view(np.uint32))


@pytest.mark.parametrize("other_rounding", [False, True])
@pytest.mark.parametrize("width", [32, 64])
def test_a_compiled_division_is_correctly_rounded(width, other_rounding):
    rng, count = np.random.default_rng(0), width // 32
    n, d = (np.array(draw(Field(f"F{width}", width, False), 2048, rng), f"u{width // 8}") for _ in range(2))
    names = {
        key: f"v{2 * i}" if width == 32 else f"v[{2 * i}:{2 * i + 1}]" for i, key in enumerate("ndqabre")
    }
    text = _DIVISION.replace("{refine}", _REFINE[width]).format(t=f"f{width}", **names)
    words = {
        f"v{2 * i + j}": x.view(np.uint32)[j::count].copy().reshape(-1, 64)
        for i, x in enumerate((n, d))
        for j in range(count)
    }
    waves = execute(text, words, other_rounding=other_rounding)
    got = (
        np.stack([read(waves, f"v{4 + j}").ravel() for j in range(count)], axis=1)
        .view(f"f{width // 8}")
        .ravel()
    )
    with np.errstate(all="ignore"):
        wanted = n.view(got.dtype) / d.view(got.dtype)
    assert ((got.view(n.dtype) == wanted.view(n.dtype)) | (np.isnan(got) & np.isnan(wanted))).all()


@pytest.mark.parametrize(
    ("architecture", "text", "value", "plain", "saturated"),
    [
        ("gfx950", "v_cvt_pk_fp8_f32 v0, v1, 0", 466, 0x7F, 0x7E),
        ("gfx950", "v_cvt_pk_fp8_f32 v0, v1, 0", np.inf, 0x7F, 0x7E),
        ("gfx942", "v_cvt_pk_fp8_f32 v0, v1, 0", -np.inf, 0x80, 0xFF),
        ("gfx942", "v_cvt_pk_fp8_f32 v0, v1, 0", np.nan, 0x80, 0x80),
        ("gfx950", "v_cvt_scalef32_pk_fp8_f32 v0, v1, 0, 1.0", -np.inf, 0xFF, 0xFE),
        ("gfx950", "v_cvt_scalef32_pk_bf8_f32 v0, v1, 0, 0.5", np.inf, 0x7C, 0x7B),
        ("gfx950", "v_cvt_f16_f32 v0, v1", 65520, 0x7C00, 0x7BFF),
        ("gfx950", "v_cvt_pk_f16_f32 v0, v1, 0", np.inf, 0x7C00, 0x7C00),
        ("gfx950", "v_cvt_pk_bf16_f32 v0, v1, 0", 3.4e38, 0x7F80, 0x7F7F),
    ],
)
def test_the_saturating_mode(architecture, text, value, plain, saturated):
    found = [
        one(text, bits(value), architecture=architecture, mode=mode) for mode in (IEEE_MODE, SATURATING_MODE)
    ]
    assert found == [plain, saturated]


@pytest.mark.parametrize(
    ("text", "words", "kept"),
    [
        ("v_cvt_scalef32_f32_fp8 v0, v1, v2", (0x38, 0), 1 << 22),
        ("v_cvt_scalef32_pk_fp8_f16 v0, v1, v2", (0x0200, bits(2.0**-15)), 0x38),
        ("v_cvt_scalef32_pk_f16_bf8 v0, v1, 1.0", (1,), 0x100),
        ("v_add_f32 v0, v1, v1", (1,), 2),
    ],
)
def test_the_flushing_mode(text, words, kept):
    assert (one(text, *words), one(text, *words, mode=FLUSHING_MODE)) == (kept, 0)


@pytest.mark.parametrize(
    ("name", "least", "most"), [("exp", 1, 1), ("rsq", 1, 1), ("sin", 5, 8), ("cos", 5, 8)]
)
def test_the_other_way_of_an_approximation_is_as_far_off_as_hardware(name, least, most):
    nearest, other = (
        int(one(f"v_{name}_f32 v0, v1", bits(0.1), other_rounding=way)) for way in (False, True)
    )
    assert least <= abs(nearest - other) <= most


def test_the_other_way_of_a_float64_reciprocal_has_few_bits():
    low = [
        one("v_mov_b32 v2, 0\nv_mov_b32 v3, v1\nv_rcp_f64 v[0:1], v[2:3]", 0x4008_0000, other_rounding=way)
        for way in (False, True)
    ]
    assert low == [0x5555_5555, 0x5000_0000]


def test_a_sine_keeps_subnormals():
    assert one("v_sin_f32 v0, v1", 1) == 6


@pytest.mark.parametrize(("scalar", "fixed"), [(0, 0), (0, 16), (16, 0), (6, 8)])
def test_every_offset_counts_in_a_buffers_range_dword_by_dword(scalar, fixed):
    memory, offsets = np.full(256, 0xFF, np.uint8), np.arange(64, dtype=np.uint32)[None] * 4
    registers = {"v0": offsets, "s0": 0x1000, "s1": 0, "s2": 100, "s3": 0x20000, "s4": scalar}
    text = f"buffer_load_dwordx2 v[2:3], v0, s[0:3], s4 offen offset:{fixed}"
    waves = execute(text, registers, regions=[Region("memory", 0x1000, memory)])
    for dword in (0, 1):
        assert np.array_equal(
            read(waves, f"v{2 + dword}") != 0, offsets + scalar + fixed + 4 * dword + 4 <= 100
        )


@pytest.mark.parametrize(
    "text",
    [
        "v_add_f32 v0, v1, v2 mul:2",
        "v_mov_b32 v0, v1 some_new_flag",
        "s_load_dword s0, s[0:1], s2 glc",
        "global_load_dword v0, v[0:1], off some_new_flag",
        "v_mfma_f32_16x16x16_f16 v[0:3], v[0:1], v[0:1], 0 cbsz:1",
        "v_mfma_f32_16x16x4_4b_f16 v[0:15], v[0:1], v[0:1], 0 cbsz:1 abid:2",
        "v_mfma_f32_16x16x4_4b_f16 v[0:15], v[0:1], v[0:1], 0 blgp:1",
        "v_mov_b32 v0, src_shared_base",
        "v_mfma_f32_16x16x128_f8f6f4 v[0:3], v[8:15], v[8:15], 0 cbsz:5",
        "v_mfma_scale_f32_16x16x128_f8f6f4 v[0:3], v[8:15], v[8:15], 0, 1.0, v4",
        "v_cvt_scalef32_pk_f32_fp4 v[0:1], v2, v3 op_sel:[0,0,1]",
        "v_cvt_scalef32_pk_fp4_f32 v0, v1, v2, v3 op_sel:[1,0,0,0]",
        "v_cvt_scalef32_pk32_fp6_f16 v[0:5], 1.0, v6",
    ],
)
def test_a_word_that_is_not_understood_is_refused(text):
    with pytest.raises(Unsupported):
        build(Instruction(text, "gfx950", 0, 8, 0))


def test_a_nibble_becomes_sixteenths():
    found = [one("v_cvt_off_f32_i4 v0, v1", 0xF0 | nibble) for nibble in (0, 7, 8, 15)]
    assert found == [bits(each / 16) for each in (0, 7, -8, -1)]


@pytest.mark.parametrize(
    ("architecture", "other_rounding", "wanted"),
    [
        ("gfx950", False, 0x3C01),
        ("gfx950", True, 0x3C01),
        ("gfx942", False, 0x3C01),
        ("gfx942", True, 0x3C00),
    ],
)
def test_a_mixed_fma_rounds_once_to_a_half_which_is_a_guess_on_gfx942(architecture, other_rounding, wanted):
    """The sum is a little above a tie, and float32 would round it onto the tie."""
    text, words = "v_fma_mixlo_f16 v0, v1, 1.0, v2", (bits(1 + 2**-11), bits(2**-30))
    assert one(text, *words, architecture=architecture, other_rounding=other_rounding) == wanted


@pytest.mark.parametrize("segment", [0, 1, 2])
@pytest.mark.parametrize("exponent", [0, 1077, 1078, 1500, 1967, 1968, 2046])
def test_a_large_angle_gets_its_segment_of_two_over_pi(exponent, segment):
    shift = 53 * segment + max(exponent - 1077, 0)
    with mpmath.workprec(1400):
        digits = mpmath.floor(mpmath.ldexp(mpmath.frac(mpmath.ldexp(2 / mpmath.pi, shift)), 53))
        wanted = float(mpmath.ldexp(digits, 128 * (exponent >= 1968) - 53 - shift))
    registers = {"v0": [[0] * 64], "v1": [[1 << 31 | exponent << 20] * 64]}
    waves = execute(f"v_trig_preop_f64 v[0:1], v[0:1], {segment}", registers)
    assert np.array([read(waves, each)[0, 0] for each in ("v0", "v1")]).view(np.float64) == wanted


@pytest.mark.parametrize("name", ["v_mul_f16", "v_pk_mul_f16"])
def test_a_product_of_halves_is_flushed_before_it_could_round_up_to_a_normal_one(name):
    def product(mode, a, b):
        return one(f"{name} v0, v1, v2", a, b, mode=mode)

    assert (product(IEEE_MODE, 0x3BFF, 0x0400), product(FLUSHING_MODE, 0x3BFF, 0x0400)) == (0x0400, 0)
    assert product(FLUSHING_MODE, 0x3BFE, 0x0401) == 0x0400  # this one rounds up with any exponent
