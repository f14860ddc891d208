"""Runs reproducers on an emulated GPU, and checks the output shown. By default it runs aiter_*.md."""

import doctest
import re
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from kernelproof._emulated_gpu import emulating
from kernelproof.kernels._aiter import (
    asm_fp4_gemm,
    asm_kv_binaries,
    asm_mla,
    asm_moe,
    asm_routing,
    hip_source,
    off_rocm,
    package,
)
from kernelproof.kernels._aiter.target import Target

FOLDER = Path(__file__).parents[2] / "reproducers"
# These are C++ on ROCm, and our launchers here.
LAUNCHERS = {
    "pa_fwd_asm": lambda target: asm_kv_binaries.launcher(asm_kv_binaries.table(target.architecture)),
    "gemm_a4w4_asm": lambda target: asm_fp4_gemm.launcher(),
    "mla_decode_fwd": lambda target: asm_mla.wrapper(target).mla_decode_fwd,
    "fmoe_g1u1": asm_moe.launcher,
    "topk_softmax_asm": asm_routing.launcher,
    "reshape_and_cache_flash": hip_source.load,
}


def provide_aiter(text, target):
    """Makes a page's imports work without ROCm."""
    for name in ("aiter.ops.triton.quant", *re.findall(r">>> from (aiter\.ops\.triton\S+) import", text)):
        off_rocm.import_module(package.locate(), name, target)
    of_triton = set(re.findall(r">>> from aiter\.ops\.triton\S+ import (\w+)", text))
    for name in LAUNCHERS.keys() & set(re.findall(r"\w+", text)) - of_triton:
        setattr(sys.modules["aiter"], name, LAUNCHERS[name](target))


failed = tried = 0
for page in map(Path, sys.argv[1:] or sorted(FOLDER.glob("aiter_*.md"))):
    gpu, fmt = ("gfx942", "e4m3fnuz") if "from an emulated gfx942" in page.read_text() else ("gfx950", "e4m3")
    # A page's own call would disturb the modes by which torch sees the emulated GPU.
    with emulating(gpu), torch.device("cuda"), patch("torch.set_default_device", return_value=None):
        provide_aiter(page.read_text(), Target("cuda:0", gpu, fmt, emulated=True))
        counts = doctest.testfile(
            str(page), module_relative=False, encoding="utf-8", optionflags=doctest.ELLIPSIS
        )
    failed, tried = failed + counts.failed, tried + counts.attempted
print(f"{tried - failed} of {tried} statements gave the output shown")
sys.exit(bool(failed) or not tried)
