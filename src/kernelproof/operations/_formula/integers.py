"""The contents of indices and masks, which are valid in every case."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from kernelproof._errors import InputError
from kernelproof.oracles._tape.model import Tape

from .._operation import Rng

if TYPE_CHECKING:
    from .operands import Operand

_SKIPPED = 0.2  # the usual share of indices that are -1


def limit_of(operand: "Operand", sizes: Mapping[str, int]) -> int:
    """Gives the number that the operand's indices stay below."""
    return math.prod(sizes[each] if isinstance(each, str) else each for each in operand.below)


def draw(operand: "Operand", sizes: Mapping[str, int], rng: Rng) -> np.ndarray:
    """Gives scattered indices with the largest and the least among them, or a mask with no empty row."""
    shape, limit = operand.shape(sizes), limit_of(operand, sizes)
    if operand.role == "size":
        return np.array(limit, operand.dtype)
    count, width = math.prod(shape[:-1]), shape[-1]
    if operand.role == "mask":
        mask = rng.random((count, width)) < 0.5
        mask[np.arange(count), rng.integers(width, size=count)] = True
        return mask.reshape(shape)
    if operand.distinct:
        rows = np.stack([rng.choice(limit, width, replace=False) for _ in range(count)])
    else:
        rows = rng.integers(limit, size=(count, width))
    rows[rng.random(rows.shape) < _SKIPPED * operand.skip] = -1
    for end, row in ((0, rows[0]), (limit - 1, rows[-1])):
        if end not in row:
            others = np.flatnonzero(row != 0)
            row[rng.choice(others) if others.size else 0] = end
    return rows.reshape(shape).astype(operand.dtype)


def check_indices(tape: Tape) -> None:
    """Refuses a negative index and two writes to one place, both of which NumPy would take."""
    for step in (each for each in tape.steps if each.op in ("index", "put")):
        arrays = [each for each in step.detail if isinstance(each, np.ndarray | np.integer)]
        if any((each < 0).any() for each in arrays):
            raise InputError(f"`{step.text}` has a negative index: leave out those that are skipped")
        if step.op == "put" and arrays and not any(each.dtype == bool for each in arrays):
            places = np.array([each.ravel() for each in np.broadcast_arrays(*arrays)])
            if not np.diff(places[:, np.lexsort(places)]).any(axis=0).all():
                raise InputError(f"`{step.text}` is written twice at one index: declare the indices distinct")


def _consecutive(x: np.ndarray, operand: "Operand", limit: int) -> None:
    x.flat[:] = True if operand.role == "mask" else np.arange(x.size) % limit


def _falling(x: np.ndarray, operand: "Operand", limit: int) -> None:
    """Makes indices fall. Of a mask, it sets only the last element of each row."""
    places = np.arange(x.size)
    x.flat[:] = (places + 1) % x.shape[-1] == 0 if operand.role == "mask" else limit - 1 - places % limit


def _equal(x: np.ndarray, operand: "Operand", limit: int) -> None:
    if operand.role == "indices" and not operand.distinct:
        x[...] = limit // 2


def _skipping(places: list[int] | slice) -> "Pattern":
    def skip(x: np.ndarray, operand: "Operand", limit: int) -> None:
        if _can_skip(operand):
            x[..., places] = -1 if operand.skip else False

    return skip


def _empty_rows(x: np.ndarray, operand: "Operand", limit: int) -> None:
    if operand.role == "mask":
        x[::2] = False


def _can_skip(operand: "Operand") -> bool:
    return operand.skip or operand.role == "mask"


Pattern = Callable[[np.ndarray, "Operand", int], None]
# For each probe, how it changes a drawn operand in place, and whether an operand calls for it.
PATTERNS: dict[str, tuple[Pattern, Callable[["Operand"], bool]]] = {
    "consecutive-indices": (_consecutive, lambda operand: True),
    "falling-indices": (_falling, lambda operand: True),
    "equal-indices": (_equal, lambda operand: operand.role == "indices" and not operand.distinct),
    "skipped-ends": (_skipping([0, -1]), _can_skip),
    "empty-rows": (_empty_rows, lambda operand: operand.role == "mask"),
    "all-skipped": (_skipping(slice(None)), _can_skip),
}
