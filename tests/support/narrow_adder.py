"""gfx950's adder for FP8, FP6 and FP4 as rocjitsu describes it, in fractions."""

import math
from fractions import Fraction

from emulator.pseudocode.values import rounded


def power(value, least=2.0**-126):
    return Fraction(max(2.0 ** (math.frexp(value)[1] - 1) if value else 0, least))


def narrow_pass(a, b, c, least, scale=1):
    """Adds one pass of products to `c`. They go in groups of 8, and are cut to 13 bits."""
    groups = []
    for group in (slice(k, k + 8) for k in range(0, len(a), 8)):
        pairs = [(x, y) for x, y in zip(a[group], b[group], strict=True) if x * y]
        top = max([power(x, least[0]) * power(y, least[1]) for x, y in pairs], default=Fraction(1, 2**999))
        cut = sum(math.trunc(Fraction(x * y) / top * 2**13) for x, y in pairs)
        groups.append((top * scale, cut * top * scale / 2**13))

    def down(value, unit):
        return math.floor(value / unit) * unit

    top = max(each for each, _ in groups)
    dot, top = sum(down(total, top / 2**24) for _, total in groups), max(top, power(c))
    total = down(dot, top / 2**32) + (down(Fraction(c), top / 2**24) if power(c) >= top / 2**25 else 0)
    total = down(total, power(total) / 2**31)
    return rounded(total, 32).number if total else 0.0
