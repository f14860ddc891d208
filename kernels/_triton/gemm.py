"""BF16 or E4M3 activations times E4M3 weights, on the matrix units: FP8 ones where the device has them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._triton.convert import widen
from kernelproof.kernels._triton.launch import codes_argument, is_fnuz, launch


@triton.jit(do_not_specialize=["m", "n"])
def _scaled_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    x_scale: tl.tensor,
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
    """Computes one tile. With an `x_scale`, x is E4M3 too, and a group of weights is square."""
    program = tl.program_id(0).to(tl.int64)
    token = program % tl.cdiv(m, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row = program // tl.cdiv(m, BLOCK_M) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    column = tl.arange(0, BLOCK_K)
    x += token * k + column[None, :]
    weight += row * k + column[:, None]
    if x_scale is None:
        scale += row * (k // BLOCK_K) if GROUPED else row
    else:
        x_scale += token * (k // BLOCK_K) if GROUPED else token
        scale += row // BLOCK_K * (k // BLOCK_K) if GROUPED else row
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inside = column < k - start
        left = tl.load(x + start, (token < m) & inside[None, :], 0.0)
        right = tl.load(weight + start, (row < n) & inside[:, None], 0.0)
        if x_scale is None or left.dtype == tl.uint8:
            left, right = widen(left, FNUZ).to(tl.bfloat16), widen(right, FNUZ).to(tl.bfloat16)
        group = start // BLOCK_K if GROUPED else 0
        # Matrix units sum more coarsely than float32, so they are given one tile at a time.
        # Passing `sums` to the dot would keep it in the FP8 units' own narrow accumulator.
        if x_scale is None:
            sums += tl.dot(left, right) * tl.load(scale + group, row < n, 0.0)
        else:
            both = tl.load(x_scale + group, token < m, 0.0) * tl.load(scale + group, row < n, 0.0)
            sums += tl.dot(left, right) * both
    tl.store(out + token * n + row, sums.to(tl.bfloat16), (token < m) & (row < n))


def _gemm(
    x: Tensor, weight: Tensor, x_scale: Tensor | None, scale: Tensor, out: Tensor | None, *, grouped: bool
) -> Tensor:
    if x_scale is None:
        _validate.gemm(x, weight, scale, grouped=grouped)
        block_m, block_k = 16 if len(x) <= 16 else 64, _validate.GROUP
    else:
        _validate.w8a8(x, weight, x_scale, scale, blocked=grouped)
        block_m, block_k = 64, _validate.BLOCK  # Hopper's FP8 instruction takes 64 tokens
        x_scale = x_scale.contiguous()
    m, (n, k) = len(x), weight.shape
    out = _validate.output(out, (m, n), torch.bfloat16, x.device)
    block_n = 64
    launch(
        _scaled_gemm,
        triton.cdiv(m, block_m) * triton.cdiv(n, block_n),
        codes_argument(x).contiguous(),
        codes_argument(weight).contiguous(),
        x_scale,
        scale.contiguous(),
        out,
        m,
        n,
        k,
        GROUPED=grouped,
        FNUZ=is_fnuz(weight),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )
    return out


def gemm_row(x: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _gemm(x, weight, None, scale, out, grouped=False)


def gemm_group64(x: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
    return _gemm(x, weight, None, scale, out, grouped=True)


def gemm_w8a8(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, out: Tensor | None = None
) -> Tensor:
    return _gemm(x, weight, x_scale, weight_scale, out, grouped=False)


def gemm_w8a8_block(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, out: Tensor | None = None
) -> Tensor:
    return _gemm(x, weight, x_scale, weight_scale, out, grouped=True)
