"""A W8A8 GEMM as a record of steps, and some steps that may take their place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from kernelproof.kernels._mutants.variant import (
    Needs,
    Step,
    same,
    through,
)
from kernelproof.kernels._validate import BLOCK

_BF16 = through(torch.bfloat16)
_pad = torch.nn.functional.pad


def block_sums(x: Tensor, w: Tensor) -> Tensor:
    x, w = (_pad(each, (0, -each.shape[1] % BLOCK)).reshape(len(each), -1, BLOCK) for each in (x, w))
    return x.transpose(0, 1) @ w.permute(1, 2, 0)


def add_up(parts: Tensor, scales: Tensor, carry: Step = same) -> Tensor:
    return reduce(lambda total, each: carry(total + each), (parts * scales).unbind())


@dataclass(frozen=True)
class Gemm:
    inputs: Step = same
    x_scales: Step = same  # [M, blocks of K]
    weight_scales: Step = same  # [rows of scales, blocks of K]
    scale_rows: Step = lambda rows, count: rows // BLOCK  # for block scales
    combine: Step = torch.mul  # the scales [blocks, M, 1] and [blocks, 1, N]
    parts: Step = block_sums  # [runs, M, N], unscaled
    total: Step = add_up
    store: Step = _BF16
    only: Needs = lambda shape: True  # the sizes at which the steps are these, and not the defaults

    def __call__(self, x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
        if not self.only({"m": len(x), "n": len(weight), "k": x.shape[1]}):
            return Gemm()(x, weight, x_scale, weight_scale)
        by_token = self.x_scales(x_scale.reshape(len(x), -1))
        by_row = self.weight_scales(weight_scale.reshape(len(weight_scale), -1))
        if x_scale.ndim == 2:
            rows = self.scale_rows(torch.arange(len(weight), device=x.device), len(by_row))
            by_row = by_row[rows.clamp(0, len(by_row) - 1)]
        tokens, height = self.inputs(x.float()), max((1 << 22) // x.shape[1], 1)
        sums = [
            self.total(self.parts(tokens, w.float()), self.combine(by_token.T[..., None], s.T[:, None]))
            for w, s in zip(weight.split(height), by_row.split(height), strict=True)
        ]
        return self.store(torch.cat(sums, 1)).bfloat16()


def rescaling(parts: Tensor, scales: Tensor) -> Tensor:
    """Keeps the sum in units of the current scale."""
    total = parts[0]
    for part, before, now in zip(parts[1:], scales[:-1], scales[1:], strict=True):
        total = total * (before / now) + part
    return total * scales[-1]


def in_two_splits(parts: Tensor, scales: Tensor) -> Tensor:
    return reduce(torch.add, (_BF16(half.sum(0)) for half in (parts * scales).chunk(2)))


def picking(axis: int, index: Callable[[Tensor], Tensor]) -> Step:
    return lambda x: x.index_select(axis, index(torch.arange(x.shape[axis], device=x.device)))
