"""The matrix and dot instructions, bit for bit, against `mmasim`'s models of probed hardware."""

import math
import re
import zlib

import numpy as np
import pytest
import torch
from emulator.pseudocode.values import fma, real
from mmasim.amd.isa_mfma import cdna3_mfma_suffix
from mmasim.arithmetic import fdpa

from kernelproof._emulator.instructions.table import BUILDERS
from support.assembly import IEEE_MODE, execute, read
from support.narrow_adder import narrow_pass

SATURATING_MODE = IEEE_MODE | 1 << 23
MATRIX = [name for name in BUILDERS if name.startswith("v_mfma")]
ON_GFX942 = [f"v_mfma_{each}" for each in cdna3_mfma_suffix if f"v_mfma_{each}" in BUILDERS]
_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "xf32": torch.float32}
_TYPES |= {"f64": torch.float64, "i8": torch.int8, "i32": torch.int32}
_FP8 = {
    "gfx942": {"fp8": torch.float8_e4m3fnuz, "bf8": torch.float8_e5m2fnuz},
    "gfx950": {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2},
}
# Operands are like a model's, far apart in size, of any bits, tiny, or padded with zeros.
KINDS = ["usual", "wide", "any", "tiny", "padded"]


def draw(dtype, shape, kind, rng):
    bits = torch.from_numpy(rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8)).view(dtype)[..., 0]
    if not dtype.is_floating_point:
        return bits
    values = rng.standard_normal(shape) * (rng.random(shape) > 0.1)
    if kind == "wide":
        values *= 2.0 ** rng.integers(-12, 6, shape)
    elif kind == "tiny":
        values *= torch.finfo(dtype).smallest_normal ** rng.choice([1, 0.5], shape)
    elif kind == "padded":
        values[:, 3:] = 0
    elif kind == "any":  # a few of any bits, since one NaN would hide all else
        values = np.where(rng.random(shape) < 0.06, bits.double().numpy(), values)
        values = np.where(rng.random(shape) < 0.004, rng.choice([np.inf, -np.inf, np.nan], shape), values)
    return torch.from_numpy(values).to(dtype)


class Product:
    """An instruction's operands as matrices, [block, row, k], and in registers as the manual has them."""

    def __init__(self, name, architecture, kind, formats=None):
        result, size, depth, blocks, types = re.search(
            r"_([fi]\d\d)_(\d+)x\d+x(\d+)_(?:(\d+)b_)?(\w+)", name
        ).groups(1)
        self.name, self.architecture, self.size, self.blocks = name, architecture, int(size), int(blocks)
        self.formats = formats or (types.split("_") * 2)[:2]
        dtypes, rng = _TYPES | _FP8[architecture], np.random.default_rng(zlib.crc32(f"{name}{kind}".encode()))
        self.a, self.b = (
            draw(dtypes[each], (self.blocks, self.size, int(depth)), kind, rng) for each in self.formats
        )
        self.c = draw(
            dtypes[result], (self.blocks, self.size, self.size), "wide" if kind == "padded" else kind, rng
        )

    def _factor_registers(self, matrix):
        run = min(matrix.numel() // 64, 16 // matrix.itemsize)
        runs, lanes = 64 // (self.size * self.blocks), [[] for _ in range(64)]
        for block, row, start in np.ndindex(self.blocks, self.size, matrix.shape[2] // run):
            lanes[(start % runs * self.blocks + block) * self.size + row].append(
                matrix[block, row, start * run :][:run]
            )
        return (
            torch.stack([torch.cat([part.view(torch.uint8) for part in each]) for each in lanes])
            .numpy()
            .view(np.uint32)
            .T
        )

    def _places(self):
        """Gives the item and the lane of each element of C."""
        block, row, column = np.indices(self.c.shape)
        height = 1 if self.c.dtype == torch.float64 else 4
        tile = (block * self.size + row) // height
        return tile // (64 // self.size) * height + row % height, tile % (
            64 // self.size
        ) * self.size + column

    def run(self, mode=IEEE_MODE, modifiers=""):
        a, b, (items, lanes) = self._factor_registers(self.a), self._factor_registers(self.b), self._places()
        c = np.empty((64, items.max() + 1), self.c.numpy().dtype)
        c[lanes, items] = self.c.numpy()
        operands = {0: a, 8: b, 16: c.view(np.uint32).T}
        registers = {
            f"v{first + i}": word.copy() for first, words in operands.items() for i, word in enumerate(words)
        }
        texts = [f"v[{first}:{first + len(words) - 1}]" for first, words in operands.items()]
        text = f"{self.name} {texts[2]}, {', '.join(texts)}{', v60, v60' * ('scale' in self.name)}"
        if "f8f6f4" in self.name:
            text += f" cbsz:{int(self.formats[0] == 'bf8')} blgp:{int(self.formats[1] == 'bf8')}"
        waves = execute(f"{text} {modifiers}", registers | {"v60": [[127] * 64]}, self.architecture, mode)
        self.unpinned = waves.batch.rounding.unpinned
        words = np.stack([read(waves, f"v{16 + i}")[0] for i in range(len(operands[16]))], axis=1)
        return torch.from_numpy(words.view(c.dtype)[lanes, items])

    def pairs(self):
        """Gives the factors as [block, row, column, k]."""
        return torch.broadcast_tensors(self.a[:, :, None], self.b[:, None])


def assert_same(got, wanted):
    """NaNs are alike, and a sum of zeros is +0, as hardware has it."""
    same = (got == wanted) | (got.isnan() & wanted.isnan())
    assert same.all(), (
        f"{int((~same).sum())} differ: {got[~same][:3].tolist()}, not {wanted[~same][:3].tolist()}"
    )


def probed(a, b, c, length=8):
    """Adds as mmasim's CDNA3 does, but keeps an infinite or NaN accumulator, as an MI300X does."""
    if a.itemsize > 1:
        return fdpa.MMA_TR_FDPA(24, 31, "RNE-FP32", 4 if a.itemsize == 4 else length).dpa(a, b, c)
    plain = (a.double() * b.double()).sum(-1) + c
    return torch.where(
        plain.isfinite(), fdpa.MMA_GTR_FDPA(24, 31, "RNE-FP32", 16).dpa(a, b, c), plain.float()
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [each for each in ON_GFX942 if not re.search("_f(32|64)$", each)])
def test_gfx942_adds_as_mmasim_does(name, kind):
    product = Product(name, "gfx942", kind)
    assert_same(product.run(), probed(*product.pairs(), product.c))
    assert not product.unpinned


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [each for each in MATRIX if each.endswith("f16")])
def test_gfx950_adds_halves_as_gfx942_does(name, kind):
    product = Product(name, "gfx950", kind)
    assert_same(product.run(), probed(*product.pairs(), product.c))
    assert not product.unpinned


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
@pytest.mark.parametrize("name", [each for each in ON_GFX942 if re.search("_f(32|64)$", each)])
def test_wide_floats_take_one_fma_after_another(name, architecture):
    product = Product(name, architecture, "wide")
    got, (a, b), width = product.run(), product.pairs(), 8 * product.c.itemsize
    for place in list(np.ndindex(got.shape))[::13]:
        total = real(product.c[place].item(), width)
        for x, y in zip(a[place].tolist(), b[place].tolist(), strict=True):
            total = fma(real(x, width), real(y, width), total)
        assert got[place] == total.number
    assert not product.unpinned


@pytest.mark.parametrize(
    ("a", "b", "c", "kept"),
    [
        (2.0**-130, 2.0**100, 0, 2.0**-28),
        (2.0**-70, 2.0**-70, 0, 2.0**-138),
        (2.0**-63, 2.0**-63, 2.0**-127, None),
    ],
)
def test_a_flushing_mode_applies_to_float32_products(a, b, c, kept):
    product = Product("v_mfma_f32_16x16x4_f32", "gfx950", "usual")
    product.a[:], product.b[:], product.c[:] = a, b, c
    assert (product.run() == (kept or 4.5 * 2.0**-126)).all()
    assert (product.run(mode=0x300) == (0 if kept else 4 * 2.0**-126)).all()


def test_gfx950_lets_a_float32_product_overflow_in_a_saturating_mode():
    product = Product("v_mfma_f32_16x16x4_f32", "gfx950", "usual")
    product.a[:], product.b[:] = 2.0**127, 2
    assert (product.run(SATURATING_MODE) == math.inf).all()


@pytest.mark.parametrize("name", [each for each in MATRIX if re.search(r"\db_", each)])
def test_one_block_of_a_is_broadcast_to_its_neighbours(name):
    for size in range(1, Product(name, "gfx942", "usual").blocks.bit_length()):
        product, chosen = Product(name, "gfx942", "usual"), (1 << size) - 1 & 0b0101
        got = product.run(modifiers=f"cbsz:{size} abid:{chosen}")
        product.a = product.a[chosen :: 1 << size].repeat_interleave(1 << size, 0)
        assert torch.equal(got, product.run())


@pytest.mark.parametrize("name", [each for each in MATRIX if each.endswith("i8")])
def test_integers_wrap(name):
    product = Product(name, "gfx950", "any")
    assert torch.equal(product.run(), (product.a.long() @ product.b.long().mT + product.c).int())


@pytest.mark.parametrize("kind", ["usual", "wide", "padded"])
@pytest.mark.parametrize("name", [each for each in MATRIX if re.search("[bf][fp]8$|f8f6f4", each)])
def test_gfx950_keeps_13_bits_of_an_fp8_product(name, kind):
    product = Product(name, "gfx950", kind, ["fp8", "bf8"] if "f8f6f4" in name else None)
    got, (a, b) = product.run(), product.pairs()
    least = [torch.finfo(each.dtype).smallest_normal for each in (a, b)]
    for place in list(np.ndindex(got.shape))[:: got.numel() // 16 + 1]:
        total, x, y = product.c[place].item(), a[place].double().tolist(), b[place].double().tolist()
        for k in range(0, len(x), 16):
            total = narrow_pass(x[k : k + 16], y[k : k + 16], total, least)
        assert got[place] == total
    assert not product.unpinned


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("name", "length"), [("16x16x16_bf16", 8), ("16x16x32_fp8_fp8", 16)])
def test_a_saturating_mode_swallows_a_nan_after_each_pass(architecture, name, length):
    product = Product(f"v_mfma_f32_{name}", architecture, "usual")
    product.a, product.b = (torch.ones(each.shape).to(each.dtype) for each in (product.a, product.b))
    product.a[0, 0, 0], product.c[0, 1] = math.nan, -math.inf
    plain, saturated = product.run()[0], product.run(SATURATING_MODE)[0]
    assert plain[0].isnan().all() and (plain[1] == -math.inf).all()
    assert (saturated[0] == length).all() and (saturated[1] == torch.finfo().min).all()
    assert torch.equal(plain[2:], saturated[2:])


@pytest.mark.parametrize("mode", [IEEE_MODE, 0x300], ids=["keeping", "flushing"])
@pytest.mark.parametrize("name", [each for each in BUILDERS if re.match("v_dot2c?_f32", each)])
def test_a_dot_product_of_two_uses_the_matrix_adder_in_any_mode(name, mode):
    rng = np.random.default_rng(0)
    a, b, c = (
        torch.cat([draw(dtype, (8, 64, size), kind, rng) for kind in KINDS])
        for dtype, size in [(_TYPES[name.rpartition("_")[2]], 2)] * 2 + [(torch.float32, 1)]
    )
    registers = {f"v{i}": each.view(torch.int32)[..., 0].numpy() for i, each in enumerate((a, b, c))}
    waves = execute(f"{name} v2, v0, v1{'' if 'dot2c' in name else ', v2'}", registers, mode=mode)
    assert_same(torch.from_numpy(read(waves, "v2", np.float32)), probed(a, b, c[..., 0]))
    assert not waves.batch.rounding.unpinned
