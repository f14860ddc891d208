"""A GPU that torch cannot see must not give a quiet pass on the CPU."""

import warnings

import pytest
import torch

from kernelproof._errors import InputError
from kernelproof._execution import machine
from kernelproof.testing import assert_contract

VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """A machine whose torch sees no GPU, with a file system of its own."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "dev").mkdir()
    return tmp_path


@pytest.mark.parametrize("node", ["kfd", "nvidia3"])
def test_a_device_file_tells_of_it_and_only_a_named_cpu_is_used(root, node):
    assert machine.select_device(None) == "cpu"
    (root / "dev" / node).touch()
    with pytest.raises(ValueError, match=rf"{node}.*--device cpu"):
        assert_contract(lambda codes: codes.float(), "e4m3_decode", bank="synthetic", cases=1)
    assert machine.select_device("cpu") == "cpu"


def test_a_rocm_container_that_was_given_no_device(root, monkeypatch):
    (root / "sys/class/kfd").mkdir(parents=True)
    monkeypatch.setattr(torch.version, "hip", None)
    assert machine.select_device(None) == "cpu"
    monkeypatch.setattr(torch.version, "hip", "7.2")
    with pytest.raises(InputError, match="/dev/kfd"):
        machine.select_device(None)


def test_a_failed_start_is_told_with_its_cause(monkeypatch):
    def is_available():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.raises(InputError, match=r"driver .* too old"):
        machine.select_device("auto")


@pytest.mark.parametrize("name", VARIABLES)
def test_it_may_be_hidden_on_purpose_but_choosing_one_does_not_hide_it(root, monkeypatch, name):
    (root / "dev" / "kfd").touch()
    for hidden in ("", "-1"):
        monkeypatch.setenv(name, hidden)
        assert machine.select_device(None) == "cpu"
    monkeypatch.setenv(name, "0")
    with pytest.raises(InputError, match="kfd"):
        machine.select_device(None)
