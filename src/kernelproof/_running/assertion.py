"""Holding a kernel to a contract from inside an ordinary test."""

import os
import warnings
from collections.abc import Callable
from typing import Any

from kernelproof._errors import InputError
from kernelproof._execution.backends import in_processes, in_this_process
from kernelproof._model.result import Result
from kernelproof._results.terminal import explain, printable
from kernelproof._schema.project import chosen_bank

from .options import Options
from .runner import Runner
from .selection import select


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
        result, notices = _run(
            kernel,
            os.fspath(contract),
            Options(named, on, cases, seed, case, known_failures=False, calls=folder),
        )
    except InputError as error:
        raise ValueError(str(error)) from None
    require_pass(result, notices, f"{result.kernel} on {result.contract}")


def require_pass(result: Result, notices: list[str], head: str) -> None:
    """Raises AssertionError for any other verdict, and warns of what was left out."""
    __tracebackhide__ = True
    if result.verdict == "skipped":
        what = "not everything" if result.ran_on else "nothing"
        raise AssertionError(printable(f"No evidence: {what} was checked for {head}: {result.unchecked}"))
    if result.verdict != "pass":
        raise AssertionError(printable("\n".join([f"{result.verdict}: {head}", explain(result), *notices])))
    if skipped := [each for each in result.cases if each.verdict == "skipped"]:
        notices.append(f"Skipped {len(skipped)} of {len(result.cases)} cases of {head}: {skipped[0].reason}")
    for notice in notices:
        warnings.warn(printable(notice), stacklevel=3)


def _run(kernel: Callable[..., Any] | str, source: str, options: Options) -> tuple[Result, list[str]]:
    is_named = isinstance(kernel, str)
    name = kernel if isinstance(kernel, str) else getattr(kernel, "__qualname__", type(kernel).__name__)
    (contract,) = select([source], [name] if is_named else [], calls=options.calls).contracts
    with Runner(options, in_processes if is_named else in_this_process({name: kernel})) as runner:
        (result,) = runner.run(contract, [name])
    for each in () if is_named else result.cases:  # no command line can name a closure
        each.repeat = f"add case={each.id!r} to this call"
    return result, runner.notices
