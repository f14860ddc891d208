"""The matrix-vector product inside the Kimi-K3 kernels, which is bound by reading the weights.

A program prepares one token's activation once and keeps it in registers. It then takes STEPS tiles of
ROWS whole rows, each loaded while the one before it is summed.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelproof.kernels._triton.convert import round_to_bf16, widen
from kernelproof.kernels._triton.launch import codes_argument, is_fnuz, launch

_MAX_COLUMNS = 1 << 13


class Tuning(NamedTuple):
    rows: int
    steps: int
    warps: int


class _Plan(NamedTuple):
    """A launch's compile-time constants. The weights are [N, K], and each token has PROGRAMS programs."""

    N: int
    K: int
    ROWS: int
    STEPS: int
    COLUMNS: int
    PROGRAMS: int
    FNUZ: bool


def launch_matvec(kernel: Any, tuning: Tuning, out: Tensor, weight: Tensor, *operands: Any) -> Tensor:
    """Launches `kernel(out, weight, *operands, PLAN)` with enough programs to cover `out`."""
    (tokens, width), (n, k) = out.shape, weight.shape
    columns = min(max(triton.next_power_of_2(k), 64), _MAX_COLUMNS)
    rows, steps = tuning.rows, tuning.steps
    steps = min(steps, triton.cdiv(width, rows))
    programs = triton.cdiv(width, rows * steps)
    launch(
        kernel,
        tokens * programs,
        out,
        codes_argument(weight).contiguous(),
        *(operand.contiguous() if isinstance(operand, Tensor) else operand for operand in operands),
        PLAN=_Plan(n, k, rows, steps, columns, programs, is_fnuz(weight)),
        num_warps=tuning.warps,
    )
    return out


@triton.jit
def _rows_of_step(step: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    # Programs interleave, so that those which run together read neighbouring memory.
    tile = (tl.program_id(0) % PLAN.PROGRAMS).to(tl.int64) + step * PLAN.PROGRAMS
    return tile * PLAN.ROWS + tl.arange(0, PLAN.ROWS)


@triton.jit
def _steps(PLAN: tl.constexpr) -> tl.tensor:
    return tl.arange(0, triton.next_power_of_2(PLAN.STEPS))[:, None]


@triton.jit
def token_and_rows(PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Gives this program's token and the row of each of its sums. Spare rows lie past the end of `out`."""
    return (tl.program_id(0) // PLAN.PROGRAMS).to(tl.int64), _rows_of_step(_steps(PLAN), PLAN)


@triton.jit
def _load_vector(vector: tl.tensor, start: tl.tensor, weight: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Loads [1, COLUMNS] so that each value lands in the thread that holds its weights."""
    if weight.dtype.element_ty == tl.bfloat16:
        column = start + tl.arange(0, PLAN.COLUMNS)[None, :]
        values = tl.load(vector + column, column < PLAN.K, 0.0)
    else:
        # A 16-byte load is 16 codes but 8 values. One plain load would pass through shared memory.
        column = start + tl.arange(0, PLAN.COLUMNS // 16)[:, None] * 16 + tl.arange(0, 8)[None, :]
        low = tl.load(vector + column, column < PLAN.K, 0.0)
        high = tl.load(vector + (column + 8), column + 8 < PLAN.K, 0.0)
        values = tl.reshape(tl.permute(tl.join(low, high), (0, 2, 1)), (1, PLAN.COLUMNS))
    return values.to(tl.float32)


@triton.jit
def _load_weights(weight: tl.tensor, step: tl.constexpr, start: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    row, column = _rows_of_step(step, PLAN)[:, None], start + tl.arange(0, PLAN.COLUMNS)[None, :]
    return tl.load(
        weight + row * PLAN.K + column, (row < PLAN.N) & (column < PLAN.K), 0.0, eviction_policy="evict_first"
    )


@triton.jit
def _load_group_scales(
    scale: tl.tensor, step: tl.constexpr, start: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Loads a scale for each run of 16 codes. A flat load leaves it in the thread that holds the run."""
    row = _rows_of_step(step, PLAN)[:, None]
    group = start // 64 + tl.arange(0, PLAN.COLUMNS // 16)[None, :] // 4
    index, mask = row * (PLAN.K // 64) + group, (row < PLAN.N) & (group < PLAN.K // 64)
    return tl.reshape(tl.load(scale + tl.ravel(index), tl.ravel(mask), 0.0), index.shape)


@triton.jit
def _mean_square(vector: tl.tensor, weight: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    total = 0.0
    for start in range(0, PLAN.K, PLAN.COLUMNS):
        values = _load_vector(vector, start, weight, PLAN)
        total += tl.sum(values * values)
    return total / PLAN.K


@triton.jit
def row_sums(
    weight: tl.tensor,
    vector: tl.tensor,
    PLAN: tl.constexpr,
    group_scale: tl.tensor = None,
    rms_weight: tl.tensor = None,
    epsilon: tl.tensor = None,
) -> tl.tensor:
    """Multiplies this program's rows by `vector`, which is RMS-normalized first if `rms_weight` is given."""
    sums = tl.zeros_like(_rows_of_step(_steps(PLAN), PLAN)).to(tl.float32)
    for start in range(0, PLAN.K, PLAN.COLUMNS):
        x = _load_vector(vector, start, weight, PLAN)
        if rms_weight is not None:
            gain = _load_vector(rms_weight, start, weight, PLAN)
        upcoming = _load_weights(weight, 0, start, PLAN)
        if rms_weight is not None:
            # Here rather than before the loop, so that the first weights are on their way meanwhile.
            x = round_to_bf16(x * tl.rsqrt(_mean_square(vector, weight, PLAN) + epsilon) * gain)
        for step in tl.static_range(tl.constexpr(PLAN.STEPS)):
            if group_scale is not None:
                scales = _load_group_scales(group_scale, step, start, PLAN)
            current = upcoming
            if step + 1 < PLAN.STEPS:
                upcoming = _load_weights(weight, step + 1, start, PLAN)
            terms = widen(current, PLAN.FNUZ) * x
            if group_scale is not None:
                terms = tl.sum(tl.reshape(terms, (PLAN.ROWS, PLAN.COLUMNS // 16, 16)), axis=2) * scales
            sums += tl.where(_steps(PLAN) == step, tl.sum(terms, axis=1)[None, :], 0.0)
    return sums
