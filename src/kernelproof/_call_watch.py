"""Telling from Python's profiling events whether a callable was called, and whether it returned."""

import dis
import gc
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any


class CallWatch:
    """Picks one callable's calls out of the profiling events."""

    def __init__(self, kernel: Any) -> None:
        self.called = self.returned = False
        self._running: set[FrameType] = set()
        self._function, self._variables = _identify(kernel)
        self._code = getattr(self._function, "__code__", None)

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event.startswith("c_"):
            if argument is self._function:
                self.called = True
                self.returned |= event == "c_return"
        elif event == "call" and frame.f_code is self._code:
            # The closure is read now, since state such as a counter changes between calls.
            variables = {**inspect.getclosurevars(self._function).nonlocals, **self._variables}
            if _same(dict(frame.f_locals), variables) and not self._is_of_a_sibling(frame):
                self.called = True
                self._running.add(frame)
        elif frame in self._running:
            self._running.remove(frame)
            # The event is the same when an exception ends the frame. Only the last instruction differs.
            self.returned |= dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")

    def _is_of_a_sibling(self, frame: FrameType) -> bool:
        """Says whether the frame has the defaults of another function with the same code, and not its own."""
        variables = dict(frame.f_locals)
        if self.returned or _same(variables, _defaults(self._function) | self._variables):
            return False
        siblings = (each for each in gc.get_referrers(self._code) if inspect.isfunction(each))
        return any(_same(variables, _defaults(each)) for each in siblings)


def _defaults(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    return {name: each.default for name, each in parameters.items() if each.default is not each.empty}


def _identify(kernel: Any, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """Gives the function behind a callable, and the arguments that tell it from others with the same code."""
    if isinstance(kernel, partial):
        return _identify(kernel.func, *kernel.args, *args, **{**kernel.keywords, **kwargs})
    if inspect.ismethod(kernel):
        return _identify(kernel.__func__, kernel.__self__, *args, **kwargs)
    if inspect.isbuiltin(kernel):
        return kernel, {}
    if inspect.isfunction(kernel):
        bound = inspect.signature(kernel, follow_wrapped=False).bind_partial(*args, **kwargs).arguments
        return kernel, dict(bound)
    if callable(kernel) and inspect.isfunction(type(kernel).__call__):
        return _identify(type(kernel).__call__, kernel, *args, **kwargs)
    raise ValueError(f"{kernel!r} cannot be watched: name the function that launches the kernel")


def _same(found: Any, bound: Any) -> bool:
    """Says whether a frame's variable holds what was bound. `*args` and `**kwargs` may hold more."""
    if isinstance(bound, tuple) and isinstance(found, tuple):
        return len(found) >= len(bound) and all(map(_same, found, bound))
    if isinstance(bound, dict) and isinstance(found, dict):
        return all(_same(found.get(key), value) for key, value in bound.items())
    return found is bound or (type(found) is type(bound) in (str, int, float) and found == bound)


@contextmanager
def profiling(on_event: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Sends events of this thread, and of those it starts, to `on_event` and to any enclosing block."""
    outer: Any = sys.getprofile()
    outer_for_threads = threading.getprofile()

    def profile(frame: FrameType, event: str, argument: Any) -> None:
        on_event(frame, event, argument)
        if callable(outer):
            outer(frame, event, argument)

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield
    finally:
        threading.setprofile(outer_for_threads)
        sys.setprofile(outer if callable(outer) else None)
        if hasattr(outer, "enable"):  # cProfile, before Python 3.12
            outer.enable()
