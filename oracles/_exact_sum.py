"""Exact sums of float64 terms."""

import math
from fractions import Fraction

import numpy as np


def _partials(terms: np.ndarray) -> list[list[float]]:
    """Gives for each row of finite terms a few floats with exactly the same sum.

    Adding and removing a large power of two cuts every term at one bit position. The parts above the cut
    sum without error in any order, and the rest is cut again.
    """
    headroom = (terms.shape[1] + 1).bit_length() + 1
    rest, sums = terms.copy(), [np.zeros(len(terms))]
    while (largest := np.abs(rest).max(axis=1, initial=0.0)).any():
        cut = np.ldexp(1.0, np.frexp(largest)[1] + headroom)[:, None]
        upper = (rest + cut) - cut
        rest -= upper
        sums.append(upper.sum(axis=1))
    return np.stack(sums, axis=1).tolist()


def sums_as_fractions(terms: np.ndarray) -> list[Fraction]:
    return [sum(map(Fraction, row), Fraction(0)) for row in _partials(terms)]


def sums_rounded_to_odd(terms: np.ndarray) -> np.ndarray:
    """Gives row sums in float64 that round to any narrower type as the exact sums do."""
    sums = []
    for row in _partials(terms):
        total = math.fsum(row)
        remainder = math.fsum([*row, -total])
        if remainder and (total / math.ulp(total)) % 2 == 0:
            total = math.nextafter(total, math.copysign(math.inf, remainder))
        sums.append(total)
    return np.array(sums)
