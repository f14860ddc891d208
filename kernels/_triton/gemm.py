"""BF16 activations times E4M3 weights, on the matrix units."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._triton.convert import widen
from kernelproof.kernels._triton.launch import codes_argument, is_fnuz, launch


@triton.jit
def _scaled_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    GROUPED: tl.constexpr,
    FNUZ: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    token = program % tl.cdiv(m, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row = program // tl.cdiv(m, BLOCK_M) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    column = tl.arange(0, BLOCK_K)
    x += token * k + column[None, :]
    weight += row * k + column[:, None]
    scale += row * (k // BLOCK_K) if GROUPED else row

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inside = column < k - start
        activations = tl.load(x + start, (token < m) & inside[None, :], 0.0)
        codes = tl.load(weight + start, (row < n) & inside[:, None], 0.0)
        # Matrix units sum more coarsely than float32, so they are given one tile at a time.
        partial = tl.dot(activations, widen(codes, FNUZ).to(tl.bfloat16))
        sums += partial * tl.load(scale + start // BLOCK_K if GROUPED else scale, row < n, 0.0)
    tl.store(out + token * n + row, sums.to(tl.bfloat16), (token < m) & (row < n))


def _gemm(x: Tensor, weight: Tensor, scale: Tensor, out: Tensor | None, *, grouped: bool) -> Tensor:
    _validate.gemm(x, weight, scale, grouped=grouped)
    m, (n, k) = len(x), weight.shape
    out = _validate.output(out, (m, n), torch.bfloat16, x.device)
    block_m = 16 if m <= 16 else 64
    block_n = 64
    launch(
        _scaled_gemm,
        triton.cdiv(m, block_m) * triton.cdiv(n, block_n),
        x.contiguous(),
        codes_argument(weight).contiguous(),
        scale.contiguous(),
        out,
        m,
        n,
        k,
        GROUPED=grouped,
        FNUZ=is_fnuz(weight),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=_validate.GROUP,
    )
    return out


def gemm_row(x: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _gemm(x, weight, scale, out, grouped=False)


def gemm_group64(x: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _gemm(x, weight, scale, out, grouped=True)
