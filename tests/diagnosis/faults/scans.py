"""Faults of scans and state updates from public bug reports."""

from itertools import pairwise

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from diagnosis.reported_faults import fault, randn


def packed_cumsum(gates, starts):
    return torch.cat([gates[:, a:b].cumsum(1) for a, b in pairwise(starts.tolist())], 1)


@triton.jit
def _segment_scan(gates, starts, out, heads, BLOCK: tl.constexpr):
    segment, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    first = tl.load(starts + segment)
    length = tl.load(starts + segment + 1) - first
    place = first * heads + head * length + at
    g = tl.load(gates + place, mask=at < length, other=0.0)
    tl.store(out + place, tl.cumsum(g, 0), mask=at < length)


def packed_example():
    return torch.randn(7, 301), torch.tensor([0, 90, 107, 230, 301], dtype=torch.int32)


@fault("fla-org/flash-linear-attention#1136", packed_cumsum, packed_example)
def dense_base_for_packed(gates, starts):
    """A segment is read and written at start * heads + head * length, not at head * tokens + start."""
    out = torch.empty(gates.shape, device=gates.device)
    _segment_scan[(len(starts) - 1, len(gates))](gates, starts, out, len(gates), BLOCK=128)
    return out


def state_update(state, x, dt, dt_bias, a, b, c):
    step = F.softplus(dt.float() + dt_bias)[..., None]
    new = state * torch.exp(step * a) + step * b.float()[:, None] * x.float()[..., None]
    return (new * c.float()[:, None]).sum(-1).to(x.dtype), new


def state_example():
    steps = randn(5, 44), torch.randn(44) / 2 - 1
    return torch.randn(5, 44, 12), randn(5, 44), *steps, -torch.rand(44, 12) - 0.2, randn(5, 12), randn(5, 12)


@fault("ml-explore/mlx-lm#1153", state_update, state_example)
def step_bias_twice(state, x, dt, dt_bias, a, b, c):
    """The time step's bias is added twice before the softplus."""
    return state_update(state, x, dt.float() + dt_bias, dt_bias, a, b, c)
