"""An output of a failed case, with its wrong elements."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernelproof.operations._operation import Expected
from kernelproof.oracles._tape.dtypes import widen

_SAMPLE = 1024


@dataclass
class JudgedOutput:
    expected: Expected
    got: np.ndarray
    wrong: np.ndarray

    @cached_property
    def wrong_at(self) -> np.ndarray:
        """Gives the flat indices of a sample of the wrong elements."""
        return _sample(self.wrong)

    @cached_property
    def right_at(self) -> np.ndarray:
        """Gives the flat indices of a sample of the elements that were judged and are right."""
        unjudged = self.expected.unjudged
        return _sample(~self.wrong if unjudged is None else ~(self.wrong | unjudged))

    @property
    def first_wrong(self) -> list[int]:
        """Gives for each axis the first index that has a wrong element, or 0."""
        axes = range(self.wrong.ndim)
        return [int(self.wrong.any(tuple(each for each in axes if each != axis)).argmax()) for axis in axes]


def values_at(array: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Gives the elements at these flat indices, in float64."""
    return widen(array.flat[at])


def _sample(mask: np.ndarray) -> np.ndarray:
    """Gives indices under the mask, drawn at random, since even steps would hit one place in each tile."""
    rng, count = np.random.default_rng(0), np.count_nonzero(mask)
    if count > 64 * _SAMPLE:  # so that no index is made for each element of a large output
        drawn = np.unique(rng.integers(mask.size, size=_SAMPLE * mask.size // count))
        return drawn[mask.flat[drawn]]
    at = np.flatnonzero(mask)
    return at if count <= _SAMPLE else np.sort(rng.choice(at, _SAMPLE, replace=False))
