"""Envelopes: for each output element, the range that a sound kernel may give."""

from dataclasses import dataclass

import numpy as np

UNIT = 2.0**-24  # the largest relative error of one float32 rounding
BF16_UNIT = 2.0**-8  # the same for bfloat16
FEW_ULPS = 8 * UNIT  # four float32 ulps, by which rsqrt, exp and an approximate division may be off
TINY = 2.0**-126  # magnitudes below this may be flushed to zero


@dataclass(frozen=True)
class Envelope:
    """An oracle's result with the least and greatest sound value of each element, all of one dtype."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Accumulator:
    """How far a sum of n terms t may stray from its exact value v, in units of 2^-24.

    Each addition errs in proportion to its partial sum, and partial sums are of the size of |v| plus a
    random walk of size ‖t‖₂. Errors of rounding to nearest add up as √n, and errors of truncation as n.

    FP8 matrix units accumulate in fewer than 24 bits. Their coefficients hold for a run of adjacent terms,
    and the sums of the runs are added in float32. So their error stops growing at the length of a run.
    """

    rounding: float
    truncation: float
    bits: int = 24  # sums that fit in this many are exact
    run: int | None = None  # None: all terms are one run

    def radius(self, n: np.ndarray | int, value: np.ndarray, norm: np.ndarray) -> np.ndarray:
        """Gives the largest error of a sum of n terms, from its exact value and the 2-norm of the terms."""
        in_run = np.minimum(n, self.run) if self.run else n
        own = UNIT * (self.rounding * np.sqrt(in_run) + self.truncation * in_run) * (np.abs(value) + norm)
        return own if self.bits >= 24 else own * (n > 1) + ACCUMULATORS["float32"].radius(n, value, norm)

    def relative_error(self, n: np.ndarray | int) -> np.ndarray:
        """Gives the largest error of a sum of n terms, as a share of the size of its partial sums."""
        return self.radius(n, np.ones(()), np.zeros(()))


# This one is for operands that are built so that every order of summation is exact.
EXACT = Accumulator(0.0, 0.0)

ACCUMULATORS = {
    # Float32 sums in any order, on vector units or on matrix units, which truncate.
    "float32": Accumulator(rounding=2.5, truncation=0.11),
    # FP8 matrix units, with and without a move to float32 after each run. They cover what Hopper gives.
    "fp8": Accumulator(rounding=4000, truncation=400, bits=13, run=128),
    "fp8-fast": Accumulator(rounding=4000, truncation=600, bits=13),
}
