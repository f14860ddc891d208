"""Why some elements of a tape's results cannot be judged."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._envelope import Accumulator
from .bounds import settle
from .evaluate import ranges
from .model import Tape


def vanishes_in_amax(tape: Tape, operands: Sequence[Any], accumulator: Accumulator) -> bool:
    """Says whether an amax is tiny or zero somewhere, and only steps after an amax are unjudged."""
    tiny, after_amax = False, set[int]()
    for index, result in enumerate(ranges(tape, operands, accumulator) if tape.amaxes else ()):
        if after_amax.union(tape.amaxes).intersection(tape.steps[index].inputs):
            after_amax.add(index)
        else:
            with np.errstate(all="ignore"):
                settled = settle(result)
            if np.isnan(settled.low).any() or np.isnan(settled.high).any():
                return False
            tiny |= index in tape.amaxes and bool((settled.low < 2.0**-100).any())
    return tiny


def why_unjudged(tape: Tape, operands: Sequence[Any], accumulator: Accumulator) -> str:
    """Names the first step on the way to the results that cannot be judged, and the reason."""
    with np.errstate(all="ignore"):
        settled = [settle(each) for each in ranges(tape, operands, accumulator)]
    unjudged = [(np.isnan(each.low) | np.isnan(each.high)).any() for each in settled]
    step, earlier = tape.steps[tape.outputs[0]], tape.outputs
    while found := [each for each in earlier if unjudged[each]]:
        step = tape.steps[found[0]]
        earlier = step.inputs
    if not step.inputs:
        return f"`{step.text}` is not finite"
    if step.op in ("topk", "provided", "scatter", "reinterpret", "integer"):
        return f"`{step.text}` depends on a value or a tie on which sound kernels differ"
    last = settled[step.inputs[-1]]
    root, divides = step.op in ("sqrt", "rsqrt"), step.op in ("rsqrt", "quotient", "divide")
    causes = {
        "takes the root of a negative number": root & (last.value < 0),
        "divides by zero": divides & (last.value == 0),
        "may take the root of a negative number": root & (last.low < 0),
        "may divide by zero": divides & (last.low <= 0) & (last.high >= 0),
        "takes the logarithm of a number that is not positive": (step.op in ("log", "log2"))
        & (last.low <= 0),
    }
    return f"`{step.text}` " + next((words for words, where in causes.items() if where.any()), "may overflow")
