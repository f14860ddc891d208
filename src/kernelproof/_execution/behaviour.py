"""The calls that make up a job, and what they show of a kernel beyond its values."""

import inspect
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from . import streams
from .allocations import GuardedAllocations, poisoned_allocations
from .buffers import FINITE, LAYOUTS, Buffer, nan_byte
from .calls import Calls, Placed, Stop, identical, refill

_LEAST_REPEATS, _MOST_REPEATS, _REPEAT_SECONDS = 4, 300, 1.0


def exercise(calls: Calls, too_large: bool) -> None:
    job = calls.job
    placed = {name: calls.place(name) for name in job.arguments}
    if job.other_contents:
        _reuse_buffers(calls, placed, job.other_contents, too_large)
    outputs = _first_call(calls, placed, too_large)
    result = outputs[0] if len(outputs) == 1 and not job.in_place and _takes_out(calls) else None
    if result is not None:
        calls.run("with `out` full of NaN", placed | {"out": _out(calls, result, "contiguous")})
    if job.views:
        _pass_views(calls, placed, result)
    if job.other_contents:
        if result is not None:
            calls.run(
                "with `out` full of numbers", placed | {"out": _out(calls, result, "contiguous", FINITE)}
            )
        _repeat(calls, placed)
        if calls.device != "cpu" and not calls.outcome.interpreted:
            streams.side_stream(calls, placed, job.other_contents)
            streams.graph(calls, placed, job.other_contents)


def _first_call(calls: Calls, placed: Placed, too_large: bool) -> list[np.ndarray]:
    allocations = GuardedAllocations()

    def launch() -> Any:
        with poisoned_allocations(), allocations:
            return calls.launch(placed)

    refill(placed, {name: calls.job.arguments[name] for name in calls.job.in_place if calls.outcome.runs})
    outputs = calls.run("", placed, too_large, launch)
    if overrun := allocations.overrun():
        calls.violation("memory", "", overrun)
    return outputs


def _takes_out(calls: Calls) -> bool:
    try:
        return "out" in inspect.signature(calls.kernel).parameters
    except (TypeError, ValueError):  # a compiled function may have no signature
        return False


def _out(calls: Calls, like: np.ndarray, layout: str, byte: int | None = None) -> Buffer:
    dtype = getattr(torch, like.dtype.name)
    out = Buffer(like.shape, dtype, calls.device, layout, FINITE)
    out.poison(nan_byte(dtype) if byte is None else byte)
    return out


def _reuse_buffers(calls: Calls, placed: Placed, other: dict[str, object], too_large: bool) -> None:
    """Anything that the kernel remembers of these buffers is stale on its next call."""
    refill(placed, other)
    returned = calls.call("", placed, too_large)
    earlier = calls.outputs("", placed, returned)
    refill(placed, calls.job.arguments)
    how = "after a call with other contents in the same buffers"
    calls.run(how, placed)
    if not calls.job.in_place and not identical(earlier, calls.outputs(how, placed, returned)):
        calls.violation("state", "", "a later call overwrote the result of an earlier one")


def _repeat(calls: Calls, placed: Placed) -> None:
    first, deadline = calls.run("call 1 of many", placed), time.monotonic() + _REPEAT_SECONDS
    for count in range(2, 3 if calls.outcome.interpreted else _MOST_REPEATS + 1):
        again = calls.run(f"call {count} of many", placed)
        if calls.job.deterministic and not identical(first, again):
            calls.violation(
                "deterministic", "", f"call {count} gave other bits than call 1 for the same input"
            )
        if count >= _LEAST_REPEATS and time.monotonic() > deadline:
            return


def _pass_views(calls: Calls, placed: Placed, result: np.ndarray | None) -> None:
    """Each operand alone, since refusing one view says nothing of the others; and the caches together."""
    makers: dict[str, Callable[[str], Buffer | float]] = {
        name: partial(calls.place, name) for name, each in placed.items() if isinstance(each, Buffer)
    }
    if result is not None:
        makers["out"] = partial(_out, calls, result)
    arrays: dict[str, Any] = calls.job.arguments | {"out": result}
    shapes = {name: arrays[name].shape for name in makers}
    groups = [(name,) for name in makers] + ([calls.job.in_place] if calls.job.in_place else [])
    groups += [tuple(makers)] if len(makers) > 1 else []
    tried, refused = 0, 0
    for names in groups:
        seen = {_strides(shapes, names, "contiguous")}
        for layout in LAYOUTS:
            if (strides := _strides(shapes, names, layout)) in seen:
                continue
            seen.add(strides)
            tried += 1
            try:
                calls.run(
                    f"{', '.join(names)} {layout}", placed | {name: makers[name](layout) for name in names}
                )
            except Stop as stop:
                if stop.status != "refused":
                    raise
                refused += 1
    if refused:
        calls.outcome.notes.append(f"refused {refused} of {tried} strided views, as a kernel may")


def _strides(shapes: dict[str, tuple[int, ...]], names: tuple[str, ...], layout: str) -> tuple[int, ...]:
    """The strides that matter: those of dimensions longer than 1."""
    return tuple(
        stride
        for name in names
        for size, stride in zip(shapes[name], LAYOUTS[layout](shapes[name]), strict=True)
        if size > 1
    )
