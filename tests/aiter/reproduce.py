"""Runs the reproducers of docs/aiter-defects.md on an emulated gfx950, and checks the output shown."""

import doctest
import sys
from pathlib import Path

import torch

from kernelproof._emulated_gpu import emulating
from kernelproof.kernels._aiter import asm_binaries, hip_source, off_rocm, package
from kernelproof.kernels._aiter.target import Target

PAGE = Path(__file__).parents[2] / "docs" / "aiter-defects.md"


def provide_aiter(target):
    """Makes the page's imports work without ROCm. Two of them are C++ there, and our launchers here."""
    for name in ("gemm_a16w8_blockscale", "gemm_a8w8", "quant", "unified_attention"):
        off_rocm.import_module(package.locate(), f"aiter.ops.triton.{name}", target)
    vars(sys.modules["aiter"]).update(
        pa_fwd_asm=asm_binaries.launcher(asm_binaries.table(target.architecture)),
        reshape_and_cache_flash=hip_source.load(target),
    )


with emulating("gfx950"), torch.device("cuda"):
    provide_aiter(Target("cuda:0", "gfx950", "e4m3", emulated=True))
    failed, tried = doctest.testfile(
        str(PAGE), module_relative=False, encoding="utf-8", optionflags=doctest.ELLIPSIS
    )
print(f"{tried - failed} of {tried} statements gave the output shown")
sys.exit(bool(failed) or not tried)
