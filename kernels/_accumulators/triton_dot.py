"""One accumulator carried through every matrix instruction along K, as a GEMM with no split has it."""

import torch
import triton
import triton.language as tl

_TILE, _STEP = 64, 16


@triton.jit
def _dot(
    x: tl.tensor, w: tl.tensor, y: tl.tensor, n: int, k: int, TILE: tl.constexpr, STEP: tl.constexpr
) -> None:
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, STEP):
        along = start + tl.arange(0, STEP)
        total = tl.dot(
            tl.load(x + rows * k + along[None, :]), tl.load(w + columns * k + along[:, None]), total
        )
    tl.store(y + rows * n + columns, total)


def chained_dot(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """For contiguous operands whose M and N are multiples of 64, and K of 16."""
    (m, k), n = x.shape, len(weight)
    result = torch.empty(m, n, dtype=torch.float32, device=x.device)
    _dot[(m // _TILE, n // _TILE)](x, weight, result, n, k, _TILE, _STEP)
    return result
