"""The memory that a tape's steps take. benchmarks/memory.py holds these figures to real peaks."""

import math

from .attention import logits_at_once
from .bands import bands
from .model import Step, Tape
from .packing import with_packed_weights

# Bytes for each element: of a range that is kept for later steps, and of one that is being worked on.
_KEPT, _WORKED_ON = 32, 64


def while_evaluated(tape: Tape) -> int:
    """Gives the most bytes that one band holds beside the operands and the outputs."""
    _, band, _ = next(bands(with_packed_weights(tape)))
    stored, kept, held, most = set[int](), dict[int, int](), 0, 0
    for index, step in enumerate(band.steps):
        if step.op == "packed" or not step.inputs or _stays_stored(step, stored):
            stored.add(index)
            copies = step.op in ("put", "concatenate") or step.kind.stored
            kept[index] = working = size_of(step) * 4 * bool(copies)
        else:
            widened = [each for each in step.inputs[: 1 if step.op == "dot" else None] if each in stored]
            kept[index] = size_of(step) * _KEPT
            working = _WORKED_ON * max(size_of(band.steps[each]) for each in (index, *widened))
        most = max(most, held + working)
        held += kept[index] - sum(kept[each] for each in set(step.inputs) if band.last_use[each] == index)
    return most


def largest_intermediate(tape: Tape) -> int:
    """Gives the elements of the largest value that a kernel makes if it fuses nothing."""
    sizes = (
        logits_at_once(step) if step.op == "attention" else size_of(step)
        for step in tape.steps
        if step.inputs and not step.kind.move
    )
    return max(sizes, default=0)


def size_of(step: Step) -> int:
    return math.prod(step.shape)


def _stays_stored(step: Step, stored: set[int]) -> bool:
    return step.inputs[0] in stored and bool(step.kind.move or step.kind.stored)
