"""A product that carries one accumulator through all matrix instructions along K, as an unsplit GEMM does."""

import torch
import triton
import triton.language as tl

_TILE = 64


@triton.jit
def _dot(
    x: tl.tensor,
    w: tl.tensor,
    y: tl.tensor,
    n: int,
    k: int,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PROMOTE: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, STEP):
        along = start + tl.arange(0, STEP)
        left = tl.load(x + rows * k + along[None, :], along[None, :] < k, 0.0)
        right = tl.load(w + columns * k + along[:, None], along[:, None] < k, 0.0)
        total = total + tl.dot(left, right) if PROMOTE else tl.dot(left, right, total)
    tl.store(y + rows * n + columns, total)


def chained_dot(x: torch.Tensor, weight: torch.Tensor, step: int = 16, promote: bool = False) -> torch.Tensor:
    """Multiplies contiguous operands with multiples of 64 rows. `promote` adds each step in float32."""
    (m, k), n = x.shape, len(weight)
    result = torch.empty(m, n, dtype=torch.float32, device=x.device)
    _dot[(m // _TILE, n // _TILE)](x, weight, result, n, k, _TILE, step, promote)
    return result
