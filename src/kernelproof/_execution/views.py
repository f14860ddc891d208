"""Passing operands as views, which a kernel may refuse but must not get wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelproof.oracles._rounding import bits

from .buffers import BROADCAST, LAYOUTS, UNALIGNED, Buffer
from .calls import Calls, Placed
from .messages import Stop


def pass_strided(calls: Calls, placed: Placed, result: np.ndarray | None) -> None:
    """Each operand alone, since refusing one view says nothing of the others; and the caches together."""
    makers: dict[str, Callable[[str], Buffer | float]] = {
        name: partial(calls.place, name) for name, each in placed.items() if isinstance(each, Buffer)
    }
    if result is not None:
        makers["out"] = partial(calls.place_out, result)
    arrays: dict[str, Any] = calls.job.arguments | {"out": result}
    shapes = {name: arrays[name].shape for name in makers}
    answered = []
    for names in dict.fromkeys([*((name,) for name in makers), calls.job.in_place, tuple(makers)]):
        distinct = {_strides(shapes, names, layout): layout for layout in reversed(LAYOUTS)}
        for layout in (each for each in reversed(distinct.values()) if each != "contiguous"):
            views = {name: makers[name](layout) for name in names}
            answered.append(_answers(calls, f"{', '.join(names)} {layout}", placed | views))
    if not all(answered):
        calls.outcome.notes.append(f"refused {answered.count(False)} of {len(answered)} strided views")
    # Last, since it may fault the device. No kernel has to take it, so only a wrong answer counts.
    try:
        calls.run(
            f"each operand {UNALIGNED}", placed | {name: make(UNALIGNED) for name, make in makers.items()}
        )
    except Stop as stop:
        if stop.status not in ("refused", "raised"):
            raise
        calls.outcome.notes.append(f"takes no unaligned operands: {stop.message}")


def pass_broadcasts(calls: Calls, placed: Placed) -> None:
    for name, value in calls.job.arguments.items():
        repeats = isinstance(value, np.ndarray) and len(value) > 1 and (bits(value) == bits(value)[0]).all()
        if repeats and name not in calls.job.in_place:
            _answers(calls, f"{name} {BROADCAST}", placed | {name: calls.place(name, BROADCAST)})


def _answers(calls: Calls, how: str, placed: Placed) -> bool:
    try:
        calls.run(how, placed)
    except Stop as stop:
        if stop.status != "refused":
            raise
        return False
    return True


def _strides(shapes: dict[str, tuple[int, ...]], names: tuple[str, ...], layout: str) -> tuple[int, ...]:
    """The strides that matter: those of dimensions longer than 1."""
    return tuple(
        stride
        for name in names
        for size, stride in zip(shapes[name], LAYOUTS[layout](shapes[name]), strict=True)
        if size > 1
    )
