"""Attention in splits of the keys, merged by their log-sum-exps, done soundly or not."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import log
from typing import Any

import torch

from kernelproof.kernels._mutants.floats import via_bf16, via_f16
from kernelproof.kernels._mutants.formula_attention import Attention
from kernelproof.kernels._mutants.mutant import Kind, Mutant, Step, same


def _even(length: int, count: int = 8, tile: int = 1) -> list[slice]:
    """Gives so many splits of whole tiles, of which the last may be empty."""
    size = -(-length // (count * tile)) * tile
    return [slice(i * size, (i + 1) * size) for i in range(count)]


@dataclass(frozen=True)
class Splits:
    """A step `mix` of `Attention`, which takes each split's softmax and then merges the results."""

    cut: Step = _even
    weights: Step = same
    part: Step = same
    lse: Step = same
    empty: tuple[float, float] = (0.0, -torch.inf)  # the result and the log-sum-exp of a split with no key
    masked: float = 0.0  # the result of a split whose keys a query may not see
    shares: Step = lambda lses, peaks: lses.softmax(0)

    def __call__(self, logits: torch.Tensor, v: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        found = (self._split(logits[..., keys], v[:, keys]) for keys in self.cut(logits.shape[-1]))
        parts, lses, peaks = map(torch.stack, zip(*found, strict=True))
        return (self.part(parts) * self.shares(self.lse(lses), peaks)).sum(0)

    def _split(self, logits: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if not logits.shape[-1]:
            ones = logits.new_ones((*logits.shape[:-1], 1))
            return ones.expand(-1, -1, v.shape[-1]) * self.empty[0], ones * self.empty[1], ones * -torch.inf
        peak = logits.amax(-1, keepdim=True)
        p = (logits - peak).exp().where(peak != -torch.inf, 0)
        total = p.sum(-1, keepdim=True)
        return (self.weights(p) @ v / total).where(total != 0, self.masked), peak + total.log(), peak


def _cuts_off_a_first_query(shape: dict[str, Any]) -> bool:
    """Says whether some request's last split of 16 keys has none that its first query sees."""
    pairs = zip(shape["lengths"], shape.get("queries", ()), strict=False)
    return any(length > 16 and 0 < length % 16 < queries for length, queries in pairs)


def _in_sixteens(length: int) -> list[slice]:
    return [slice(length - 1 - (length - 1) % 16, length), slice(0, length - 1 - (length - 1) % 16)]


_WAYS: dict[Kind, dict[str, Splits]] = {
    "sound": {
        "merges splits of whole tiles, some of them empty": Splits(partial(_even, count=6, tile=32)),
        "keeps the results of splits and the weights in bf16": Splits(weights=via_bf16, part=via_bf16),
        "splits off the last tile, in bf16": Splits(_in_sixteens, weights=via_bf16, part=via_bf16),
    },
    "indexing": {
        "the size of a split is rounded down": Splits(lambda n: _even(max(n // 8, 1) * 8)),
        "splits overlap by one key": Splits(lambda n: [slice(s.start, s.stop + 1) for s in _even(n)]),
        "the last split is not merged": Splits(lambda n: _even(n)[:-1]),
    },
    "nonlinear": {
        "splits are averaged": Splits(shares=lambda lses, _: lses.isfinite() / lses.isfinite().sum(0)),
        "splits are weighed by their maxima alone": Splits(shares=lambda _, peaks: peaks.softmax(0)),
        "splits are merged by exp2 of a natural logarithm": Splits(lse=lambda x: x * log(2)),
        "the merge takes out no maximum": Splits(shares=lambda lses, _: lses.exp() / lses.exp().sum(0)),
        "an empty split has a log-sum-exp of zero": Splits(empty=(0.0, 0.0)),
        "an empty split has a log-sum-exp of -1e30": Splits(empty=(0.0, -1e30)),
        "0 × NaN from an empty split": Splits(empty=(torch.nan, -torch.inf)),
    },
    "precision": {
        "the log-sum-exps of splits are held in bf16": Splits(lse=via_bf16),
        "the log-sum-exps of splits are held in f16": Splits(lse=via_f16),
        "the results of splits are held in f16": Splits(part=via_f16),
    },
}


def in_splits(plain: Any) -> Iterator[Mutant]:
    """Yields the kernels that differ from the plain one in how they split and merge their attention."""
    for kind, ways in _WAYS.items():
        for name, mix in ways.items():
            yield Mutant(kind, name, plain.changing({"attention": Attention(mix=mix)}))
    masked = plain.changing({"attention": Attention(mix=Splits(_in_sixteens, masked=torch.nan))})
    yield Mutant("nonlinear", "0 / 0 in a split that is wholly masked", masked, _cuts_off_a_first_query)
