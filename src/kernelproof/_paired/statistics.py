"""The test and the interval for paired yes-or-no outcomes."""

import math

from scipy import optimize, stats


def mcnemar(wins: int, losses: int) -> float:
    """The exact two-sided p-value."""
    return float(stats.binomtest(wins, wins + losses).pvalue) if wins + losses else 1.0


def interval(wins: int, losses: int, pairs: int, alpha: float) -> tuple[float, float]:
    """Tango's score interval for (wins - losses) / pairs. It has a width even if no pair differs."""
    z = float(stats.norm.isf(alpha / 2))
    return _low_end(wins, losses, pairs, z), -_low_end(losses, wins, pairs, z)


def _low_end(wins: int, losses: int, pairs: int, z: float) -> float:
    def excess(difference: float) -> float:
        b = (2 * pairs - wins + losses) * difference - wins - losses
        c = -losses * difference * (1 - difference)
        # The most likely chance of a loss, given this difference.
        loss = (math.sqrt(max(b * b - 8 * pairs * c, 0)) - b) / (4 * pairs)
        deviation = math.sqrt(max(2 * loss + difference * (1 - difference), 0) / pairs)
        return math.atan2(estimate - difference, deviation) - math.atan(z)  # finite where the score is not

    estimate = (wins - losses) / pairs
    return -1.0 if losses == pairs else float(optimize.brentq(excess, -1, estimate))
