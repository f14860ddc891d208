"""Assertions for ordinary tests: that a kernel matches a reference, holds to a contract, and is reached."""

import dis
import gc
import inspect
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from kernelproof._errors import InputError, suggestion
from kernelproof._execution.backends import in_processes, in_this_process
from kernelproof._matching.calls import select_calls
from kernelproof._reporting.commits import place_of
from kernelproof._running.assertion import Asserted, require_pass
from kernelproof._running.options import ONE_CASE, Options
from kernelproof._running.runner import Runner
from kernelproof._running.selection import select
from kernelproof._schema.project import chosen_bank
from kernelproof.kernels._registry import BUILTINS, Request, Unavailable
from kernelproof.operations import OPERATIONS

__all__ = ["assert_contract", "assert_matches", "assert_reached"]


def assert_matches(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    strict: bool = False,
    device: object = None,
    seed: int = 0,
    case: str | None = None,
) -> None:
    """Raise AssertionError unless `kernel(*args, **kwargs)` computes what the torch `reference` does.

    The kernel is judged on this example and on probes with other values, and `args` are left unchanged.
    It may be more precise than the reference, unless `strict` requires every rounding of that. Bad input
    raises ValueError.
    """
    __tracebackhide__ = True
    if not (callable(kernel) and callable(reference)):
        raise TypeError("the kernel and the reference must be callables")
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, as in (x,), not {type(args).__name__}")

    from kernelproof._matching.assertion import match  # only now, since these import torch
    from kernelproof._tracing.formula import NotFollowed

    try:
        options = Options(device=None if device is None else str(device), seed=seed, case=case)
        result, notices = match(kernel, reference, args, kwargs or {}, strict, options)
    except NotFollowed as error:
        raise AssertionError(f"No evidence: {error}") from None
    except InputError as error:
        raise ValueError(str(error)) from None
    asserted = Asserted(result, notices, [ONE_CASE] if case else [], place_of(kernel))
    require_pass(asserted, f"{result.kernel} against {result.contract}")


def assert_contract(
    kernel: Callable[..., Any] | str,
    contract: str | os.PathLike[str],
    *,
    bank: str | os.PathLike[str] | None = None,
    device: object = None,
    cases: int | None = None,
    seed: int = 0,
    case: str | None = None,
    calls: str | os.PathLike[str] | None = None,
) -> None:
    """Raise AssertionError unless `kernel` passes `contract`. With anything unchecked, it has not.

    A callable runs in this process. A string names a kernel as `--kernel` does, and runs in a process of its
    own. The keywords are the options of `kernelproof check`. Bad input raises ValueError.
    """
    __tracebackhide__ = True
    if not (callable(kernel) or isinstance(kernel, str)):
        raise TypeError(f"the kernel must be a callable or a name, not {type(kernel).__name__}")
    try:
        named = chosen_bank(None if bank is None else os.fspath(bank))
        on = None if device is None else str(device)
        folder = None if calls is None else os.fspath(calls)
        asserted = _run(
            kernel,
            os.fspath(contract),
            Options(named, on, cases, seed, case, known_failures=False, calls=folder),
        )
    except InputError as error:
        raise ValueError(str(error)) from None
    require_pass(asserted, f"{asserted.result.kernel} on {asserted.result.contract}")


def _run(kernel: Callable[..., Any] | str, source: str, options: Options) -> Asserted:
    is_named = isinstance(kernel, str)
    name = kernel if isinstance(kernel, str) else getattr(kernel, "__qualname__", type(kernel).__name__)
    names = [source], [name] if is_named else []
    selection = select_calls(*names, options.calls) if options.calls else select(*names)
    (contract,) = selection.contracts
    with Runner(options, in_processes if is_named else in_this_process({name: kernel})) as runner:
        (result,) = runner.run(contract, [name], cases=selection.cases.get(contract.source))
    for each in () if is_named else result.cases:  # no command line can name a closure
        each.repeat = "make this call again" if each.broken_rule else f"add case={each.id!r} to this call"
    return Asserted(result, runner.notices, options.caveats(runner.bank), place_of(kernel).absolute())


@contextmanager
def assert_reached(kernel: str | Callable[..., Any], operation: str | None = None) -> Iterator[None]:
    """Raise AssertionError unless `kernel` is called inside the block, and returns.

    `kernel` is a callable, "MODULE:FUNCTION", or a built-in name with its `operation`. Nothing is patched:
    the kernel's own code is watched, so it does not matter how the caller came by it.
    """
    __tracebackhide__ = True
    outer = _resolve(kernel, operation)
    # A decorator may fall back on its own, so what it wraps must return too.
    inner = inspect.unwrap(outer)
    watches = [_Watch(outer), *([_Watch(inner)] if inner is not outer and inspect.isfunction(inner) else [])]
    with _profiling(watches[0].on_event), _profiling(watches[-1].on_event):
        yield
    name = f"{kernel} {operation}" if operation else getattr(kernel, "__qualname__", kernel)
    if not all(watch.called for watch in watches):
        raise AssertionError(f"the kernel {name} was never called")
    if not all(watch.returned for watch in watches):
        raise AssertionError(f"the kernel {name} never returned: it raised, and its exception was caught")


def _resolve(kernel: str | Callable[..., Any], operation: str | None) -> Any:
    if not isinstance(kernel, str) or ":" in kernel:
        if operation is not None:
            raise ValueError("an operation goes only with a built-in kernel's name")
        return pkgutil.resolve_name(kernel) if isinstance(kernel, str) else kernel
    if kernel not in BUILTINS:
        raise ValueError(f"there is no built-in kernel {kernel!r}; {suggestion(kernel, BUILTINS)}")
    requests = {name: Request(name, "e4m3", None, (name,)) for name in OPERATIONS}
    offered = [name for name, request in requests.items() if BUILTINS[kernel].has(request)]
    if operation not in offered:
        raise ValueError(f"{kernel} has no operation {operation!r}; {suggestion(operation or '', offered)}")

    import torch

    try:
        return BUILTINS[kernel].load(requests[operation], "cuda" if torch.cuda.is_available() else "cpu")
    except Unavailable as reason:
        raise AssertionError(f"the kernel {kernel} {operation} cannot run here: {reason}") from None


class _Watch:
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
def _profiling(on_event: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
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
