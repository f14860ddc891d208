"""The faults of a formula's indices, masks and writes in place."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.kernels._mutants.mutant import Fault, Mutant, Step, misreading

# Each takes an array of indices, and keeps them below the largest.
_OF_INDICES: dict[str, Step] = {
    "has its indices one too low": lambda x: np.maximum(x - 1, 0),
    "takes its indices to be consecutive": lambda x: np.minimum(x[..., :1] + np.arange(x.shape[-1]), x.max()),
    "holds its indices in 8 bits": lambda x: x & 0xFF,
    "holds its indices in 16 bits": lambda x: x & 0xFFFF,
}
_OF_SKIPS: dict[str, Step] = {
    "takes -1 for 0": lambda x: x.clamp(min=0),
    "takes 0 for -1": lambda x: x.where(x > 0, -1),
    "ends at its first -1": lambda x: x.where((x < 0).cumsum(-1) == 0, -1),
}
_OF_MASKS: dict[str, Step] = {"is ignored": torch.ones_like, "is inverted": torch.logical_not}


def of_operands(plain: Any, tapes: Sequence[Any]) -> Iterator[Mutant]:
    """Yields kernels that misread a mask, or indices among which some are skipped."""
    for position, contents in tapes[0].integers.items():
        skips = any((tape.integers[position] < 0).any() for tape in tapes)
        for words, change in (_OF_MASKS if contents.dtype == bool else _OF_SKIPS if skips else {}).items():
            name = f"`{tapes[0].steps[position].text}` {words}"
            yield Mutant("indexing", name, misreading(plain, position, change))


def faults(tape: Any, index: int) -> Iterator[Fault]:
    """Yields the faults of a step that reads or writes through arrays of indices, or writes in place."""
    step = tape.steps[index]
    if step.op not in ("index", "put") or index not in tape.live:
        return
    for words, change in _OF_INDICES.items():
        if any(_are_indices(each) and (change(each) != each).any() for each in step.detail):
            yield "indexing", words, partial(_with_indices, change)
    if step.op == "put":
        yield "state", "is not written", lambda step, old, new: old
        yield "state", "keeps the old value where the new one is zero", partial(merged, _unless_zero)
        yield "state", "is added to, and not replaced", partial(merged, torch.add)


def _are_indices(key: Any) -> bool:
    return isinstance(key, np.ndarray) and key.dtype != bool and key.ndim > 0 and key.size > 0


def _with_indices(change: Step, step: Any, *inputs: torch.Tensor) -> torch.Tensor:
    key = tuple(change(each) if _are_indices(each) else each for each in step.detail)
    return compute(replace(step, detail=key), *inputs)


def _unless_zero(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return new.where(new != 0, old)


def merged(merge: Step, step: Any, target: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Does a `put` step, but writes what `merge` makes of the old values and the new."""
    return compute(step, target, merge(compute(replace(step, op="index"), target), new))
