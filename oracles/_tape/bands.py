"""Cutting a tape that works row by row into bands of rows, so that memory follows a band and not a tensor."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .model import Step, Tape

_ELEMENTS = 1 << 17  # in the widest step of a band
_ROWS_BESIDE_WEIGHTS = 32  # each band decodes a product's weights again


def bands(tape: Tape) -> Iterator[tuple[slice, Tape, set[int]]]:
    """Yields each band's rows, a tape that computes those alone, and the steps that are cut to them."""
    is_large = max(math.prod(step.shape) for step in tape.steps) > _ELEMENTS
    cut = _cut_steps(tape) if is_large and not tape.in_place else set()
    rows = tape.steps[tape.outputs[0]].shape[0] if cut else 1
    height = _ELEMENTS * rows // max([1, *(math.prod(tape.steps[index].shape) for index in cut)])
    height = max(height, _ROWS_BESIDE_WEIGHTS if any(tape.steps[i].op == "dot" for i in cut) else 1)
    if height >= rows:
        yield slice(None), tape, set()
        return
    band = None
    for start in range(0, rows, height):
        part = slice(start, min(start + height, rows))
        if band is None or part.stop == rows:
            steps = (
                _shortened(each, part.stop - start) if i in cut else each for i, each in enumerate(tape.steps)
            )
            band = replace(tape, steps=tuple(steps))
        yield part, band, cut


def _cut_steps(tape: Tape) -> set[int]:
    """Gives the steps whose first axis is the results' own, or none if a row depends on other rows."""
    if (
        len({tape.steps[index].shape[:1] for index in tape.outputs}) > 1
        or not tape.steps[tape.outputs[0]].shape
    ):
        return set()
    cut, whole = set(tape.outputs), set[int]()
    for index, step in reversed(list(enumerate(tape.steps))):
        if index in whole:
            whole.update(step.inputs)
        elif index in cut:
            if (by_rows := _taken_by_rows(step, [tape.steps[each] for each in step.inputs])) is None:
                return set()
            for each, is_cut in zip(step.inputs, by_rows, strict=True):
                (cut if is_cut else whole).add(each)
    return set() if cut & whole else cut


def _taken_by_rows(step: Step, inputs: list[Step]) -> list[bool] | None:
    """Says for each input whether a row of the step needs only that row of it. None means it mixes rows."""
    rank, first = len(step.shape), inputs[0].shape if inputs else ()
    aligned = [len(each.shape) == rank and each.shape[0] == step.shape[0] for each in inputs]
    if step.op == "dot":
        return aligned if rank > 2 else [True, False]
    if step.kind.elementwise or step.op == "operand":
        return aligned
    if step.op == "constant":  # every band can have its first rows, if all are alike, as padding is
        return [] if (step.detail == step.detail[:1]).all() else None
    if step.op == "index":
        places = sum(each is not None and each is not ... for each in step.detail)
        basic = not any(isinstance(each, np.ndarray) for each in step.detail)
        keeps_rows = basic and (
            step.detail[0] == slice(None) or (step.detail[0] is ... and places < len(first))
        )
    elif step.op in ("transpose", "concatenate"):
        keeps_rows = np.all(np.mod(step.detail, rank))
    elif step.op == "spread":
        keeps_rows = step.detail[1][0] == 1
    else:
        keeps_rows = step.op == "reshape" or (step.kind.along_last_axis and len(first) > 1)
    return [True] * len(inputs) if keeps_rows and first[:1] == step.shape[:1] else None


def _shortened(step: Step, rows: int) -> Step:
    detail = ((rows, *step.detail[0][1:]), step.detail[1]) if step.op == "spread" else step.detail
    detail = detail[:rows] if step.op == "constant" else detail
    return replace(step, shape=(rows, *step.shape[1:]), detail=detail)
