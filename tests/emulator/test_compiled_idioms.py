"""Ordinary Triton code for which the compiler picks unusual instructions."""

import pytest
import torch
import triton
import triton.language as tl

from kernelproof._emulated_gpu import emulating
from kernelproof._emulator.errors import StrayAccess

pytestmark = pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])


@triton.jit
def dot(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    row, column, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    tl.store(out + row * N + column, tl.dot(tl.load(a + row * K + k), tl.load(b + k[:, None] * N + column)))


@pytest.mark.parametrize(("dtype", "m", "n"), [(torch.bfloat16, 4, 64), (torch.int8, 64, 4)])
def test_a_dot_with_a_few_rows_or_columns(architecture, dtype, m, n):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-9, 9, shape, generator=generator) for shape in ((m, 64), (64, n)))
    factors, out = (a.to(dtype), b.to(dtype)), torch.zeros(m, n)
    with emulating(architecture):
        compiled = dot[(1,)](*factors, out, m, n, 64)
    assert "cbsz" in compiled.asm["amdgcn"] and torch.equal(out, (a @ b).float())


@triton.jit
def sine(x, out):
    tl.store(out + tl.arange(0, 256), tl.sin(tl.load(x + tl.arange(0, 256))))


def test_the_sine_of_a_huge_float64(architecture):
    """With fusion, Triton contracts the library's exact sums, and its code is wrong from 2^30 on."""
    x, out = torch.logspace(0, 308, 256, dtype=torch.float64), torch.zeros(256, dtype=torch.float64)
    with emulating(architecture):
        sine[(1,)](x, out, enable_fp_fusion=False)
    torch.testing.assert_close(out, x.sin(), rtol=1e-15, atol=0)


@triton.jit
def count(out, first, last, BLOCK: tl.constexpr):
    index = first + tl.arange(0, BLOCK)
    tl.atomic_add(out + index, 1.0, index <= last)


@triton.jit
def count_one(out, first, last, BLOCK: tl.constexpr):
    tl.atomic_add(out + last, 1.0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("kernel", "first"), [(count, 0), (count_one, 24)])
def test_an_atomic_on_a_half_may_swap_a_dword_that_ends_past_the_tensor(architecture, kernel, first, dtype):
    out = torch.zeros(25, dtype=dtype)
    with emulating(architecture):
        kernel[(3,)](out, first, 24, 64)
        with pytest.raises(StrayAccess, match="past the end of `out`"):
            kernel[(1,)](out.clone(), first, 25, 64)
    assert out.tolist() == [0] * first + [3] * (25 - first)


@triton.jit
def copy_pair(x, out):
    tl.store(out, tl.load(x.to(tl.pointer_type(tl.int32)) + 12))


def test_any_other_dword_that_ends_past_the_tensor_is_stray(architecture):
    x, out = torch.zeros(25, dtype=torch.float16), torch.zeros(1, dtype=torch.int32)
    with emulating(architecture), pytest.raises(StrayAccess, match="read past the end of `x`"):
        copy_pair[(1,)](x, out)
