from fractions import Fraction
from math import comb

import pytest
from scipy.stats import multinomial

from kernelproof._paired.statistics import interval, mcnemar


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (0, 5), (6, 0), (7, 7), (14, 8), (8, 12), (400, 471)])
def test_the_p_value_is_twice_the_exact_smaller_tail(wins, losses):
    tail = Fraction(sum(comb(wins + losses, i) for i in range(min(wins, losses) + 1)), 2 ** (wins + losses))
    assert mcnemar(wins, losses) == pytest.approx(float(min(2 * tail, 1)), rel=1e-9)


# The values that the tests of the R package contingencytables hold. The first is Cavo et al. (2012).
@pytest.mark.parametrize(
    ("counts", "published"),
    [((6, 16, 161), (-0.1240, -0.0054)), ((3, 0, 3), (-0.1230, 1)), ((0, 3, 3), (-1, 0.1230))],
)
def test_the_interval_is_tangos(counts, published):
    assert interval(*counts, 0.05) == pytest.approx(published, abs=5e-5)


@pytest.mark.parametrize("pairs", [1, 100, 1319, 2_000_000])
@pytest.mark.parametrize(("alpha", "z"), [(0.05, 1.959964), (0.01, 2.575829)])
def test_with_no_discordant_pair_the_interval_still_has_a_width(pairs, alpha, z):
    end = z**2 / (pairs + z**2)
    assert interval(0, 0, pairs, alpha) == pytest.approx((-end, end), rel=1e-5)


def test_the_interval_covers_the_true_difference():
    tables = [(wins, losses, 40 - wins - losses) for wins in range(41) for losses in range(41 - wins)]
    ends = [interval(wins, losses, 40, 0.05) for wins, losses, _ in tables]
    for (wins, losses, _), (low, high) in zip(tables, ends, strict=True):
        assert -1 <= low <= (wins - losses) / 40 <= high <= 1
        assert mcnemar(wins, losses) >= 0.05 or not low <= 0 <= high
    for win, loss in ((0.01, 0.01), (0.001, 0.05), (0.1, 0.2), (0.4, 0.1)):
        chances = multinomial.pmf(tables, 40, [win, loss, 1 - win - loss])
        assert (
            sum(p for p, (low, high) in zip(chances, ends, strict=True) if low <= win - loss <= high) > 0.93
        )
