"""A user's own FlyDSL kernels on an emulated GPU."""

import importlib
import os
from pathlib import Path

import pytest
import torch

from kernelproof._emulated_gpu import emulating
from kernelproof._emulator.errors import StrayAccess

FOLDER = Path(__file__).parent


@pytest.fixture
def kernels(flydsl, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    with emulating("gfx950"):
        return importlib.import_module("flydsl_kernels")


def test_a_function_is_compiled_for_each_architecture_in_turn(kernels):
    x, before = torch.arange(128.0), dict(os.environ)
    for factor, architecture in enumerate(["gfx950", "gfx942", "gfx950"], start=2):
        out = torch.zeros(128)
        with emulating(architecture) as gpu:
            kernels.scale(x, out, float(factor), 2)
        assert torch.equal(out, x * factor) and gpu.launches == 1
    assert all(os.environ.get(name) == before.get(name) for name in ("ARCH", "ROCM_PATH", "FLYDSL_GPU_ARCH"))


def test_tensors_may_come_by_dlpack(kernels):
    x, out = torch.arange(64.0), torch.zeros(64)
    with emulating("gfx950"):
        kernels.scale(kernels.flyc.from_dlpack(x), kernels.flyc.from_dlpack(out), 0.5, 1)
    assert torch.equal(out, x / 2)


def test_the_emulators_error_crosses_the_launcher_and_ends_it(kernels):
    x, out = torch.ones(64), torch.zeros(64)
    with emulating("gfx950") as gpu:
        with pytest.raises(StrayAccess, match="past the end"):
            kernels.scale_twice(x, out, 2)
        assert gpu.launches == 1
        kernels.scale_twice(x, out, 1)
    assert out.unique().tolist() == [6.0]


def test_a_kernel_that_imports_flydsl_in_its_first_call_is_judged(flydsl, python, tmp_path):
    (tmp_path / "k.py").write_text(
        "import torch\n"
        "from kernelproof.kernels import _torch\n"
        "def e4m3_decode(codes):\n"
        "    import flydsl_kernels\n"
        "    halves = torch.nn.functional.pad(_torch.e4m3_decode(codes).flatten() / 2, (0, 64))\n"
        "    flydsl_kernels.scale(halves, halves, 2.0, len(halves) // 64)\n"
        "    return halves[:-64].view(codes.shape)\n"
    )
    (tmp_path / "c.toml").write_text('extends = "e4m3_decode"\nshapes = [{ size = [3, 7] }]\nsweep = false\n')
    words = f"-m kernelproof check {tmp_path}/c.toml --kernel {tmp_path}/k.py:e4m3_decode --bank synthetic"
    path = os.pathsep.join([str(FOLDER), os.environ.get("PYTHONPATH", "")])
    done = python(*words.split(), "--cases", "1", "--device", "gfx942", PYTHONPATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "gfx942 ran in the emulator" in done.stdout


def test_other_kernels_do_not_pay_for_flydsl(python, tmp_path):
    script = "from kernelproof._emulated_gpu import emulating; import sys\nwith emulating('gfx950'): pass\n"
    script += "assert not {'flydsl', 'triton'} & set(sys.modules)"
    assert python("-c", script, TRITON_CACHE_DIR=str(tmp_path)).returncode == 0
    assert not list(tmp_path.iterdir())
