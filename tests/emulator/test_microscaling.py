"""Block-scaled matrix instructions, the converts of FP4 and FP6, and Triton's code that uses them."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from kernelproof._emulated_gpu import emulating
from support.assembly import IEEE_MODE, execute, read
from support.narrow_adder import narrow_pass

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of NumPy, on edge values
# In the order of their codes in an instruction.
FORMATS = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def draw(name, shape, rng):
    """Gives finite values of any code."""
    values = rng.integers(1 << ml_dtypes.finfo(FORMATS[name]).bits, size=shape, dtype=np.uint8)
    values[~np.isfinite(values.view(FORMATS[name]))] = 0
    return values.view(FORMATS[name])


def packed(values):
    """Gives the bytes of each row, with its first value in the lowest bits."""
    bits = values.view(np.uint8)[..., None] >> np.arange(ml_dtypes.finfo(values.dtype).bits) & 1
    return np.packbits(bits.reshape(len(values), -1), axis=1, bitorder="little")


def multiply(a, b, c, scales=None, picks=(0, 0), mode=IEEE_MODE):
    """Runs one MFMA on [row, k] and [column, k], and their scales, laid out as the CDNA4 guide has them."""
    (size, depth), registers, texts = a.shape, {}, []
    for first, factor in (0, a), (8, b):
        run = 16 if ml_dtypes.finfo(factor.dtype).bits == 8 else 32
        lanes = factor.reshape(size, -1, 64 // size, run).transpose(2, 0, 1, 3).reshape(64, 32)
        words = packed(lanes).view(np.uint32).T.copy()
        registers |= {f"v{first + i}": word for i, word in enumerate(words)}
        texts.append(f"v[{first}:{first + len(words) - 1}]")
    words = c.reshape(-1, 64 // size, 4, size).swapaxes(1, 2).reshape(-1, 64)
    registers |= {f"v{16 + i}": word for i, word in enumerate(words)}
    sums, codes = f"v[16:{15 + len(words)}]", [list(FORMATS.values()).index(x.dtype) for x in (a, b)]
    text = f"f32_{size}x{size}x{depth}_f8f6f4 {sums}, {texts[0]}, {texts[1]}, {sums}"
    if scales:
        for name, scale, pick in zip(("v40", "v41"), scales, picks, strict=True):
            registers[name] = scale.T.astype(np.uint32).ravel() << 8 * pick | ~np.uint32(0xFF << 8 * pick)
        low, high = (f"[{picks[0] >> bit & 1},{picks[1] >> bit & 1},0]" for bit in (0, 1))
        text = f"scale_{text}, v40, v41 op_sel:{low} op_sel_hi:{high}"
    waves = execute(f"v_mfma_{text} cbsz:{codes[0]} blgp:{codes[1]}", registers, mode=mode)
    words = np.stack([read(waves, f"v{16 + i}", np.float32)[0] for i in range(len(words))])
    return words.reshape(-1, 4, 64 // size, size).swapaxes(1, 2).reshape(size, size)


def added(a, b, c, a_scales, b_scales):
    """A pass takes 16 products if either factor is FP8, and else a whole block."""
    formats = [ml_dtypes.finfo(each.dtype) for each in (a, b)]
    length = 16 if any(each.bits == 8 for each in formats) else 32
    least, total = [float(each.smallest_normal) for each in formats], float(c)
    for k in range(0, len(a), length):
        scale = Fraction(2) ** (int(a_scales[k // 32]) + int(b_scales[k // 32]) - 254)
        x, y = (each[k : k + length].astype(float).tolist() for each in (a, b))
        total = narrow_pass(x, y, total, least, scale)
    return total


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize("names", list(itertools.product(FORMATS, repeat=2)), ids="-".join)
def test_every_pair_of_formats_adds_as_rocjitsu_describes(names, size):
    rng, depth = np.random.default_rng([size, *"".join(names).encode()]), 2048 // size
    a, b = (draw(name, (size, depth), rng) for name in names)
    a[0, :32] = 0  # its scale must not push the accumulator aside
    # There are no scales, usual ones, ones whose sums are subnormal, and ones from both ends.
    for ranges in (None, [(118, 132)] * 2, [(50, 60)] * 2, [(0, 30), (240, 255)]):
        scales = [rng.integers(*each, (size, depth // 32)) for each in ranges or [(127, 128)] * 2]
        scales[0][0, 0] = 254 if ranges else 127
        unit = 2.0 ** (np.median(scales[0]) + np.median(scales[1]) - 254)
        c = (rng.standard_normal((size, size)) * unit).astype(np.float32)
        got = multiply(a, b, c, ranges and scales, rng.integers(4, size=2).tolist())
        for i, j in [(0, 0), *rng.integers(size, size=(3, 2))]:
            assert got[i, j] == added(a[i], b[j], c[i, j], scales[0][i], scales[1][j]), ranges


def test_a_nan_scale_poisons_even_zeros_and_only_a_sum_can_overflow():
    a, b = np.ones((2, 16, 128), FORMATS["e2m1"])
    scales = np.full((2, 16, 4), 127)
    a[0], scales[0, 0, 1] = 0, 255
    scales[0, 1, 0] = 254
    a[2, :16], a[2, 16:32], scales[0, 2, 0] = 6, -6, 254
    c = np.zeros((16, 16), np.float32)
    np.testing.assert_equal(multiply(a, b, c, list(scales))[:4, 0], [np.nan, np.inf, 96, 128])
    saturated = multiply(a, b, c, list(scales), mode=IEEE_MODE | 1 << 23)
    np.testing.assert_equal(saturated[:4, 0], [0, np.finfo(np.float32).max, 96, 128])


@pytest.mark.parametrize(
    ("text", "width", "exponent_bits"),
    [
        ("pk_fp4_bf16 v16, v0", 4, 2),
        *((f"pk32_{x}6_bf16 v[16:21], v[0:15]", 6, n) for x, n in (("fp", 2), ("bf", 3))),
    ],
)
def test_every_bf16_goes_to_the_nearest_code_and_a_tie_to_the_even_one(text, width, exponent_bits):
    """The codes' values are worked out as the OCP's specification gives them."""
    codes, steps = np.arange(1 << width - 1), 1 << width - 1 - exponent_bits
    exponent, bias = codes // steps, (1 << exponent_bits - 1) - 1
    values = (codes % steps / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    bits = np.minimum(np.arange(1 << 15, dtype=np.uint32), 0x7F80)  # up to infinity
    distance = np.abs(np.minimum((bits << 16).view(np.float32) / 8, values[-1])[:, None] - values)
    wanted = np.lexsort((np.broadcast_to(codes % 2, distance.shape), distance))[:, 0]
    registers = {f"v{n}": (bits | (bits | 0x8000) << 16).reshape(-1, 64) for n in range(16)}
    waves = execute(f"v_cvt_scalef32_{text}, s0", registers | {"s0": np.full(1, 8, np.float32)})
    found = read(waves, "v16").ravel() % (1 << 2 * width)
    np.testing.assert_array_equal(found, wanted | (wanted | 1 << width - 1) << width)


@pytest.mark.parametrize(("value", "scale"), [(-np.nan, 1), (-1, np.inf)], ids=["value", "scale"])
def test_what_a_nan_becomes_in_fp4_is_unpinned(value, scale):
    registers = {f"v{n}": np.full((1, 64), x, np.float32) for n, x in enumerate((value, scale, 0))}
    text = "v_cvt_scalef32_pk_fp4_f32 v2, v0, v0, v1"
    for is_other, byte in (False, 0xFF), (True, 0):
        waves = execute(text, registers, other_rounding=is_other)
        assert set(read(waves, "v2")[0]) == {byte}
        assert waves.batch.rounding.unpinned == {"v_cvt_scalef32_pk_fp4_f32"}
    registers["v0"][0, 0], registers["v1"][0, 0] = 2.5, 1
    waves = execute(text, registers | {"exec_lo": 1, "exec_hi": 0})
    assert read(waves, "v2")[0, 0] == 0x44 and not waves.batch.rounding.unpinned


@triton.jit
def _tile(x, row, k, K: tl.constexpr, BLOCK: tl.constexpr, SHARE: tl.constexpr):
    """Loads a block of K from each row, in which `SHARE` values have one item between them."""
    return tl.load(x + row[:, None] * (K // SHARE) + k // SHARE + tl.arange(0, BLOCK // SHARE))


@triton.jit
def gemm(a, b, a_scales, b_scales, out, m, K: tl.constexpr, A: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 64)
    total = tl.zeros((32, 64), tl.float32)
    for k in range(0, K, BLOCK):
        x = _tile(a, row % m, k, K, BLOCK, 2 if A == "e2m1" else 1)
        x_scale = None if A == "bf16" else _tile(a_scales, row % m, k, K, BLOCK, 32)
        y, y_scale = _tile(b, column, k, K, BLOCK, 2), _tile(b_scales, column, k, K, BLOCK, 32)
        total = tl.dot_scaled(x, x_scale, A, y.T, y_scale, "e2m1", total)
    tl.store(out + row[:, None] * 64 + column, total, mask=row[:, None] < m)


@pytest.mark.parametrize(
    ("activations", "size", "instruction"),
    [
        ("e2m1", 16, "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("e2m1", 32, "v_mfma_scale_f32_32x32x64_f8f6f4"),
        ("e4m3", 16, "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("bf16", 16, "v_cvt_scalef32_pk_bf16_fp4"),
    ],
)
def test_a_triton_gemm_with_mxfp4_weights_is_exact(activations, size, instruction):
    """All values are those of FP4, and the scales lie so near each other that no sum is rounded."""
    rng, m, n, k = np.random.default_rng(0), 45, 64, 256
    (a, a_scales), (b, b_scales) = (
        (draw("e2m1", (rows, k), rng), rng.integers(124, 128, (rows, k // 32), np.uint8)) for rows in (m, n)
    )
    x, y = (v.astype(float) * 2.0 ** (s.repeat(32, 1) - 127.0) for v, s in ((a, a_scales), (b, b_scales)))
    if activations == "bf16":
        first = torch.from_numpy(x).bfloat16()
    else:
        first = torch.from_numpy(packed(a.astype(float).astype(FORMATS[activations])))
    others, out = map(torch.from_numpy, (packed(b), a_scales, b_scales)), torch.zeros(m, n)
    with emulating("gfx950"):
        compiled = gemm[(2,)](first, *others, out, m, k, activations, 128, matrix_instr_nonkdim=size)
    assert instruction in compiled.asm["amdgcn"]
    np.testing.assert_array_equal(out.numpy(), x @ y.T)


@triton.jit
def gemm_packed_along_n(a, b, a_scales, b_scales, out):
    row = tl.arange(0, 64)
    x, y = _tile(a, row, 0, 128, 128, 2), _tile(b, tl.arange(0, 128), 0, 64, 64, 2)
    x_scale, y_scale = _tile(a_scales, row, 0, 128, 128, 32), _tile(b_scales, row, 0, 128, 128, 32)
    tl.store(
        out + row[:, None] * 64 + row, tl.dot_scaled(x, x_scale, "e2m1", y, y_scale, "e2m1", rhs_k_pack=False)
    )


def test_weights_that_are_packed_along_n_are_transposed_in_lds():
    rng, out = np.random.default_rng(0), torch.zeros(64, 64)
    a, b = draw("e2m1", (64, 128), rng), draw("e2m1", (128, 64), rng)
    ones = torch.full((64, 4), 127, dtype=torch.uint8)
    with emulating("gfx950"):
        compiled = gemm_packed_along_n[(1,)](*(torch.from_numpy(packed(x)) for x in (a, b)), ones, ones, out)
    assert "ds_read_b64_tr_b4" in compiled.asm["amdgcn"]
    np.testing.assert_array_equal(out.numpy(), a.astype(float) @ b.astype(float))
