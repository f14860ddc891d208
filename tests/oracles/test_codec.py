"""The FP8 codec, held to gfloat."""

import runpy
from pathlib import Path

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat.formats import format_info_ocp_e4m3, format_info_ocp_e5m2
from ml_dtypes import bfloat16

from kernelproof import oracles
from kernelproof.oracles import decode, encode
from support import twins

from ._operands import FORMATS, assert_same_bits, strided

INFO = {
    "e4m3": format_info_ocp_e4m3,
    "e5m2": format_info_ocp_e5m2,
    "e4m3fnuz": gfloat.FormatInfo(
        "e4m3fnuz",
        k=8,
        precision=4,
        bias=8,
        is_signed=True,
        domain=gfloat.Domain.Finite,
        has_nz=False,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=False,
    ),
}
ALL_CODES = np.arange(256, dtype=np.uint8)
DTYPES = [np.float64, np.float32, bfloat16, np.float16]

each_format = pytest.mark.parametrize("fmt", INFO)
each_mode = pytest.mark.parametrize("saturate", [True, False])


def values_of(fmt):
    return np.array([gfloat.decode_float(INFO[fmt], code).fval for code in range(256)])


def assert_encodes_as_gfloat(x, fmt, saturate):
    """Each value but NaN has one code, so equal values with equal signs are equal codes."""
    with np.errstate(all="ignore"):
        wanted = gfloat.round_ndarray(INFO[fmt], x.astype(np.float64), sat=saturate)
    got = encode(x, fmt, saturate)
    assert got.dtype == np.uint8
    assert_same_bits(values_of(fmt)[got], wanted)


def ties(fmt):
    """Every midpoint, with the one past the largest value, where overflow starts."""
    values = values_of(fmt)[:128]
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])
    return (values[:-1] + values[1:]) / 2


@each_format
@each_mode
@pytest.mark.parametrize("dtype", [bfloat16, np.float16])
def test_every_16_bit_pattern(dtype, fmt, saturate):
    assert_encodes_as_gfloat(np.arange(1 << 16, dtype=np.uint16).view(dtype), fmt, saturate)


@each_format
@each_mode
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_tie_and_value_with_its_neighbours(dtype, fmt, saturate):
    """A neighbour differs by one bit at any position, which a lost sticky bit or a second rounding drops."""
    values = values_of(fmt)
    centres = np.concatenate([ties(fmt), values[np.isfinite(values) & (values > 0)]]).astype(dtype)
    integers = centres.view(f"i{centres.itemsize}")
    steps = (1 << np.arange(np.finfo(dtype).nmant)).astype(integers.dtype)[:, None]
    x = np.vstack([integers, integers + steps, integers - steps]).view(dtype)
    assert_encodes_as_gfloat(np.stack([x, -x]), fmt, saturate)


@each_format
@each_mode
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extremes(dtype, fmt, saturate):
    info = np.finfo(dtype)
    x = np.array([0, info.smallest_subnormal, info.tiny, 1e-38, 3.4e38, info.max, np.inf, np.nan], dtype)
    assert_encodes_as_gfloat(np.stack([x, -x]), fmt, saturate)


@each_format
@each_mode
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nan_with_any_payload_stays_nan(dtype, fmt, saturate):
    infinities = np.array([[np.inf], [-np.inf]], dtype).view(f"u{np.dtype(dtype).itemsize}")
    payloads = (1 << np.arange(np.finfo(dtype).nmant)).astype(infinities.dtype)
    assert np.isnan(values_of(fmt)[encode((infinities | payloads).view(dtype), fmt, saturate)]).all()


@pytest.mark.parametrize(
    ("fmt", "value", "saturated", "unsaturated"),
    [
        ("e4m3", 464.0, 448.0, 448.0),
        ("e4m3", 465.0, 448.0, np.nan),
        ("e4m3", -np.inf, -448.0, np.nan),
        ("e4m3", -(2.0**-10), -0.0, -0.0),
        ("e4m3fnuz", 247.0, 240.0, 240.0),
        ("e4m3fnuz", 248.0, 240.0, np.nan),
        ("e4m3fnuz", -(2.0**-11), 0.0, 0.0),
        ("e5m2", 61439.0, 57344.0, 57344.0),
        ("e5m2", -61440.0, -57344.0, -np.inf),
    ],
)
def test_edges_of_the_range(fmt, value, saturated, unsaturated):
    got = [decode(encode(np.float32(value), fmt, saturate), fmt) for saturate in (True, False)]
    assert_same_bits(np.array(got), np.array([saturated, unsaturated], np.float32))


def test_the_default_is_saturating_e4m3():
    assert encode(np.array([1e9, -0.0, 1.0])).tolist() == [0x7E, 0x80, 0x38]
    assert decode(np.uint8(0x7E)) == 448


@each_format
def test_decode_of_every_code(fmt):
    assert_same_bits(decode(ALL_CODES, fmt), values_of(fmt).astype(np.float32))


def test_decode_takes_the_dtype_of_its_format():
    assert_same_bits(decode(ALL_CODES.view(ml_dtypes.float8_e4m3fn)), decode(ALL_CODES))


@pytest.mark.parametrize("fmt", FORMATS)
def test_the_twin_codec_is_gfloats_too(fmt):
    values = values_of(fmt)
    assert_same_bits(np.array([twins.decode(code, fmt) for code in range(256)]), values)
    x = np.concatenate([ties(fmt), np.nextafter(ties(fmt), 0), np.nextafter(ties(fmt), 1e9), [np.inf]])
    x = np.concatenate([x, -x, values])
    wanted = np.array([gfloat.round_float(INFO[fmt], float(value), sat=True) for value in x])
    assert_same_bits(values[[twins.encode(float(value), fmt) for value in x]], wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (2, 3, 5)])
def test_shape_is_kept(shape, dtype):
    codes = encode(np.full(shape, 1.5, dtype))
    assert isinstance(codes, np.ndarray)
    assert_same_bits(codes, np.full(shape, 0x3C, np.uint8))
    assert isinstance(decode(codes), np.ndarray)
    assert_same_bits(decode(codes), np.full(shape, 1.5, np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(100_003,), (317, 331)])
def test_large_strided_read_only_input(shape, dtype):
    x = strided((np.random.default_rng(0).standard_normal(shape) * 100).astype(dtype))
    x.flags.writeable = False
    assert_encodes_as_gfloat(x, "e4m3", True)
    codes = encode(x)
    assert_same_bits(decode(strided(codes)), values_of("e4m3")[codes].astype(np.float32))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_either_byte_order(dtype):
    x = np.linspace(-500, 500, 101).astype(dtype)
    assert_same_bits(encode(x.astype(x.dtype.newbyteorder())), encode(x))


def test_changing_a_result_leaves_later_results_alone():
    decode(ALL_CODES)[:] = 0
    encode(np.ones(1))[:] = 0
    assert decode(encode(np.ones(1))) == 1


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (encode, (np.ones(2), "e3m4"), "unknown FP8 format 'e3m4'.*e4m3, e4m3fnuz, e5m2"),
        (decode, (ALL_CODES, "E4M3"), "unknown FP8 format 'E4M3'"),
        (encode, (np.ones(2, np.int32),), "x must be float64, .* not int32"),
        (encode, (np.ones(2, np.complex64),), "not complex64"),
        (encode, (None,), "not object"),
        (decode, (np.ones(2, np.int8),), "codes must be uint8 .* not INT8"),
        (decode, (np.ones(2, np.float32),), "not FLOAT32"),
        (decode, (np.ones(2, ml_dtypes.float8_e5m2),), "of E4M3, not FLOAT8_E5M2"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)


def run_float32_check():
    tool = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "check_all_float32.py"))
    return tool["main"](["--stride", "65521"])


def test_the_float32_check_passes_on_a_sample(capsys):
    assert run_float32_check() == 0
    assert capsys.readouterr().out.count("65,552 patterns, 0 mismatches") == 6


def test_the_float32_check_fails_a_codec_that_does_not_saturate(monkeypatch, capsys):
    monkeypatch.setattr(oracles, "encode", lambda x, fmt, saturate: encode(x, fmt, False))
    assert run_float32_check() == 1
    assert "gives 0x7f, not 0x7e" in capsys.readouterr().out
