"""Run Triton kernels without a GPU, with a GPU's results and a bound on the work."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# Work is counted, never timed, so that the same cases are too large on every machine.
# These are rough nanoseconds on one core, for an interpreted operation and for each element of its result.
_OPERATION_COST = 40_000
_ELEMENT_COST = 3
_LIMIT = 10 * 10**9


class TooLarge(BaseException):
    """Too much work to interpret. No `except Exception` in a kernel or in Triton stops it."""


@dataclass
class Watch:
    """Counts launches, and the work that they do."""

    too_large: bool
    launches: int = 0
    _earlier_cost: int = 0
    _launch_cost: int = 0
    _programs: int = 0
    _started: int = 0

    def start_launch(self) -> None:
        self.launches += 1
        if self.too_large:
            raise TooLarge("too large for Triton's interpreter")
        self._earlier_cost += self._launch_cost
        self._launch_cost = self._started = 0

    def start_program(self, programs: int) -> None:
        self._programs = programs
        self._started += 1

    def count_operation(self, elements: int) -> None:
        if not self._started:
            return
        self._launch_cost += _OPERATION_COST + _ELEMENT_COST * elements
        if self._earlier_cost + self._launch_cost * self._programs // self._started > _LIMIT:
            raise TooLarge(f"too large for Triton's interpreter: over {_LIMIT // 10**9} s of work")


_watches: list[Watch] = []


@contextmanager
def watch(too_large: bool) -> Iterator[Watch]:
    """Count launches. One raises TooLarge if `too_large`, or once the projected work is over the limit."""
    _watches.append(Watch(too_large))
    try:
        yield _watches[-1]
    finally:
        _watches.pop()


@functools.cache
def install() -> None:
    """Turn on Triton's interpreter for this process and correct it. Call it before Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    if not isinstance(tl.sum, InterpretedFunction):
        raise RuntimeError("Triton was imported before its interpreter was turned on: set TRITON_INTERPRET=1")
    correct()


@functools.cache
def correct() -> None:
    from kernelproof.kernels import _interpreter_launch, _interpreter_numerics

    _interpreter_numerics.correct()
    _interpreter_launch.correct(_watches)
