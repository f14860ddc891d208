"""The microscaling formats, against ml_dtypes, gfloat and torchao."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats

from kernelproof.oracles._codec import encode_as
from kernelproof.oracles._formats import BF16, E2M1, E2M3, E3M2, E8M0, F16, F32, F64, FORMATS
from kernelproof.oracles._layouts import SWIZZLES, offsets, pack, unpack
from kernelproof.oracles._microscaling import (
    MX_FORMATS,
    MXFP4,
    NVFP4,
    RULES,
    dequantize,
    nvfp4_global_scale,
    quantize_mx,
    quantize_nvfp4,
    shared_scale,
)

PATTERNS = np.arange(1 << 16, dtype=np.uint16)
AMAXES = PATTERNS[:0x7F80].view(BF16).astype(F32)  # every finite bfloat16 from +0 up
SCALES = np.arange(1, 1 + 300 * 11).reshape(300, 11)
elements = pytest.mark.parametrize("fmt", [E2M1, E2M3, E3M2], ids=lambda fmt: fmt.name)
mx_formats = pytest.mark.parametrize("fmt", MX_FORMATS, ids=lambda fmt: fmt.name)


def in_gfloat(fmt):
    return getattr(formats, f"format_info_ocp_{fmt.name}")


def same(ours, theirs):
    """The sign of a zero counts, and that of a NaN does not."""
    numbers = ~np.isnan(ours)
    return np.array_equal(ours, theirs, equal_nan=True) and np.array_equal(
        np.signbit(ours[numbers]), np.signbit(theirs[numbers])
    )


def blocks_under(amaxes, size):
    """A block for each amax, whose other elements are bfloat16 values up to 8 binades below it."""
    rng = np.random.default_rng(0)
    tops = amaxes.astype(BF16).view(np.uint16).astype(np.int64)[:, None]
    below = rng.integers(0, 1024, (len(amaxes), size)) * (np.arange(size) != tops % size)
    signs = rng.integers(0, 2, below.shape) << 15
    return (np.maximum(tops - below, 0) | signs).astype(np.uint16).view(BF16).astype(F32)


@pytest.fixture(scope="module")
def torchao(tmp_path_factory):
    """What torchao was given, and its results."""
    if not find_spec("torchao") and not os.environ.get("CI"):
        pytest.skip("torchao is not installed")
    given = {
        "mx": blocks_under(AMAXES, 32),
        "nvfp4-patterns": blocks_under(AMAXES[(AMAXES >= 2.0**-12) & (AMAXES <= 2688)], 16),  # so g is 1
        "nvfp4-normal": np.random.default_rng(1).standard_normal((256, 512), F32),
        "scales": SCALES,
    }
    folder = tmp_path_factory.mktemp("torchao")
    np.savez(folder / "given.npz", **given)
    script = Path(__file__).with_name("_torchao.py")
    subprocess.run([sys.executable, script, "given.npz", "results.npz"], cwd=folder, check=True, timeout=600)
    with np.load(folder / "results.npz") as results:
        return given | dict(results)


@pytest.mark.parametrize(("fmt", "count"), [(E2M1, 16), (E2M3, 64), (E3M2, 64), (E8M0, 256)])
def test_every_code_has_the_value_that_ml_dtypes_and_gfloat_give_it(fmt, count):
    codes = np.arange(count, dtype=np.uint8)
    assert same(fmt.values[:count], codes.view(fmt.dtype).astype(F64))
    assert same(
        fmt.values[:count], np.array([gfloat.decode_float(in_gfloat(fmt), i).fval for i in range(count)])
    )


@pytest.mark.parametrize("fmt", [E2M1, E2M3, E3M2, *FORMATS.values()], ids=lambda fmt: fmt.name)
def test_the_width_and_range_of_a_format(fmt):
    info = ml_dtypes.finfo(fmt.dtype)
    assert (fmt.bits, fmt.max, fmt.emax) == (info.bits, float(info.max), info.maxexp - 1)


@elements
def test_every_16_bit_value_and_its_float32_neighbours_round_as_in_ml_dtypes_and_gfloat(fmt):
    for dtype in (BF16, F16):
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = PATTERNS.view(dtype)[~np.isnan(PATTERNS.view(dtype))]
            wide = narrow.astype(F32)
            around = [np.nextafter(wide, F32.type(side)) for side in (-np.inf, np.inf)]
        for x in (narrow, wide, *around):
            codes = encode_as(x, fmt)
            assert np.array_equal(codes, x.astype(F32).astype(fmt.dtype).view(np.uint8))
            clipped = np.clip(x.astype(F64), -1e6, 1e6)
            assert same(fmt.values[codes], gfloat.round_ndarray(in_gfloat(fmt), clipped, sat=True))


@pytest.mark.parametrize(
    ("rule", "in_e2m1", "in_e4m3", "at_the_step"),
    [
        ("floor", 2, 2, True),
        ("ceil", 1, 1, False),
        ("rceil", 1.5, 1.75, False),
        ("even", 1.75, 1.9375, True),
        ("even-fp4", 1.75, 1.75, True),
        ("half", 1.5, 1.5, True),
    ],
)
def test_where_each_rule_steps_in_every_binade(rule, in_e2m1, in_e4m3, at_the_step):
    exponents = np.arange(-118, 127)
    for element, emax, step in ((E2M1, 2, in_e2m1), (FORMATS["e4m3"], 8, in_e4m3)):
        amax = np.ldexp(F32.type(step), exponents)
        for x, more in ((np.nextafter(amax, 0), 0), (amax, at_the_step), (np.nextafter(amax, np.inf), 1)):
            assert np.array_equal(shared_scale(x, element, RULES[rule]), exponents - emax + 127 + more)


@mx_formats
@pytest.mark.parametrize("rule", RULES)
def test_blocks_that_are_zero_tiny_or_not_finite(fmt, rule):
    x = np.zeros((4, 32), F32)
    x[:, 5] = -0.0, 2.0**-127, np.nan, -np.inf
    codes, scales = quantize_mx(x, fmt, RULES[rule])
    assert scales.tolist() == [[0], [0], [255], [255]]
    values = dequantize(codes, scales, fmt)
    assert same(values[:2], x[:2]) and np.isnan(values[2:]).all()


@mx_formats
def test_blocks_under_floor_are_those_of_gfloat(fmt):
    theirs = getattr(formats, f"format_info_{fmt.name.replace('-', '_')}{'_e2m1' * (fmt is MXFP4)}")
    x = blocks_under(AMAXES[::251], theirs.k)
    wanted = [gfloat.quantize_block(theirs, block.astype(F64), gfloat.compute_scale_amax) for block in x]
    assert same(dequantize(*quantize_mx(x, fmt, RULES["floor"]), fmt), np.array(wanted))


@mx_formats
@pytest.mark.parametrize("rule", ["floor", "ceil", "rceil", "even"])
def test_a_block_for_every_bfloat16_amax_is_that_of_torchao(torchao, fmt, rule):
    codes, scales = quantize_mx(torchao["mx"], fmt, RULES[rule])
    their_codes, their_scales = (torchao[f"{fmt.name} {rule} {part}"] for part in ("codes", "scales"))
    assert np.array_equal(scales, their_scales)
    # Under the least scale torchao divides by 2^-126 or by 1, so gfloat judges those blocks.
    usual = scales[:, 0] > 0
    assert np.array_equal((pack(codes, E2M1) if fmt is MXFP4 else codes)[usual], their_codes[usual])


@mx_formats
def test_torchao_reads_its_blocks_as_we_do(torchao, fmt):
    codes, scales = (torchao[f"{fmt.name} floor {part}"] for part in ("codes", "scales"))
    values = dequantize(unpack(codes, E2M1) if fmt is MXFP4 else codes, scales, fmt)
    assert same(values.astype(F32), torchao[f"{fmt.name} values"])


@pytest.mark.parametrize("name", ["nvfp4-patterns", "nvfp4-normal"])
def test_nvfp4_is_that_of_torchao_but_for_ties(torchao, name):
    x, g = torchao[name], float(torchao[f"{name} g"])
    codes, scales = quantize_nvfp4(x, g, least_scale=2.0**-6)
    assert nvfp4_global_scale(x) == g and np.array_equal(scales, torchao[f"{name} scales"])
    # torchao multiplies by a rounded reciprocal, which can move an exact tie to either side.
    theirs = unpack(torchao[f"{name} codes"], E2M1)
    divisors = np.repeat(NVFP4.scale.values[scales], 16, axis=1) * g
    is_tie = (E2M1.values[codes] + E2M1.values[theirs]) / 2 * divisors == x
    assert ((codes == theirs) | (is_tie & (codes % 2 == 0) & (np.frexp(divisors)[0] != 0.5))).all()


def test_nvfp4_codes_are_chosen_for_the_rounded_scale():
    x = np.zeros((3, 16), F32)
    x[:, :2] = [6.3125, 5.1875], [1e-4, -1e-4], [1e6, -448]
    codes, scales = quantize_nvfp4(x, 1.0)
    assert NVFP4.scale.values[scales].tolist() == [[1], [0], [448]]
    assert same(E2M1.values[codes[:, :2]], np.array([[6, 6], [0.0, -0.0], [6, -1]]))


def test_the_128x4_swizzle_is_that_of_torchao(torchao):
    swizzled = np.zeros_like(torchao["swizzled"])
    swizzled[offsets(SWIZZLES["nvidia-128x4"], *SCALES.shape)] = SCALES
    assert np.array_equal(swizzled, torchao["swizzled"])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: quantize_mx(np.ones((2, 48)), MXFP4, RULES["floor"]), "multiple of 32, not 48"),
        (lambda: quantize_nvfp4(np.ones(16), 0.0), "g must be at least"),
        (lambda: dequantize(np.ones((2, 32), "u1"), np.ones((1, 1), "u1"), MXFP4), r"shape \[2, 1\]"),
    ],
)
def test_what_does_not_fit_is_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
