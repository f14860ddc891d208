"""The golden vectors of the microscaling formats, read as the manual says, with others' codecs."""

import math
from collections import Counter

import ml_dtypes
import numpy as np

from kernelproof._mx_vectors import vectors
from kernelproof.oracles._layouts import SWIZZLES, offsets
from support.running import kernelproof

DTYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
HEAD, *LINES = vectors().splitlines()


def lines_of(action):
    """Gives the rule, format, inputs, outputs and kind of each."""
    rows = [line.split() for line in LINES if line.startswith(action)]
    assert rows
    for word, name, *lists, kind in rows:
        yield word.partition("-")[2], name, *([int(n, 16) for n in each.split(",")] for each in lists), kind


def floats(patterns):
    return np.uint32(patterns).view("f4")


def element_of(name):
    return DTYPES[name.partition("-")[2] or "e2m1"]


def rounded(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(dtype)


def scale_of(amax, rule, dtype):
    if math.isnan(amax) or not amax:
        return 255 if amax else 0
    info, exponent = ml_dtypes.finfo(dtype), math.floor(math.log2(amax))
    m, emax = amax / 2.0**exponent, info.maxexp - 1
    more = {
        "floor": False,
        "ceil": m > 1,
        "rceil": m * 2**emax > float(info.max),
        "even": round(m * 2**info.nmant) == 2 << info.nmant,
        "even-fp4": m >= 1.75,
        "half": m >= 1.5,
    }
    return max(exponent - emax + more[rule] + 127, 0)


def codes_in(packed, dtype):
    width, number = ml_dtypes.finfo(dtype).bits, int.from_bytes(bytes(packed), "little")
    return np.uint8([(number >> shift) % (1 << width) for shift in range(0, 8 * len(packed), width)]).view(
        dtype
    )


def test_every_code_and_every_tie_is_there_and_agrees_with_ml_dtypes():
    assert HEAD.split() == ["kernelproof-mx-vectors", "1", str(len(LINES))]
    assert max(len(word) for line in LINES for word in line.split()) < 300
    decoded, encoded = list(lines_of("decode")), list(lines_of("encode"))
    assert Counter(row[1] for row in decoded) == {"e2m1": 16, "e2m3": 64, "e3m2": 64, "e8m0": 256}
    for _, name, code, wanted, kind in decoded:
        value = np.uint8(code).view(DTYPES[name]).astype("f4")
        assert np.isnan(value[0]) if kind == "nan" else value.view("u4").tolist() == wanted
    for _, name, given, wanted, _ in encoded:
        assert floats(given).astype(DTYPES[name]).view("u1").tolist() == wanted
    for name in ("e2m1", "e2m3", "e3m2"):
        values = np.unique(floats([row[3] for row in decoded if row[1] == name]))
        assert set((values[:-1] + values[1:]) / 2) <= {floats(row[2])[0] for row in encoded if row[1] == name}


def test_the_scales_follow_their_rules_and_tell_them_apart():
    of_e4m3 = {}
    for rule, name, given, wanted, _ in lines_of("scale"):
        assert [scale_of(float(floats(given)[0]), rule, element_of(name))] == wanted
        of_e4m3[rule] = of_e4m3.get(rule, ()) + tuple(wanted) * (name == "mxfp8-e4m3")
    assert len(set(of_e4m3.values())) == 6


def test_blocks_are_quantized_and_packed():
    for rule, name, given, (scale, *packed), _ in lines_of("quantize"):
        x, dtype = floats(given), element_of(name)
        if name == "nvfp4":
            g, x = x[0], x[1:]
            wanted = rounded(np.abs(x).max() / 6 / g, DTYPES["e4m3"])
            assert wanted.view("u1") == scale
            divisor = wanted.astype("f4") * g
        else:
            assert scale_of(float(np.abs(x).max()), rule, dtype) == scale
            divisor = np.float32(2.0 ** (scale - 127))
        assert len(x) == (16 if name == "nvfp4" else 32)
        for scaled in (x / divisor, x * (1 / divisor)):  # a float32 kernel may do either
            assert rounded(scaled, dtype).tobytes() == codes_in(packed, dtype).tobytes()


def test_blocks_are_unpacked_and_dequantized():
    for _, name, (scale, *packed), wanted, _ in lines_of("dequantize"):
        factor = np.uint8(scale).view(DTYPES["e4m3" if name == "nvfp4" else "e8m0"]).astype("f4")
        assert (codes_in(packed, element_of(name)).astype("f4") * factor).view("u4").tolist() == wanted


def test_each_swizzle_has_its_offsets():
    rows = list(lines_of("offsets"))
    assert Counter(row[1] for row in rows) == dict.fromkeys(SWIZZLES, 32 + 288)
    for _, name, (height, width, row), wanted, _ in rows:
        assert offsets(SWIZZLES[name], height, width)[row].tolist() == wanted


def test_they_do_not_replace_the_vectors_of_fp8_unasked(tmp_path):
    (path := tmp_path / "out.txt").write_text("kernelproof-vectors 1 0\n")
    done = kernelproof("vectors", "--microscaling", path, cwd=tmp_path)
    assert done.returncode == 2 and path.read_text() == "kernelproof-vectors 1 0\n"
    for more in (["--force"], []):
        assert kernelproof("vectors", "--microscaling", path, *more, cwd=tmp_path).returncode == 0
        assert path.read_text() == vectors()
