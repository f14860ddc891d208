"""A finding names the file that the code is in now, wherever it was when Triton's cache took its binary."""

import sys

import pytest
import torch

from kernelproof._emulated_gpu import emulating
from kernelproof._emulated_gpu.gpu import Gpu
from kernelproof._emulator.errors import StrayAccess
from kernelproof._execution.user_kernels import import_file

# The two functions span the same lines of their files.
HELPER = """import triton
import triton.language as tl
@triton.jit
def fetch(x):
    return tl.load(x + 9)
"""
KERNEL = """import triton, helpers
import triton.language as tl
@triton.jit
def copy(x, y):
    tl.store(y + 9, helpers.fetch(x))
"""


def test_a_moved_kernel_and_its_helper_are_named_where_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for folder, name in ((tmp_path / "first", "kernel.py"), (tmp_path / "second", "renamed.py")):
        folder.mkdir()
        (folder / "helpers.py").write_text(HELPER)
        (folder / name).write_text(KERNEL)
        for sizes, file in (((4, 16), "helpers.py"), ((16, 4), name)):
            with pytest.raises(StrayAccess) as stray, emulating(Gpu("gfx950")):
                copy = import_file(folder / name).copy
                del sys.modules["helpers"]
                copy[(1,)](*(torch.zeros(size, device="cuda") for size in sizes))
            assert str(stray.value).endswith(f" at {folder / file}:5")
    assert len(list(tmp_path.glob("cache/*/copy.hsaco"))) == 1
