"""Assertions for ordinary tests: that a kernel matches a reference, holds to a contract, and is reached."""

import inspect
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from kernelproof._call_watch import CallWatch, profiling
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
    """Raises AssertionError unless `kernel(*args, **kwargs)` computes what the torch `reference` does.

    The kernel is judged on this example and on probes with other values, and `args` are left unchanged.
    It may be more precise than the reference, unless `strict` requires each of the reference's roundings.
    Bad input raises ValueError.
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
    """Raises AssertionError unless `kernel` passes `contract`, and also if anything is left unchecked.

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
    """Raises AssertionError unless `kernel` is called inside the block, and returns.

    `kernel` is a callable, "MODULE:FUNCTION", or a built-in name with its `operation`. Nothing is patched:
    the kernel's own code is watched, so it does not matter how the caller came by it.
    """
    __tracebackhide__ = True
    outer = _resolve(kernel, operation)
    # A decorator may fall back on its own, so what it wraps must return too.
    inner = inspect.unwrap(outer)
    watches = [
        CallWatch(outer),
        *([CallWatch(inner)] if inner is not outer and inspect.isfunction(inner) else []),
    ]
    with profiling(watches[0].on_event), profiling(watches[-1].on_event):
        yield
    name = f"{kernel} {operation}" if operation else getattr(kernel, "__qualname__", kernel)
    if not all(watch.called for watch in watches):
        raise AssertionError(f"the kernel {name} was never called")
    if not all(watch.returned for watch in watches):
        raise AssertionError(f"the kernel {name} never returned: it raised, and its exception was caught")


def _resolve(kernel: str | Callable[..., Any], operation: str | None) -> Any:
    """Gives the callable that `assert_reached` is to watch."""
    if not isinstance(kernel, str) or ":" in kernel:
        if operation is not None:
            raise ValueError("an operation goes only with a built-in kernel's name")
        return pkgutil.resolve_name(kernel) if isinstance(kernel, str) else kernel
    if kernel not in BUILTINS:
        raise ValueError(f"there is no built-in kernel {kernel!r}; {suggestion(kernel, BUILTINS)}")
    requests = {name: Request(name, "e4m3") for name in OPERATIONS}
    offered = [name for name, request in requests.items() if BUILTINS[kernel].has(request)]
    if operation not in offered:
        raise ValueError(f"{kernel} has no operation {operation!r}; {suggestion(operation or '', offered)}")

    import torch

    try:
        return BUILTINS[kernel].load(requests[operation], "cuda" if torch.cuda.is_available() else "cpu")
    except Unavailable as reason:
        raise AssertionError(f"the kernel {kernel} {operation} cannot run here: {reason}") from None
