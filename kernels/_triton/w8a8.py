"""E4M3 activations times E4M3 weights, on the FP8 matrix units where the device has them for the format."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._triton.convert import widen
from kernelproof.kernels._triton.launch import codes_argument, is_fnuz, launch


@triton.jit
def _w8a8_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    x_scale: tl.tensor,
    weight_scale: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCKED: tl.constexpr,
    FNUZ: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    token = program % tl.cdiv(m, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row = program // tl.cdiv(m, BLOCK_M) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    column = tl.arange(0, BLOCK)
    x += token * k + column[None, :]
    weight += row * k + column[:, None]
    x_scale += token * (k // BLOCK) if BLOCKED else token
    weight_scale += row // BLOCK * (k // BLOCK) if BLOCKED else row

    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK):
        inside = column < k - start
        left = tl.load(x + start, (token < m) & inside[None, :], 0.0)
        right = tl.load(weight + start, (row < n) & inside[:, None], 0.0)
        if left.dtype == tl.uint8:
            left, right = widen(left, FNUZ).to(tl.bfloat16), widen(right, FNUZ).to(tl.bfloat16)
        block = start // BLOCK if BLOCKED else 0
        scale = tl.load(x_scale + block, token < m, 0.0) * tl.load(weight_scale + block, row < n, 0.0)
        # Passing `sums` to the dot would keep it in the FP8 units' own narrow accumulator.
        sums += tl.dot(left, right) * scale
    tl.store(out + token * n + row, sums.to(tl.bfloat16), (token < m) & (row < n))


def _gemm(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, out: Tensor | None, *, blocked: bool
) -> Tensor:
    _validate.w8a8(x, weight, x_scale, weight_scale, blocked=blocked)
    m, (n, k) = len(x), weight.shape
    out = _validate.output(out, (m, n), torch.bfloat16, x.device)
    # Hopper's FP8 instruction takes 64 tokens.
    block_m, block_n = 64, 64
    launch(
        _w8a8_gemm,
        triton.cdiv(m, block_m) * triton.cdiv(n, block_n),
        codes_argument(x).contiguous(),
        codes_argument(weight).contiguous(),
        x_scale.contiguous(),
        weight_scale.contiguous(),
        out,
        m,
        n,
        k,
        BLOCKED=blocked,
        FNUZ=is_fnuz(weight),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK=_validate.BLOCK,
    )
    return out


def gemm_w8a8(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, out: Tensor | None = None
) -> Tensor:
    return _gemm(x, weight, x_scale, weight_scale, out, blocked=False)


def gemm_w8a8_block(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, out: Tensor | None = None
) -> Tensor:
    return _gemm(x, weight, x_scale, weight_scale, out, blocked=True)
