"""What the commands do where AITER cannot run."""

import os
import sys
from dataclasses import replace

import pytest

from kernelproof._cli.doctor import doctor
from kernelproof._errors import InputError
from kernelproof._execution.machine import describe
from kernelproof._model.result import Result
from kernelproof._running.cases import plan
from kernelproof._running.scope import scope_of
from kernelproof._running.selection import select
from kernelproof._schema.load import load_contract
from kernelproof._schema.project import Project
from kernelproof.kernels import _registry
from kernelproof.kernels._registry import BUILTINS


def test_a_named_kernel_that_cannot_run_is_no_evidence(python):
    command = "-m kernelproof check kv_read_aiter_hip --kernel aiter --cases 0"
    done = python(*command.split(), "--bank", "synthetic", "--device", "cpu")
    assert done.returncode == 3
    assert "Skipped for aiter" in done.stdout


def test_an_aiter_that_raises_on_import_ends_the_run(python, machine):
    machine.install_stand_in()
    machine.write("aiter/ops/triton/gemm_a16w8_blockscale.py", "raise ImportError('undefined symbol')")
    path = os.pathsep.join([str(machine.site), *sys.path])
    command = "-m kernelproof check gemm_row --bank synthetic --device cpu"
    done = python(*command.split(), PYTHONPATH=path)
    assert done.returncode == 2
    assert "broken AITER" in done.stderr and "undefined symbol" in done.stderr


def test_the_wrong_k_tile_runs_only_when_named():
    def kernels(contracts, named):
        return {kernel for _, its in select(contracts, named, Project()).pairs for kernel in its}

    assert "aiter-triton-k128" not in kernels([], []) | kernels(["gemm_group64"], [])
    assert kernels([], ["aiter-triton-k128"]) == {"aiter-triton-k128"}


@pytest.fixture
def only(monkeypatch):
    """Each kernel costs a process."""
    return lambda kernel: monkeypatch.setattr(_registry, "BUILTINS", {kernel: BUILTINS[kernel]})


def test_doctor_tells_why_each_contract_cannot_be_checked(machine, monkeypatch, capsys, only, disassembler):
    only("aiter")
    machine.install_stand_in()
    machine.write("flydsl/__init__.py", '__version__ = "0.5.0"\n')
    machine.write("aiter/ops/flydsl/latent_moe_tail_fp8.py", "import os\nos._exit(7)\n")
    machine.write("aiter/ops/flydsl/kimi_k3_kda_input_group64.py", "raise OSError('no library')\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(machine.site), *sys.path]))
    doctor("cpu")
    shown = capsys.readouterr().out
    assert "cannot check prepack_row_kimi\n    kernel aiter cannot be loaded" in shown
    assert "exit status 7" in shown
    assert "cannot check prepack_group64_kimi\n    error: broken AITER" in shown
    assert "kv_read_aiter_hip_fnuz\n    no ROCm" in shown
    assert "mla_gate_aiter\n    wrong FlyDSL: these kernels need 0.2.4, not 0.5.0" in shown
    assert "0.5.0; AITER's Kimi-K3 kernels need 0.2.4" in shown
    assert "can check" not in shown


def test_doctor_shows_the_machine_and_downloads_nothing(python, tmp_path):
    done = python("-m", "kernelproof", "doctor", "--device", "cpu", HF_HUB_CACHE=str(tmp_path), PATH="")
    assert done.returncode == 0
    for text in (
        "CPU",
        "\ntorch  ",
        "is not cached",
        "  can check e4m3_encode",
        "  cannot check",
        "gfx950 and gfx942",
        "apt install clang-22",
    ):
        assert text in done.stdout
    assert all(f"\n{kernel}: " in done.stdout for kernel in BUILTINS)
    assert list(tmp_path.iterdir()) == []


def test_doctor_refuses_a_device_that_is_not_here(only):
    only("torch")
    with pytest.raises(InputError, match="tpu"):
        doctor("tpu")


def planned(contracts, name, device):
    """The cases that aiter-triton is to get of a contract, given those that were named."""
    contract = next(c for c, _ in select(contracts, ["aiter-triton"], Project()).pairs if c.name == name)
    result = Result(name, "aiter-triton", "", "synthetic", 0, replace(describe("cpu"), device=device))
    return [case for case in plan(contract, None, 0) if scope_of(contract, result).includes(case, False)]


def test_a_slow_gemm_gets_few_cases_only_if_neither_contract_nor_device_is_named():
    few = planned([], "gemm_row", "cpu")
    assert {case.shape.label for case in few} == {"m5-n259-k515"}
    probes = {probe.name for probe in load_contract("gemm_row").operation.probes}
    assert {case.name or case.kind for case in few} == {"bank", *probes}
    assert [case.id for case in planned([], "kda_input", "cpu")] == ["bank-00-m1-n76-k7168-seed0"]
    every = plan(load_contract("gemm_row"), None, 0)
    assert planned(["gemm_row"], "gemm_row", "cpu") == planned([], "gemm_row", "gfx950") == every
