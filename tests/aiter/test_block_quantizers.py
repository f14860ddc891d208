"""AITER's Triton quantizers to block formats."""

from collections import defaultdict

import pytest
import torch

from kernelproof._emulated_gpu import emulating
from kernelproof.kernels._aiter import package, triton_block_quant
from kernelproof.kernels._aiter.target import Target

pytestmark = pytest.mark.usefixtures("aiter")


def test_the_shape_of_each_tile_leads_the_wrapper_to_it(monkeypatch):
    def launch(*arguments, BLOCK_SIZE_M, BLOCK_SIZE_N, num_warps, **others):
        launched.append(f"{BLOCK_SIZE_M}x{BLOCK_SIZE_N}" + "-one-wave" * (num_warps == 1))

    launched, tiles = [], [each for each in triton_block_quant.choices("gfx950") if each.name[0].isdigit()]
    with emulating("gfx950"):
        module = package.module(Target("cuda:0", "gfx950", "e4m3", emulated=True), "aiter.ops.triton.quant")
    monkeypatch.setattr(module, "_dynamic_mxfp4_quant_kernel", defaultdict(lambda: launch))
    for tile in tiles:
        module.dynamic_mxfp4_quant(torch.empty(*tile.keys["shapes"][0].values()))
    assert launched == [each.name for each in tiles]
    for m in (*range(1, 70), 5000):
        for k in (32, 64, 96, 128, 160, 1024, 1056, 16384, 16416):
            module.dynamic_mxfp4_quant(torch.empty(m, k, device="meta"))
    assert len(set(launched)) == len(tiles)
