"""What the commands do where AITER cannot run."""

import pytest

from kernelproof._cli.doctor import doctor
from kernelproof._errors import InputError
from kernelproof.kernels import _registry
from kernelproof.kernels._registry import BUILTINS


def test_a_named_kernel_that_cannot_run_is_no_evidence(python):
    command = "-m kernelproof check kv_store_reciprocal_fnuz --kernel torch --kernel aiter --cases 0"
    done = python(*command.split(), "--bank", "synthetic", "--device", "cpu")
    assert done.returncode == 3
    assert "Skipped for aiter" in done.stdout
    assert "nothing was checked for kernel aiter" in done.stdout


@pytest.fixture
def only(monkeypatch):
    """Each kernel costs a process."""
    return lambda kernel: monkeypatch.setattr(_registry, "BUILTINS", {kernel: BUILTINS[kernel]})


def test_doctor_outlives_an_install_that_crashes(machine, monkeypatch, capsys, only):
    only("aiter")
    machine.install_stand_in()
    machine.write("aiter/ops/flydsl/latent_moe_tail_fp8.py", "import os\nos._exit(7)\n")
    monkeypatch.setenv("PYTHONPATH", str(machine.site))
    doctor("cpu")
    shown = capsys.readouterr().out
    assert "cannot check prepack_row_kimi\n    kernel aiter cannot be loaded" in shown
    assert "exit status 7" in shown
    assert "cannot check prepack_group64_kimi\n    no GPU" in shown
    assert "kv_read_aiter_hip_fnuz\n    not HIP" in shown


def test_doctor_shows_the_machine_and_downloads_nothing(python, tmp_path):
    done = python("-m", "kernelproof", "doctor", "--device", "cpu", HF_HUB_CACHE=str(tmp_path))
    assert done.returncode == 0
    for text in ("CPU", "\ntorch  ", "is not cached", "  can check e4m3_encode", "  cannot check"):
        assert text in done.stdout
    assert all(f"\n{kernel}: " in done.stdout for kernel in BUILTINS)
    assert list(tmp_path.iterdir()) == []


def test_doctor_refuses_a_device_that_is_not_here(only):
    only("torch")
    with pytest.raises(InputError, match="tpu"):
        doctor("tpu")
