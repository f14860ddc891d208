"""Triton takes any object with a dtype and an address for a pointer."""

from types import SimpleNamespace

import pytest
import torch

from kernelproof._emulated_gpu import emulating

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _copy(source, target):
    tl.store(target + tl.arange(0, 4), tl.load(source + tl.arange(0, 4)))


def test_an_object_that_wraps_a_tensor_is_a_pointer():
    with emulating("gfx950"):
        source, target = torch.arange(4.0, device="cuda"), torch.zeros(4, device="cuda")
        _copy[(1,)](SimpleNamespace(dtype=source.dtype, data_ptr=source.data_ptr), target)
        assert target.tolist() == [0, 1, 2, 3]
