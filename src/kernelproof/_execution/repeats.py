"""Calling a kernel again and again on one input."""

import time
from collections.abc import Callable

import numpy as np

from kernelproof._model.job import identical

_LEAST, _MOST, _SECONDS = 4, 300, 1.0


def repeat(run: Callable[[str], list[np.ndarray]], deterministic: bool, twice: bool = False) -> str | None:
    """Repeats a call for about a second, or just twice. Names the first that differs, if that is a fault."""
    seconds = _SECONDS if deterministic else _SECONDS / 4  # then only a gross difference can show
    first, deadline = run("call 1 of many"), time.monotonic() + seconds
    for count in range(2, 3 if twice else _MOST + 1):
        again = run(f"call {count} of many")
        if deterministic and not identical(first, again):
            return f"call {count} gave other bits than call 1 for the same input"
        if count >= _LEAST and time.monotonic() > deadline:
            break
    return None
