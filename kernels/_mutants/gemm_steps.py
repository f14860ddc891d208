"""A matrix product as a record of steps, and some steps that may take their place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from kernelproof.kernels._mutants.floats import via_bf16
from kernelproof.kernels._mutants.mutant import Step, same
from kernelproof.kernels._mutants.needs import Needs, always
from kernelproof.kernels._validate import BLOCK, GROUP

_pad = torch.nn.functional.pad


def block_sums(x: Tensor, w: Tensor, run: int) -> Tensor:
    x, w = (_pad(each, (0, -each.shape[1] % run)).reshape(len(each), -1, run) for each in (x, w))
    return x.transpose(0, 1) @ w.permute(1, 2, 0)


def add_up(parts: Tensor, scales: Tensor, carry: Step = same) -> Tensor:
    return reduce(lambda total, each: carry(total + each), (parts * scales).unbind())


@dataclass(frozen=True)
class Gemm:
    """Takes x, the weights, and the scales of those that have any. It scales the sums of runs of columns."""

    inputs: Step = same
    decode: Step = Tensor.float
    x_scales: Step = same  # [M, runs of K]
    weight_scales: Step = same  # [rows of scales, runs of K]
    scale_rows: Step = lambda rows, count: rows // BLOCK  # where several rows share their scales
    combine: Step = torch.mul  # the scales [runs, M, 1] and [runs, 1, N]
    parts: Step = block_sums  # [runs, M, N], unscaled
    total: Step = add_up
    of_dequantized: Step | None = None  # in place of those three, takes x and the scaled weights
    store: Step = via_bf16
    only: Needs = always  # the sizes at which the steps are these, and not the defaults

    def __call__(self, x: Tensor, weight: Tensor, *scales: Tensor) -> Tensor:
        if not self.only({"m": len(x), "n": len(weight), "k": x.shape[1]}):
            return Gemm()(x, weight, *scales)
        ones = [torch.ones(len(each), device=x.device) for each in (x, weight)]
        x_scale, weight_scale = *ones[: 2 - len(scales)], *scales
        by_token = self.x_scales(x_scale.reshape(len(x), -1))
        by_row = self.weight_scales(weight_scale.reshape(len(weight_scale), -1))
        if x_scale.ndim == 2:
            rows = self.scale_rows(torch.arange(len(weight), device=x.device), len(by_row))
            by_row = by_row[rows.clamp(0, len(by_row) - 1)]
        tokens = self.inputs(x.float())
        run, height, sums = BLOCK if len(scales) == 2 else GROUP, max((1 << 21) // x.shape[1], 1), []
        for w, s in zip(map(self.decode, weight.split(height)), by_row.split(height), strict=True):
            if self.of_dequantized:
                sums.append(self.of_dequantized(tokens, (w.reshape(*s.shape, -1) * s[..., None]).flatten(1)))
            else:
                both = self.combine(by_token.T[..., None], s.T[:, None])
                sums.append(self.total(self.parts(tokens, w, run), both))
        return self.store(torch.cat(sums, 1)).bfloat16()


def rescaling(parts: Tensor, scales: Tensor) -> Tensor:
    """Keeps the sum in units of the current scale."""
    total = parts[0]
    for part, before, now in zip(parts[1:], scales[:-1], scales[1:], strict=True):
        total = total * (before / now) + part
    return total * scales[-1]


def in_two_splits(parts: Tensor, scales: Tensor) -> Tensor:
    return reduce(torch.add, (via_bf16(half.sum(0)) for half in (parts * scales).chunk(2)))


def in_seven_splits(x: Tensor, w: Tensor) -> Tensor:
    return reduce(torch.add, [a @ b.T for a, b in zip(x.chunk(7, 1), w.chunk(7, 1), strict=True)][::-1])


def term_by_term(add: Step) -> Step:
    return lambda x, w: torch.stack([add(token * w) for token in x])


def on_matrix_units(x: Tensor, w: Tensor, run: int, all_at_once: bool) -> Tensor:
    pairs = zip(
        *(each.bfloat16().split(x.shape[1] if all_at_once else run, 1) for each in (x, w)), strict=True
    )
    return torch.stack([torch.mm(left, right.T, out_dtype=torch.float32) for left, right in pairs])


def keeping(kept: Step) -> Step:
    """Gives a step that zeroes the columns of x that a kernel never reads."""
    return lambda x: x * kept(torch.arange(x.shape[1], device=x.device), x.shape[1])


def with_padded_rows(scales: Tensor) -> Tensor:
    """Reads a matrix of scales as if its rows were padded to a multiple of four."""
    rows, blocks = scales.shape
    return _pad(scales.flatten(), (0, -blocks % 4 * rows)).view(rows, -1)[:, :blocks]


def picking(axis: int, index: Callable[[Tensor], Tensor]) -> Step:
    """Gives a step that reads an axis at other positions, which `index` makes of the right ones."""
    return lambda x: x.index_select(axis, index(torch.arange(x.shape[axis], device=x.device)))
