"""How much of an output an envelope really tests. A wide one would let nearly any kernel pass."""

import numpy as np

from kernelproof.operations._operation import Expected
from kernelproof.oracles._tape.dtypes import widen

LEAST_HELD = 0.5  # the share of each output that a pass on a user's own operands must rest on


def judged_share(expected: Expected) -> float:
    """Gives the share that is judged of the elements for which the reference is not NaN."""
    if expected.unjudged is None:
        return 1.0
    defined = ~np.isnan(widen(expected.value))
    return float((defined & ~expected.unjudged).sum() / max(defined.sum(), 1))


def held_share(expected: Expected) -> float:
    """Gives the share of an output's elements whose envelope is narrower than a tenth of its RMS."""
    if not expected.value.size or expected.low is None or expected.high is None:
        return 1.0
    value, low, high = widen(expected.value), widen(expected.low), widen(expected.high)
    defined = ~np.isnan(value)
    with np.errstate(invalid="ignore", over="ignore"):
        typical = np.sqrt(np.square(value[np.isfinite(value)]).sum() / max(defined.sum(), 1))
        held = defined & ((low == high) | (high - low <= typical / 10))
    held &= True if expected.unjudged is None else ~expected.unjudged
    return float(held.sum() / max(defined.sum(), 1))
