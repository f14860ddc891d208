"""A factor that a whole row shares, such as an RMS norm's.

Its error stretches all of a row alike, so the elements near a rounding boundary cannot flip independently.
The steps from the factor to a product are therefore also done for each narrow piece of its range.
"""

import math

import numpy as np

from .._envelope import FEW_ULPS
from .bounds import Bounds
from .model import Tape

_PIECES = 16
_MOST_ELEMENTS = 1 << 19


def sharing_a_factor(tape: Tape) -> dict[int, int]:
    """Gives the steps between a row's square root and the x of a product, each with that root's step."""
    found: dict[int, int] = {}
    for index, step in enumerate(tape.steps):
        if step.shape[-1:] == (1,) and tape.steps[tape.origin(index)].op in ("sqrt", "rsqrt"):
            found[index] = index
        elif step.kind.elementwise and math.prod(step.shape) <= _MOST_ELEMENTS:
            roots = {found[each] for each in step.inputs if each in found}
            if len(roots) == 1 and len(tape.steps[min(roots)].shape) == len(step.shape):
                found[index] = roots.pop()
    needed = {step.inputs[0] for step in tape.steps if step.op == "dot" and not step.detail}
    for index in reversed(found):
        if index in needed and found[index] != index:
            needed.update(tape.steps[index].inputs)
    return {index: root for index, root in found.items() if index in needed}


def in_pieces(factor: Bounds) -> Bounds:
    """Cuts a range into pieces on a new first axis. They overlap, as each element has its own division."""
    shares = np.linspace(0, 1, _PIECES + 1).reshape(-1, *(1,) * factor.value.ndim)
    edges, own = factor.low + (factor.high - factor.low) * shares, FEW_ULPS * factor.magnitude
    low, high = np.maximum(edges[:-1] - own, factor.low), np.minimum(edges[1:] + own, factor.high)
    return Bounds(np.broadcast_to(factor.value, low.shape), low, high)
