"""A softmax-weighted mean, compared exactly with a rational number."""

from collections import defaultdict
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal, localcontext
from fractions import Fraction

import numpy as np

from .._exact_sum import sums_as_fractions


class ExactSoftmax:
    """The attention weights of one query over float64 keys whose products with it are exact."""

    def __init__(self, query: np.ndarray, keys: np.ndarray, scale: Fraction, sink: Fraction) -> None:
        """Groups the keys by their exact logits. `sink` is added to the logit of the last key."""
        positions = defaultdict(list)
        for position, product in enumerate(sums_as_fractions(keys * query)):
            positions[product * scale + (sink if position == len(keys) - 1 else 0)].append(position)
        self._logits = sorted(positions, reverse=True)
        self._counts = [len(positions[logit]) for logit in self._logits]
        self._order = np.concatenate([positions[logit] for logit in self._logits])
        self._starts = np.cumsum([0, *self._counts[:-1]])
        self._weights: dict[tuple[int, int], list[Decimal]] = {}

    def compare(self, values: np.ndarray, scale: Fraction, boundary: Fraction) -> int:
        """Gives the sign of (the weighted mean of values × scale) - boundary, for values that sum exactly.

        That is the sign of Σ exp(logit) × (value × scale - boundary). Exponentials of distinct rationals are
        linearly independent, so it is zero only if each logit's terms cancel, and enough digits decide it.
        """
        sums = np.add.reduceat(values[self._order], self._starts)

        def coefficient(i: int) -> Fraction:
            return Fraction(sums[i]) * scale - self._counts[i] * boundary

        first = next((i for i in range(len(sums)) if coefficient(i)), None)
        if first is None:
            return 0
        digits = 40
        while True:
            with localcontext(Context(prec=digits, Emin=MIN_EMIN, Emax=MAX_EMAX)):
                weights = self._relative_weights(first, digits)
                terms = [weight * _decimal(coefficient(i)) for i, weight in enumerate(weights, first)]
                total = sum(terms, Decimal(0))
                if abs(total) > sum(map(abs, terms), Decimal(0)).scaleb(20 - digits):
                    return 1 if total > 0 else -1
            digits *= 2

    def _relative_weights(self, first: int, digits: int) -> list[Decimal]:
        """Gives exp(logit - logits[first]) from there on, without those too small to matter."""
        if (first, digits) not in self._weights:
            gaps = (logit - self._logits[first] for logit in self._logits[first:])
            self._weights[first, digits] = [_decimal(gap).exp() for gap in gaps if gap > -3 * digits - 300]
        return self._weights[first, digits]


def _decimal(x: Fraction) -> Decimal:
    return Decimal(x.numerator) / x.denominator
