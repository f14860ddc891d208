"""A failure of Triton's compiler is an error that names the compiler, and a success prints nothing."""

import sys
from pathlib import Path

import pytest

from kernelproof._execution.user_kernels import import_file
from support.running import kernelproof, messages, run_here

KERNELS = """
import contextlib, os, torch, triton, triton.language as tl
from unittest.mock import patch
from triton.backends.amd.compiler import HIPBackend

@triton.jit
def _decode(codes, out, size, ASM: tl.constexpr, CONSTRAINTS: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    values = tl.load(codes + i, i < size).to(tl.float32)
    tl.store(out + i, tl.inline_asm_elementwise(ASM, CONSTRAINTS, [values], tl.float32, True, 1), i < size)

def _launch(codes, *asm):
    out = torch.empty(codes.shape, device=codes.device)
    _decode[(triton.cdiv(codes.numel(), 256),)](codes.contiguous(), out, codes.numel(), *asm)
    return out

def for_nvidia(codes):
    return _launch(codes, "mov.f32 $0, $1;", "=f,f")

def behind_a_fallback(codes):
    with contextlib.suppress(Exception):
        return for_nvidia(codes)
    return codes.float()

def _with_stage(codes, stage):
    with patch.object(HIPBackend, "make_llir", side_effect=stage):
        return _launch(codes, "v_mov_b32 $0, $1 ; never cached", "=v,v")

def with_a_pass_that_throws(codes):
    return _with_stage(codes, ValueError("vector::_M_default_append"))  # as Python sees a std::length_error

def with_a_pass_that_aborts(codes):
    return _with_stage(codes, lambda *args: os.abort())
"""
CASE = "bank-01-size37x203-seed0"
CAUSES = {
    "for_nvidia": "constraint 'f'",
    "behind_a_fallback": "constraint 'f'",
    "with_a_pass_that_throws": "_M_default_append",
    "with_a_pass_that_aborts": "signal 6",
}


@pytest.mark.parametrize("name", CAUSES)
def test_the_verdict_names_the_compiler_and_the_cause_each_time(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "k.py").write_text(KERNELS)
    for _ in range(2):  # the second would find a broken binary in the cache
        kernel = getattr(import_file(tmp_path / "k.py"), name)
        result = run_here("e4m3_decode", kernel, case=CASE, device="gfx950")
        assert result.verdict == "error"
        assert "Triton's compiler failed on _decode for gfx950" in messages(result)
        assert CAUSES[name] in messages(result)


def test_a_command_that_imports_triton_ends_with_no_report_of_leaks(tmp_path):
    file = Path(__file__).with_name("triton_kernels.py")
    options = ["--device", "gfx950", "--bank", "synthetic", "--case", "bank-00-k256-seed0"]
    done = kernelproof("check", f"{file}:magnitude", "--kernel", f"{file}:plain", *options, cwd=tmp_path)
    assert done.returncode == 0 and "nanobind" not in done.stderr, done.stderr
