"""Whether the outputs of a changed tape are those that a kernel gave."""

from collections.abc import Sequence
from typing import Literal

import ml_dtypes
import numpy as np
import torch

from kernelproof.oracles._tape.dtypes import is_integer

from .judged_output import JudgedOutput, values_at

Fit = Literal["whole", "part"]  # with `part`, the change also spoils elements that the kernel has right
# How many different wrong values rule out a chance agreement. One of a single step is like a coin's toss.
_LEAST, _LEAST_NEAR = 6, 24
_SHARE, _SHARE_OF_A_PART = 0.9, 0.97
_STRAY_CODES = 0.03  # of a quantizer's, which follow from the last bit of a scale


class Resemblance:
    def __init__(self, outputs: Sequence[JudgedOutput]) -> None:
        self._outputs = outputs
        self.got, right, room = map(np.concatenate, zip(*(_at(e, e.wrong_at) for e in outputs), strict=True))
        self._sound = [_at(each, each.right_at) for each in outputs]
        error, size = np.abs(self.got - right), np.abs(self.got)
        telling = np.isfinite(error) & (size > 0)
        typical = np.median(size[telling]) if telling.any() else 0.0
        self._is_far = bool(telling.any() and np.median((error / room)[telling]) > 3)
        # Where most elements are right, to hit just the wrong ones is no toss of a coin either.
        is_rare = sum(len(each.right_at) for each in outputs) >= 4 * len(self.got)
        self.is_telling = len(np.unique(self.got[telling])) >= (
            _LEAST if self._is_far or is_rare else _LEAST_NEAR
        )
        self._telling = telling
        # A kernel sums in its own order, so it need only be far nearer to the change than to the right value.
        near = np.fmax(error / 50, np.fmin(room, error / 3))
        self._tolerance = np.fmin(near, np.maximum(size, typical) / 20)
        self.weights = np.where(telling, 1 / (size + np.abs(right) + typical), 0)

    def at_wrong(self, theirs: Sequence[torch.Tensor]) -> np.ndarray:
        """Gives their values where `got` has the kernel's."""
        return np.concatenate(
            [x.numpy().flat[e.wrong_at] for e, x in zip(self._outputs, theirs, strict=True)]
        )

    def share(self, theirs: Sequence[torch.Tensor]) -> float:
        """Gives the share of the kernel's wrong values that they have too."""
        values = self.at_wrong(theirs)
        same = (np.abs(values - self.got) <= self._tolerance) | ~(np.isfinite(values) | np.isfinite(self.got))
        known = ~np.isnan(values) | same  # what lies past a tensor's end may be anything
        if known[self._telling].mean() < 0.5:
            return 0.0
        return float(min(same[known].mean(), same[known & self._telling].mean()))

    def fit(self, theirs: Sequence[torch.Tensor] | None) -> Fit | None:
        if theirs is None or (share := self.share(theirs)) < _SHARE:
            return None
        spoilt = wrong = 0.0
        for each, x, (got, right, room) in zip(self._outputs, theirs, self._sound, strict=True):
            values, count = x.numpy().flat[each.right_at], np.count_nonzero(each.wrong)
            if self._is_far:
                strays = np.abs(values - got) > room
            else:
                low, high = _ends(each, each.right_at)
                strays = (values < low) | (values > high)
            strays = (strays | (np.isnan(values) & ~np.isnan(right))).sum() / max(len(values), 1)
            allowed = _STRAY_CODES if each.got.itemsize == 1 and len(self._outputs) > 1 else 0
            spoilt, wrong = spoilt + max(strays - allowed, 0) * (each.wrong.size - count), wrong + count
        if spoilt <= (1 - _SHARE) * wrong:
            return "whole"
        return "part" if self._is_far and share >= _SHARE_OF_A_PART else None


def _ends(output: JudgedOutput, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    expected = output.expected
    low, high = (expected.value if each is None else each for each in (expected.low, expected.high))
    return values_at(low, at), values_at(high, at)


def _at(output: JudgedOutput, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the kernel's values, the right ones, and how far apart two sound kernels' may be."""
    got, (low, high), dtype = values_at(output.got, at), _ends(output, at), output.got.dtype
    step = 0 if is_integer(dtype) else float(ml_dtypes.finfo(dtype).eps)
    return got, values_at(output.expected.value, at), high - low + step * np.abs(got)
