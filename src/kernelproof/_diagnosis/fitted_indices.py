"""Faults whose indices are read off the kernel's values: which slice a row took, or where its loop ended.

Every index is tried for all elements at once. Each row of the output then shows the index that gives the
kernel's values, and the one that gives the right values.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

import numpy as np
import torch

from .evaluation import Changes, Outputs, after
from .hypotheses import DETAIL, Hypothesis, Program
from .mask_faults import Band, band_of
from .reduction_faults import REDUCTIONS, keeping
from .resemblance import Resemblance

_MOST_INDICES = 400
_LEAST_SPARE = 16  # elements beyond the one in each row by which an index is chosen
_SHARE = 0.95
_MOST_SHOWN = 6
_Unknown = tuple[str, int, Callable[[int], Changes]]  # words, the number of indices, and the change for each


def wrong_indices(program: Program, resemblance: Resemblance) -> Iterator[Hypothesis]:
    rows = list(_groupings(resemblance)) if resemblance.is_far else []
    unknowns = sorted((*_slices(program), *_edges(program)), key=lambda each: each[1])
    for words, count, changes in unknowns if rows else ():
        if 1 < count <= _MOST_INDICES:
            found = []
            for index in range(count):
                found.append(program.plain.outputs(changes(index)))
                yield words, lambda: None  # which lets the search end here, once its work is spent
            yield from _read_off(program, resemblance, rows, words, found)


def _slices(program: Program) -> Iterator[_Unknown]:
    """Yields each axis of an operand, alone and with the like axes of others, such as a weight's scales."""
    graph = program.graph
    by_size: dict[int, list[tuple[int, int]]] = {}
    for index in graph.operands:
        for axis, size in enumerate(graph.shape(index)):
            by_size.setdefault(size, []).append((index, axis))

    def taking(axes: tuple[tuple[int, int], ...], at: int) -> Changes:
        return {i: after(partial(torch.narrow, dim=axis, start=at, length=1)) for i, axis in axes}

    for size, axes in by_size.items():
        for group in dict.fromkeys((*combinations(axes, 1), *combinations(axes, 2), tuple(axes))):
            if len({i for i, _ in group}) == len(group) and len({axis for _, axis in group}) == 1:
                names = " and ".join(graph.name(i) for i, _ in group)
                words = (
                    f"{'each of ' * (len(group) > 1)}{names} is read at wrong indices of axis {group[0][1]}"
                )
                yield words, size, partial(taking, group)


def _edges(program: Program) -> Iterator[_Unknown]:
    """Yields each end of a mask's visible range, and of a reduction's terms."""
    graph = program.graph

    def band(index: int) -> Band | None:
        if graph.steps[index].op not in REDUCTIONS:
            return band_of(program, index)
        count = graph.shape(graph.steps[index].inputs[0])[-1]
        return Band(torch.tensor(0), torch.tensor(count), count, lambda kept: partial(keeping, kept))

    def moved(bands: dict[int, Band], is_start: bool, at: int) -> Changes:
        return {i: b.moved(at, b.stop) if is_start else b.moved(b.first, at) for i, b in bands.items()}

    for steps in graph.expressions(graph.of_kind(*REDUCTIONS, "where", "add", "index")):
        if bands := {index: found for index in steps if (found := band(index))}:
            what = "terms" if graph.steps[steps[0]].op in REDUCTIONS else "visible range"
            count = max(each.count for each in bands.values()) + 1
            for verb in ("ends", "starts"):
                words = f"{graph.name(steps[0])} {verb} its {what} at wrong indices"
                yield words, count, partial(moved, bands, verb == "starts")


def _groupings(resemblance: Resemblance) -> Iterator[np.ndarray]:
    """Yields the ways to number the rows of the sampled wrong elements, with the fewest rows first."""
    outputs = [each for each in resemblance.outputs if len(each.wrong_at)]
    places = [np.unravel_index(each.wrong_at, each.got.shape or (1,)) for each in outputs]
    rank = max(map(len, places))
    found = []
    for axes in (each for count in range(min(rank, 3) + 1) for each in combinations(range(rank), count)):
        keys = [
            np.stack([np.full_like(place[0], n), *(place[min(axis, len(place) - 1)] for axis in axes)], 1)
            for n, place in enumerate(places)
        ]
        rows = np.unique(np.concatenate(keys), axis=0, return_inverse=True)[1].reshape(-1)
        if np.count_nonzero(resemblance.telling) - rows.max() > max(_LEAST_SPARE, len(rows) // 2):
            found.append(rows)
    yield from sorted(found, key=np.max)


def _read_off(
    program: Program, resemblance: Resemblance, groupings: list[np.ndarray], words: str, found: list[Outputs]
) -> Iterator[Hypothesis]:
    if not all(found):
        return
    values = np.stack([resemblance.at_wrong(each) for each in found if each])
    plain = resemblance.at_wrong(program.plain.outputs({}) or [])
    are_given = resemblance.agrees(values)
    are_right = np.abs(values - plain) <= np.abs(plain) / 2**7
    if min(are_given.any(0).mean(), are_right.any(0).mean()) < _SHARE:
        return
    for rows in groupings:
        members = np.equal.outer(rows, np.arange(rows.max() + 1)).astype(np.float32)
        taken, due = ((each.astype(np.float32) @ members).argmax(0) for each in (are_given, are_right))
        at = np.arange(len(rows))
        if min(are_given[taken[rows], at].mean(), are_right[due[rows], at].mean()) >= _SHARE:
            yield (
                f"{words}{DETAIL}: {_described(taken, due)}",
                partial(_with, program, resemblance, values[taken[rows], at]),
            )
            return


def _with(program: Program, resemblance: Resemblance, values: np.ndarray) -> Outputs:
    """Gives the right outputs, with these values at the sampled wrong elements."""
    outputs = [program.plain.values[each].contiguous().clone() for each in program.graph.outputs]
    ends = np.cumsum([len(each.wrong_at) for each in resemblance.outputs])
    for output, judged, own in zip(outputs, resemblance.outputs, np.split(values, ends[:-1]), strict=True):
        output.numpy().flat[judged.wrong_at] = own
    return outputs


def _described(taken: np.ndarray, due: np.ndarray) -> str:
    pairs = sorted(set(zip(due.tolist(), taken.tolist(), strict=True)))
    if len(pairs) > 1 and len(shifts := {new - old for old, new in pairs}) == 1:
        return f"{abs(shift := shifts.pop())} too {'high' if shift > 0 else 'low'}"
    more = ", …" * (len(pairs) > _MOST_SHOWN)
    old, new = (", ".join(map(str, each)) + more for each in zip(*pairs[:_MOST_SHOWN], strict=True))
    return f"{new} for {old}"
