"""Each adapter says by name why it cannot run."""

import sys
from types import SimpleNamespace

import pytest
import torch

from kernelproof._execution.machine import describe
from kernelproof.kernels._aiter import target
from kernelproof.kernels._registry import Broken, Unavailable

KERNELS = [
    ("aiter", "kda_input"),
    ("aiter-triton", "gemm_row"),
    ("aiter-asm", "kv_read_aiter_asm"),
    ("aiter-triton-k128", "gemm_group64"),
]


@pytest.mark.parametrize(("kernel", "contract"), KERNELS)
def test_no_aiter(machine, monkeypatch, kernel, contract):
    monkeypatch.setitem(sys.modules, "aiter", None)
    with pytest.raises(Unavailable, match="no AITER: the package amd-aiter is not installed"):
        machine.load(kernel, contract)


@pytest.mark.parametrize("file", ["aiter/__init__.py", "aiter.py"])
def test_the_unrelated_package_is_named_and_not_imported(machine, file):
    machine.write(file, "raise SystemExit\n")
    with pytest.raises(Unavailable, match="unrelated package"):
        machine.load("aiter-triton", "gemm_row")


@pytest.mark.parametrize(
    ("kernel", "contract", "architecture", "reason"),
    [
        ("aiter", "mla_gate", None, "no GPU: .* an emulated one"),
        ("aiter", "kv_store_reciprocal", "sm_90", "needs an AMD GPU, not sm_90; --device gfx950"),
        ("aiter", "kda_input", "gfx942", "wrong architecture: it needs gfx950, not gfx942"),
        ("aiter", "kv_read_aiter_hip", "gfx1100", "needs gfx942 or gfx950, not gfx1100"),
        ("aiter", "kv_store_reciprocal", "gfx942", "on gfx942 is E4M3FNUZ, not OCP"),
        ("aiter", "kv_store_reciprocal_fnuz", "gfx950", "on gfx950 is OCP E4M3, not E4M3FNUZ"),
        ("aiter-asm", "kv_read_aiter_asm", "gfx942", "on gfx942 is E4M3FNUZ, not OCP"),
        ("aiter", "prepack_row_fnuz", "gfx942", "OCP E4M3 alone"),
        ("aiter", "e4m3_encode", "gfx950", "no kernel for this contract"),
        ("aiter-triton", "gemm_row", "gfx942", "on gfx942 is E4M3FNUZ"),
        ("aiter-triton", "gemm_row_fnuz", "sm_90", "no E4M3FNUZ type on NVIDIA"),
        ("aiter-triton", "gemm_row", "sm_80", "needs sm_89 or later"),
        ("aiter-triton", "kv_read_aiter", "gfx950", "no such operator: AITER 9.9 has no unified_attention"),
    ],
)
def test_reasons(machine, kernel, contract, architecture, reason):
    machine.install_stand_in()
    with pytest.raises(Unavailable, match=reason):
        machine.load(kernel, contract, architecture)


@pytest.mark.parametrize(
    ("file", "text", "reason"),
    [
        ("aiter/__init__.py", "raise OSError('no libamdhip64')", "broken AITER .* OSError: no libamdhip64"),
        ("aiter/__init__.py", "raise SystemExit('hipcc')", "broken AITER .* SystemExit: hipcc"),
        ("aiter/ops/cache.py", "import pandas_of_another_name", "broken AITER .* No module named"),
        ("aiter/ops/cache.py", "def reshape_and_cache_flash(*_): raise SystemExit('hipcc')", "build.*hipcc"),
    ],
)
def test_a_broken_install_is_an_error_and_no_skip(machine, file, text, reason):
    machine.install_stand_in()
    machine.write(file, text)
    with pytest.raises(Broken, match=reason):
        machine.load("aiter", "kv_store_reciprocal")


@pytest.mark.parametrize("sign", ["aiter/ops/__init__.py", "amd_aiter-8.8.dist-info/METADATA"])
def test_half_an_install_is_not_taken_for_the_unrelated_package(machine, sign):
    machine.write("aiter/__init__.py", "raise ImportError")
    machine.write(sign, "Name: amd-aiter\nVersion: 8.8\n")
    with pytest.raises(Broken, match="has no ops/triton"):
        machine.load("aiter-triton", "gemm_row")


def test_an_install_without_its_binaries_is_an_error(machine):
    machine.install_stand_in()
    with pytest.raises(Broken, match=r"pa_asm\.csv is missing"):
        machine.load("aiter-asm", "kv_read_aiter_asm")


def test_a_module_without_the_function_is_a_skip(machine):
    machine.install_stand_in()
    machine.write("aiter/ops/cache.py")
    with pytest.raises(Unavailable, match=r"no such operator: AITER 9\.9 has no reshape_and_cache_flash"):
        machine.load("aiter", "kv_store_reciprocal")


def test_no_flydsl(machine, monkeypatch):
    machine.install_stand_in()
    monkeypatch.setitem(sys.modules, "flydsl", None)
    with pytest.raises(Unavailable, match="no FlyDSL"):
        machine.load("aiter", "mla_gate")


@pytest.mark.parametrize("version", ["0.2.3", "0.3.1", "0.5.0+gabc"])
def test_another_flydsl(machine, version):
    machine.install_stand_in()
    machine.write("flydsl/__init__.py", f'__version__ = "{version}"\n')
    with pytest.raises(Unavailable, match=rf"wrong FlyDSL: these kernels need 0\.2\.4, not {version[:5]}"):
        machine.load("aiter", "mla_gate")


@pytest.mark.parametrize(("hip", "name"), [("7.0", "gfx942"), (None, "sm_94")])
def test_the_architecture_is_read_from_the_device(monkeypatch, hip, name):
    gpu = SimpleNamespace(gcnArchName="gfx942:sramecc+:xnack-", major=9, minor=4)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert target.architecture("cuda:0") == name


@pytest.mark.parametrize("stamped", [True, False])
def test_the_result_names_the_aiter_that_was_imported(machine, stamped):
    machine.install_stand_in()
    machine.write("amd_aiter-8.8.dist-info/METADATA", "Name: amd-aiter\nVersion: 8.8\n")
    if not stamped:
        (machine.site / "aiter/_version.py").unlink()
    assert "aiter" not in describe("cpu").versions
    machine.load("aiter", "mla_gate")
    versions = describe("cpu").versions
    assert versions["aiter"] == ("9.9" if stamped else "8.8")
    assert versions["aiter_path"] == str(machine.site / "aiter")
