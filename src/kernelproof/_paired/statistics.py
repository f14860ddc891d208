"""The test and the interval for paired yes-or-no outcomes."""

import math
from bisect import bisect_left

from scipy import optimize, stats

MOST_PAIRS = 2_000_000  # no log is read that has more lines


def mcnemar(wins: int, losses: int) -> float:
    """Gives the exact two-sided p-value."""
    return float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0


def interval(wins: int, losses: int, pairs: int, alpha: float) -> tuple[float, float]:
    """Gives Tango's score interval for (wins - losses) / pairs, which has a width even if none differs."""
    z = float(stats.norm.isf(alpha / 2))
    return _low_end(wins, losses, pairs, z), -_low_end(losses, wins, pairs, z)


def pairs_needed(wins: int, losses: int, pairs: int, alpha: float, max_drop: float) -> int | None:
    """Gives how many pairs, at the same rates of wins and losses, would show a drop or rule out `max_drop`.

    It is None if `MOST_PAIRS` would not do.
    """
    z = float(stats.norm.isf(alpha / 2))

    def settles(count: int) -> bool:
        won, lost = wins * count / pairs, losses * count / pairs
        is_worse = losses > wins and mcnemar(math.ceil(won), math.floor(lost)) < alpha
        return is_worse or -_low_end(won, lost, count, z) <= max_drop

    count = bisect_left(range(MOST_PAIRS + 1), True, pairs + 1, key=settles)
    return count if count <= MOST_PAIRS else None


def _low_end(wins: float, losses: float, pairs: int, z: float) -> float:
    def excess(difference: float) -> float:
        b = (2 * pairs - wins + losses) * difference - wins - losses
        c = -losses * difference * (1 - difference)
        # The most likely chance of a loss, given this difference.
        loss = (math.sqrt(max(b * b - 8 * pairs * c, 0)) - b) / (4 * pairs)
        deviation = math.sqrt(max(2 * loss + difference * (1 - difference), 0) / pairs)
        return math.atan2(estimate - difference, deviation) - math.atan(z)  # finite where the score is not

    estimate = (wins - losses) / pairs
    return -1.0 if losses == pairs else float(optimize.brentq(excess, -1, estimate))
