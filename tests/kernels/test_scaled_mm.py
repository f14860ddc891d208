"""The adapter of `torch._scaled_mm`. Block scales need sm_90, so a stand-in reads them as cuBLAS does."""

import numpy as np
import pytest
import torch

from kernelproof.kernels import _torch
from kernelproof.kernels._aiter import target
from kernelproof.kernels._registry import BUILTINS, Request, Unavailable
from kernelproof.kernels._torch import scaled_mm

real = torch._scaled_mm


def like_cublas(a, b, scale_a, scale_b, *, out_dtype, use_fast_accum):
    """The demands of torch's ScaledBlas.cpp and of cuBLAS, which finds each scale by its address alone."""
    (m, k), n = a.shape, b.shape[1]
    real(*(each.to("meta") for each in (a, b, scale_a, scale_b)), out_dtype=out_dtype)
    assert (a.stride(), b.stride(), k % 16, n % 16) == ((k, 1), (1, k), 0, 0) and not use_fast_accum
    assert not any(each.data_ptr() % 16 for each in (a, b, scale_a, scale_b))
    if scale_b.shape == (1, n):
        assert scale_a.shape == (m, 1) and scale_a.is_contiguous() and scale_b.is_contiguous()
        return _torch.gemm_w8a8(a, b.T, scale_a[:, 0], scale_b[0])
    blocks = k // 128
    assert (scale_a.stride(), scale_b.stride(), m % 8) == ((1, m), (1, blocks), 0)
    by_token = scale_a.as_strided((m, blocks), (1, m))
    return _torch.gemm_w8a8_block(
        a, b.T, by_token, scale_b.as_strided((-(-n // 128), blocks), (blocks + -blocks % 4, 1))
    )


def load(monkeypatch, operation, architecture, fmt="e4m3", cuda="13.0"):
    monkeypatch.setattr(target, "architecture", lambda device: architecture)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    return BUILTINS["scaled-mm"].load(Request(operation, fmt, None, ()), "cpu")


@pytest.mark.parametrize("operation", ["gemm_w8a8", "gemm_w8a8_block"])
@pytest.mark.parametrize(("m", "n", "blocks"), [(1, 1, 1), (5, 259, 3), (16, 256, 4), (33, 130, 5)])
def test_layouts(monkeypatch, operation, m, n, blocks):
    monkeypatch.setattr(torch, "_scaled_mm", like_cublas)
    rng, by_row = np.random.default_rng(0), operation == "gemm_w8a8"
    k = 128 * blocks - by_row * m

    def unaligned(*shape, dtype=torch.float32):
        return torch.from_numpy(rng.integers(1, 4, np.prod(shape) + 1)).to(dtype)[1:].view(shape)

    operands = [unaligned(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n)]
    operands += [
        unaligned(*each) for each in ([[m], [n]] if by_row else [(m, blocks), (-(-n // 128), blocks)])
    ]
    got = load(monkeypatch, operation, "sm_90")(*operands)
    assert got.is_contiguous() and torch.equal(got, getattr(_torch, operation)(*operands))


def test_operands_that_fit_are_not_copied():
    matrix = torch.ones(16, 512)
    assert scaled_mm._padded(matrix, 16, 512) is matrix


@pytest.mark.parametrize(
    ("operation", "architecture", "keys", "reason"),
    [
        ("gemm_w8a8", "sm_80", {}, "takes no FP8 on sm_80"),
        ("gemm_w8a8", "gfx1100", {}, "takes no FP8 on gfx1100"),
        ("gemm_w8a8", "gfx942", {}, "takes torch.float8_e4m3fnuz on gfx942"),
        ("gemm_w8a8", "sm_90", {"fmt": "e4m3fnuz"}, "not torch.float8_e4m3fnuz"),
        ("gemm_w8a8_block", None, {}, "block scales on sm_90, not on a CPU"),
        ("gemm_w8a8_block", "gfx950", {}, "block scales on sm_90, not on gfx950"),
        ("gemm_w8a8_block", "sm_90", {"cuda": "12.8"}, "need 12.9 or later, not 12.8"),
        ("gemm_w8a8_block", "sm_90", {}, "takes no block scales on sm_90: "),  # as this is really a CPU
        ("gemm_row", "sm_90", {}, "no kernel for this contract"),
    ],
)
def test_it_says_why_it_cannot_run(monkeypatch, operation, architecture, keys, reason):
    with pytest.raises(Unavailable, match=reason):
        load(monkeypatch, operation, architecture, **keys)
