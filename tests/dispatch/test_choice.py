"""Which kernel a module takes."""

from dataclasses import replace

import pytest
import torch
from dispatch._layers import Layer

from kernelproof.kernels import _torch, dispatch
from kernelproof.kernels._registry import BUILTINS, Broken, Unavailable
from kernelproof.kernels.dispatch import _choice


@pytest.fixture
def choose(monkeypatch):
    """Choose for a described GPU, on which the kernels in `installed` load."""

    def choose(kernel, installed, *, capability=(9, 0), hip=None, shape=(1536, 7168), interpret="0"):
        def absent(request, device):
            raise Broken("cannot import") if "broken" in installed else Unavailable("not installed")

        for name in ("aiter", "triton"):
            load = (lambda request, device: _torch.mla_gate) if name in installed else absent
            monkeypatch.setitem(BUILTINS, name, replace(BUILTINS["torch"], load=load))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setenv("TRITON_INTERPRET", interpret)
        return _choice.KernelChoice(kernel, "mla_gate").load(shape, torch.device("cuda", 0))[0]

    return choose


def test_the_default_is_aiter_and_then_triton(choose):
    assert choose(None, ["aiter", "triton"], hip="7.0") == "aiter"
    assert choose(None, ["triton"]) == "triton"


@pytest.mark.parametrize("machine", [{"capability": (8, 0)}, {"hip": "7.0"}, {"shape": (1536, 128)}])
def test_where_triton_is_not_validated_it_must_be_named(choose, machine):
    with pytest.raises(Unavailable, match=r"aiter: .*; triton: "):
        choose(None, ["triton"], **machine)
    assert choose("triton", ["triton"], **machine) == "triton"


def test_a_library_that_fails_to_import_gives_way_with_its_reason(choose):
    assert choose(None, ["broken", "triton"]) == "triton"
    with pytest.raises(Unavailable, match="aiter: cannot import"):
        choose("aiter", ["broken"])


def test_a_named_kernel_is_never_replaced_by_another(choose):
    with pytest.raises(Unavailable, match="aiter: not installed"):
        choose("aiter", ["triton"])


def test_aiter_takes_only_the_kimi_k3_shape(choose):
    with pytest.raises(Unavailable, match="7168"):
        choose("aiter", ["aiter"], shape=(1536, 128))


def test_the_interpreter_never_serves(choose):
    with pytest.raises(Unavailable, match="interpreter"):
        choose("triton", ["triton"], interpret="1")


@pytest.mark.parametrize("kernel", [None, "triton", "aiter"])
def test_gpu_kernels_are_closed_on_a_cpu(kernel):
    layer = Layer.loaded("kda_input", kernel=kernel)
    layer.assert_unfused("needs a GPU")
    assert list(layer.module.buffers()) == []


@pytest.mark.parametrize("kernel", ["tritn", 3])
def test_an_unknown_kernel_is_an_error(kernel):
    with pytest.raises(ValueError, match="torch, triton"):
        dispatch.MLAGate(8, 8, kernel=kernel)
