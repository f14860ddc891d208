"""Packed codes and swizzled scales."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from kernelproof.oracles._formats import E2M1, E2M3, E3M2, FORMATS
from kernelproof.oracles._layouts import SWIZZLES, offsets, pack, unpack

# The offset of row r and column c, in a matrix that is padded to h rows and w columns.
FORMULAS = {
    "nvidia-128x4": (
        128,
        4,
        lambda r, c, h, w: r // 128 * 128 * w + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4,
    ),
    "nvidia-8x4": (8, 4, lambda r, c, h, w: r // 8 * 8 * w + c // 4 * 32 + r % 8 * 4 + c % 4),
    "aiter": (
        256,
        8,
        lambda r, c, h, w: (
            r // 32 * 32 * w + c // 8 * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
        ),
    ),
    "deepgemm": (4, 4, lambda r, c, h, w: c // 4 * 4 * h + r * 4 + c % 4),
}


@pytest.mark.parametrize("fmt", [E2M1, E2M3, E3M2, FORMATS["e4m3"]], ids=lambda fmt: fmt.name)
def test_a_packed_row_is_one_little_endian_number(fmt):
    codes = np.random.default_rng(0).integers(0, 1 << fmt.bits, (2, 3, 1024), np.uint8)
    packed = pack(codes, fmt)
    for row, its_bytes in zip(codes.reshape(6, -1).tolist(), packed.reshape(6, -1), strict=True):
        number = sum(code << fmt.bits * i for i, code in enumerate(row))
        assert its_bytes.tobytes() == number.to_bytes(128 * fmt.bits, "little")
    assert np.array_equal(unpack(packed, fmt), codes)
    assert unpack(pack(codes[:0], fmt), fmt).shape == (0, 3, 1024)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (256, 8), (517, 19)])
def test_each_scale_lies_where_the_formula_of_its_layout_says(name, shape):
    *tile, formula = FORMULAS[name]
    padded = [-(-side // multiple) * multiple for side, multiple in zip(shape, tile, strict=True)]
    assert np.array_equal(offsets(SWIZZLES[name], *shape), formula(*np.indices(shape), *padded))


@pytest.mark.skipif(not find_spec("aiter"), reason="AITER is not installed")
@pytest.mark.parametrize(("name", "gate_up"), [("aiter", False), ("aiter-gate-up", True)])
def test_aiter_shuffles_scales_to_the_same_places(name, gate_up):
    theirs = runpy.run_path(str(Path(find_spec("aiter").origin).parent / "ops" / "shuffle.py"))
    scales = torch.arange(96 * 24).reshape(96, 24)
    shuffled = theirs["shuffle_scale_a16w4"](scales, 1, gate_up).numpy().ravel()
    assert np.array_equal(shuffled[offsets(SWIZZLES[name], 96, 24)], scales.numpy())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: pack(np.ones(3, np.uint8), E2M1), "multiple of 2, not 3"),
        (lambda: unpack(np.ones(4, np.uint8), E2M3), "multiple of 3, not 4"),
        (lambda: offsets(SWIZZLES["aiter-gate-up"], 48, 8), "multiple of 32 rows, not 48"),
    ],
)
def test_what_does_not_fit_is_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
