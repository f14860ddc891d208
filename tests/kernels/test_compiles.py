"""The Triton kernels compile for GPUs. Nothing runs, so this says nothing of their results there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kernelproof.kernels import _triton

SHARED_MEMORY = {"sm_90": 227 * 1024}


def launched_kernels():
    sources = (path.read_text() for path in Path(_triton.__file__).parent.glob("*.py"))
    return {name for source in sources for name in re.findall(r"\blaunch\w*\(\s*(_\w+),", source)}


@pytest.mark.parametrize(
    ("architecture", "hardware_fp8"),
    [("gfx950", {"*fp8e4nv"}), ("gfx942", {"*fp8e4b8"}), ("gfx1100", set()), ("sm_90", {"*fp8e4nv"})],
    ids=["gfx950", "gfx942", "gfx1100", "sm_90"],
)
def test_compiles(architecture, hardware_fp8):
    # Triton 3.6 needs a process for each target.
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), architecture]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    compiled = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in compiled} == launched_kernels()
    assert {name for kernel in compiled for name in kernel["fp8"]} == hardware_fp8
    on_fp8_units = {(kernel["kernel"], kernel["w8a8"]) for kernel in compiled if kernel["fp8_matrix_units"]}
    assert on_fp8_units == ({("_scaled_gemm", True)} if hardware_fp8 else set())
    for kernel in compiled:
        assert kernel["binary_bytes"] > 0, kernel
        assert kernel["shared_bytes"] <= SHARED_MEMORY.get(architecture, 64 * 1024), kernel
