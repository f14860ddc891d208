"""Whether the outputs of a changed tape are those that a kernel gave."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch

from kernelproof.oracles._tape.dtypes import is_integer

from .judged_output import JudgedOutput, values_at

# How many different wrong values rule out a chance agreement. One of a single step is like a coin's toss.
_LEAST, _LEAST_NEAR = 6, 24
_LEAST_BITS = 8  # to which a few values must be known beyond their errors
_LEAST_PLACES = 4  # of wrong elements, and of right ones, where only their places tell anything
_SHARE, _SHARE_OF_A_PART = 0.9, 0.97
_STRAY_CODES = 0.03  # of a quantizer's, which follow from the last bit of a scale


class Evidence(Enum):
    """What a failed case has by which to tell one fault from another."""

    MANY_VALUES = auto()
    FEW_VALUES = auto()  # such as a loss, which is one precise number
    PLACES = auto()  # at which the kernel has zeros or NaN, beside others at which it is right


class Fit(NamedTuple):
    is_whole: bool  # else the change also spoils elements that the kernel has right
    closeness: float  # 1 where it gives every wrong value and spoils nothing


class Resemblance:
    """Compares on a sample of the wrong elements of all outputs, and on one of the right elements."""

    def __init__(self, outputs: Sequence[JudgedOutput]) -> None:
        self.outputs = outputs
        sampled = zip(*(_at(each, each.wrong_at) for each in outputs), strict=True)
        self.got, self.right, room = map(np.concatenate, sampled)
        owners = np.repeat(np.arange(len(outputs)), [len(each.wrong_at) for each in outputs])
        large = [at for at, each in enumerate(outputs) if len(each.wrong_at) >= _LEAST]
        self._of_outputs = [owners == at for at in large] if large[1:] else [owners >= 0]
        self._sound = [_at(each, each.right_at) for each in outputs]
        error, size = np.abs(self.got - self.right), np.abs(self.got)
        self.telling = telling = np.isfinite(error) & (size > 0)
        typical = np.median(size[telling]) if telling.any() else 0.0
        self.is_far = bool(telling.any() and np.median((error / room)[telling]) > 3)
        self.evidence = self._evidence(error / room)
        # A kernel sums in its own order, so it need only be far nearer to the change than to the right value.
        near = np.fmax(error / 50, np.fmin(room, error / 3))
        self._tolerance = np.fmin(near, np.maximum(size, typical) / 20)
        if self.evidence is Evidence.FEW_VALUES:
            self._tolerance = np.fmin(self._tolerance, 2 * room + 2.0**-20 * size)
        self.weights = np.where(telling, 1 / (size + np.abs(self.right) + typical), 0)

    def _evidence(self, relative_errors: np.ndarray) -> Evidence | None:
        _, distinct = np.unique(self.got[self.telling], return_index=True)
        # Where most elements are right, to hit just the wrong ones is no toss of a coin either.
        is_rare = sum(len(each.right_at) for each in self.outputs) >= 4 * len(self.got)
        if len(distinct) >= (_LEAST if self.is_far or is_rare else _LEAST_NEAR):
            return Evidence.MANY_VALUES
        if np.log2(relative_errors[self.telling][distinct].clip(4, 2**20) / 4).sum() >= _LEAST_BITS:
            return Evidence.FEW_VALUES
        numbers = sum(np.count_nonzero(got[np.isfinite(got)]) for got, _, _ in self._sound)
        is_plain = self.is_far or not self.telling.any()
        return Evidence.PLACES if is_plain and min(numbers, len(self.got)) >= _LEAST_PLACES else None

    def at_wrong(self, theirs: Sequence[torch.Tensor]) -> np.ndarray:
        """Gives their values where `got` has the kernel's."""
        pairs = zip(self.outputs, theirs, strict=True)
        return np.concatenate([x.numpy().flat[each.wrong_at] for each, x in pairs])

    def agrees(self, values: np.ndarray) -> np.ndarray:
        return (np.abs(values - self.got) <= self._tolerance) | ~(np.isfinite(values) | np.isfinite(self.got))

    def share(self, theirs: Sequence[torch.Tensor]) -> float:
        """Gives the share of the kernel's wrong values that they have too, in the output with the least."""
        values = self.at_wrong(theirs)
        same = self.agrees(values)
        if not same.any():
            return 0.0
        known, parts = np.ones_like(same), self._of_outputs
        if self.evidence is Evidence.MANY_VALUES:
            known = ~np.isnan(values) | same  # what lies past a tensor's end may be anything
            if np.count_nonzero(known & self.telling) < max(_LEAST, self.telling.sum() / 3):
                return 0.0
            parts = [*parts, self.telling]
        counts = ((np.count_nonzero(same & each), np.count_nonzero(known & each)) for each in parts)
        return min(int(agreeing) / max(int(count), 1) for agreeing, count in counts)

    def fit(self, theirs: Sequence[torch.Tensor] | None) -> Fit | None:
        if theirs is None or (share := self.share(theirs)) < _SHARE:
            return None
        spoilt = wrong = 0.0
        for each, x, (got, right, room) in zip(self.outputs, theirs, self._sound, strict=True):
            values, count = x.numpy().flat[each.right_at], np.count_nonzero(each.wrong)
            if self.is_far or self.evidence is Evidence.PLACES:
                strays = np.abs(values - got) > room
            else:
                low, high = _ends(each, each.right_at)
                strays = (values < low) | (values > high)
            strays = (strays | (np.isnan(values) & ~np.isnan(right))).sum() / max(len(values), 1)
            allowed = _STRAY_CODES if each.got.itemsize == 1 and len(self.outputs) > 1 else 0
            spoilt, wrong = spoilt + max(strays - allowed, 0) * (each.wrong.size - count), wrong + count
        if spoilt <= (1 - _SHARE) * wrong:
            return Fit(True, share - spoilt / wrong)
        is_sure = self.is_far and self.evidence is Evidence.MANY_VALUES and share >= _SHARE_OF_A_PART
        return Fit(False, share) if is_sure else None


def _ends(output: JudgedOutput, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    expected = output.expected
    low, high = (expected.value if each is None else each for each in (expected.low, expected.high))
    return values_at(low, at), values_at(high, at)


def _at(output: JudgedOutput, at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the kernel's values, the right ones, and how far apart two sound kernels' may be."""
    got, (low, high), dtype = values_at(output.got, at), _ends(output, at), output.got.dtype
    step = 0 if is_integer(dtype) else float(ml_dtypes.finfo(dtype).eps)
    return got, values_at(output.expected.value, at), high - low + step * np.abs(got)
