"""Passing operands as views, which a kernel may refuse but must not get wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelproof._model.job import Stop
from kernelproof.oracles._rounding import bits

from .buffers import BROADCAST, LAYOUTS, UNALIGNED, Buffer
from .calls import Calls, Placed

_SLICED = "as one of two slices of a buffer"
# The name that a contract's `layouts` has for each of LAYOUTS. Those not listed are `transposed`.
_KINDS = {"with padded rows": "padded", _SLICED: "padded", "with a step of 2": "stepped"}


def pass_strided(calls: Calls, placed: Placed, result: np.ndarray | None) -> None:
    """Passes each operand alone as a view, since one refusal hides the rest, and then several together."""
    makers: dict[str, Callable[[str], Buffer]] = {
        name: partial(calls.place, name) for name, each in calls.job.arguments.items() if _has_layouts(each)
    }
    if result is not None and _has_layouts(result):
        makers["out"] = partial(calls.place_out, result)
    arrays: dict[str, Any] = {"out": result} | calls.job.arguments
    shapes = {name: arrays[name].shape for name in makers}
    accepted = []
    written = tuple(name for name in calls.job.in_place if name in makers)
    for names in dict.fromkeys([*((name,) for name in makers), written, tuple(makers)]):
        has_vector = any(len(shapes[name]) == 1 for name in names)
        wanted = [each for each in LAYOUTS if each == "contiguous" or _wants(calls, _kind(each, has_vector))]
        distinct = {_strides(shapes, names, layout): layout for layout in reversed(wanted)}
        for layout in (each for each in reversed(distinct.values()) if each != "contiguous"):
            views = {name: makers[name](layout) for name in names}
            accepted.append(_is_accepted(calls, f"{', '.join(names)} {layout}", placed | views))
    if not all(accepted):
        calls.outcome.notes.append(f"refused {accepted.count(False)} of {len(accepted)} strided views")
    if _wants(calls, "unaligned"):  # last, since it may fault the device
        _pass_unaligned(calls, placed | {name: make(UNALIGNED) for name, make in makers.items()})


def _pass_unaligned(calls: Calls, placed: Placed) -> None:
    """Passes unaligned operands. Unless the contract requires them, even a device fault is a refusal."""
    try:
        _run(calls, f"each operand {UNALIGNED}", placed)
    except Stop as stop:
        if stop.status not in ("refused", "raised") or calls.job.layouts:
            raise
        calls.outcome.notes.append(f"takes no unaligned operands: {stop.message}")


def pass_broadcasts(calls: Calls, placed: Placed) -> None:
    for name, value in calls.job.arguments.items():
        repeats = _has_layouts(value) and len(value) > 1 and (bits(value) == bits(value)[0]).all()
        if repeats and name not in calls.job.in_place and _wants(calls, "broadcast"):
            _is_accepted(calls, f"{name} {BROADCAST}", placed | {name: calls.place(name, BROADCAST)})


def _has_layouts(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.size > 0


def _wants(calls: Calls, kind: str) -> bool:
    return calls.job.layouts is None or kind in calls.job.layouts


def _kind(layout: str, has_vector: bool) -> str:
    """Gives a contract's name for a layout. A vector that is one of two slices has a step of 2."""
    return "stepped" if layout == _SLICED and has_vector else _KINDS.get(layout, "transposed")


def _is_accepted(calls: Calls, how: str, placed: Placed) -> bool:
    try:
        _run(calls, how, placed)
    except Stop as stop:
        if stop.status != "refused" or calls.job.layouts:
            raise
        return False
    return True


def _run(calls: Calls, how: str, placed: Placed) -> None:
    if calls.outcome.plain_runs is None and not calls.outcome.violations:
        calls.outcome.plain_runs = len(calls.outcome.runs)
    calls.on_view = True
    try:
        calls.run_guarded(how, placed)
    finally:
        calls.on_view = False


def _strides(shapes: dict[str, tuple[int, ...]], names: tuple[str, ...], layout: str) -> tuple[int, ...]:
    """Gives the strides that matter, which are those of dimensions longer than 1."""
    return tuple(
        stride
        for name in names
        for size, stride in zip(shapes[name], LAYOUTS[layout](shapes[name]), strict=True)
        if size > 1
    )
