"""The freedom that a quantizer has with its scales, where an amax is zero or tiny."""

import numpy as np

from .._envelope import TINY
from .._scales import free_ends, with_floor
from .bounds import Bounds
from .model import Step, Tape


def raised_amax(amax: Bounds, tape: Tape) -> Bounds:
    """Widens an amax up to a contract's floor. Where its scale would be subnormal, that may become 1."""
    tiny = (amax.value > 0) & (amax.low < tape.fmt.max * TINY)
    if not (tape.amax_floor or tiny.any()):
        return amax
    high = with_floor(amax.high, tape.amax_floor) if tape.amax_floor else amax.high
    return Bounds(amax.value, amax.low, np.where(tiny, np.maximum(high, tape.fmt.max), high))


def free_scale(scale: Bounds, amax: Bounds, step: Step) -> tuple[Bounds, np.ndarray]:
    """Widens the scales of groups that are zero or tiny, and gives them with a mask of those groups."""
    assert step.dtype is not None
    free, low, high = free_ends(amax.low.reshape(step.shape), scale.value, step.dtype)
    if not free.any():
        return scale, free
    # A scale that only underflows is raised. One that the formula makes zero for a group of zeros stays.
    value = np.where((scale.value == 0) & (amax.value.reshape(step.shape) > 0), low, scale.value)
    return Bounds(
        value, np.where(free, np.fmin(low, value), scale.low), np.where(free, high, scale.high)
    ), free
