"""Flash attention may fold the softmax's scale into its queries, and round those for its matrix units.

That is one choice for the whole call, so each way is tried. A range that held them all would hide faults.
"""

import math
from dataclasses import replace

from kernelproof.oracles._tape.model import Step, Tape


def with_scaled_queries(tape: Tape) -> list[Tape]:
    """Gives the tape of each such way: with the scale, and with the scale times log2(e)."""
    scales = {
        index: _factor_after(tape, index)
        for index, step in enumerate(tape.steps)
        if step.op == "dot" and step.detail.rounds is not None and step.detail.weights is None
    }

    def steps(factor: float) -> tuple[Step, ...]:
        return tuple(
            replace(step, detail=replace(step.detail, prescale=scales[i] * factor)) if i in scales else step
            for i, step in enumerate(tape.steps)
        )

    return [replace(tape, steps=steps(factor)) for factor in (1, 1 / math.log(2)) if scales]


def _factor_after(tape: Tape, product: int) -> float:
    """Gives the number by which a product is multiplied next, or 1."""
    for step in (each for each in tape.steps[product:] if each.op in ("multiply", "quotient")):
        first, second = (tape.origin(each, "may_round", "about") for each in step.inputs)
        number = tape.steps[first if second == product else second]
        if product in (first, second) and number.op == "constant" and not number.shape and number.detail:
            return float(number.detail) if step.op == "multiply" else 1 / float(number.detail)
    return 1.0
