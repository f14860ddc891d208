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
    if not resemblance.is_far:
        return
    plain, groupings = program.plain, _groupings(resemblance)
    right = resemblance.at_wrong(plain.outputs({}) or [])
    for words, count, changes in sorted((*_slices(program), *_edges(program)), key=lambda each: each[1]):
        tried = []
        for index in range(count if 1 < count <= _MOST_INDICES else 0):
            outputs = plain.outputs(changes(index))
            tried.append(resemblance.at_wrong(outputs) if outputs else right * np.nan)
            yield words, lambda: None  # which lets the search end here, once its work is spent
        values = np.array(tried).reshape(-1, len(right))
        are_given, are_right = resemblance.agrees(values), np.abs(values - right) <= np.abs(right) / 2**7
        if min(are_given.any(0).mean(), are_right.any(0).mean()) < _SHARE:
            continue
        for axes, rows in groupings:
            if (taken := _by_row(are_given, rows)) is not None and (
                due := _by_row(are_right, rows)
            ) is not None:
                outputs_with = partial(_with_indices, program, resemblance, changes, axes, taken)
                yield f"{words}{DETAIL}: {_described(taken, due)}", outputs_with
                break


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


def _groupings(resemblance: Resemblance) -> list[tuple[tuple[int, ...], np.ndarray]]:
    """Gives each choice of axes that group the sampled wrong elements into rows, with few rows first."""
    places = [np.unravel_index(each.wrong_at, each.got.shape or (1,)) for each in resemblance.outputs]
    rank, found = max(map(len, places)), []
    for axes in (each for count in range(min(rank, 3) + 1) for each in combinations(range(rank), count)):
        keys = [
            np.stack([np.full_like(place[0], n), *(place[min(axis, len(place) - 1)] for axis in axes)], 1)
            for n, place in enumerate(places)
        ]
        rows = np.unique(np.concatenate(keys), axis=0, return_inverse=True)[1].reshape(-1)
        if np.count_nonzero(resemblance.telling) - rows.max() > max(_LEAST_SPARE, len(rows) // 2):
            found.append((axes, rows))
    return sorted(found, key=lambda each: each[1].max())


def _by_row(hits: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """Gives each element the index that suits its row best, if those indices suit nearly all elements."""
    members = np.equal.outer(rows, np.arange(rows.max() + 1)).astype(np.float32)
    best = (hits.astype(np.float32) @ members).argmax(0)[rows]
    return best if hits[best, np.arange(len(rows))].mean() >= _SHARE else None


def _with_indices(
    program: Program,
    resemblance: Resemblance,
    changes: Callable[[int], Changes],
    axes: tuple[int, ...],
    taken: np.ndarray,
) -> Outputs:
    """Gives the outputs in which each whole row takes the index of its sampled wrong elements."""
    outputs, by_row = program.plain.outputs({}), []
    ends = np.cumsum([len(each.wrong_at) for each in resemblance.outputs])
    for each, own in zip(resemblance.outputs, np.split(taken, ends[:-1]), strict=True):
        shape = [size if axis in axes else 1 for axis, size in enumerate(each.got.shape or (1,))]
        indices, places = np.full(shape, -1), np.unravel_index(each.wrong_at, each.got.shape or (1,))
        indices.flat[np.ravel_multi_index(places, shape, mode="clip")] = own
        by_row.append(torch.tensor(indices))
    for index in np.unique(taken).tolist():
        if not (outputs and (new := program.plain.outputs(changes(index)))):
            return None
        outputs = [x.where(i == index, old) for x, old, i in zip(new, outputs, by_row, strict=True)]
    return outputs


def _described(taken: np.ndarray, due: np.ndarray) -> str:
    pairs = sorted(set(zip(due.tolist(), taken.tolist(), strict=True)))
    if len(pairs) > 1 and len(shifts := {new - old for old, new in pairs}) == 1:
        return f"{abs(shift := shifts.pop())} too {'high' if shift > 0 else 'low'}"
    more = ", …" * (len(pairs) > _MOST_SHOWN)
    old, new = (", ".join(map(str, each)) + more for each in zip(*pairs[:_MOST_SHOWN], strict=True))
    return f"{new} for {old}"
