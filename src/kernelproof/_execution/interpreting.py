"""Interpreting Triton kernels in the user's own process, where Triton may have been imported already."""

import os
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from kernelproof.kernels import _interpreter


@contextmanager
def interpreting(device: str) -> Iterator[None]:
    """On the CPU, kernels that were defined for the compiler are interpreted until the block ends."""
    with ExitStack() as stack:
        if find_spec("triton") and (device == "cpu" or os.environ.get("TRITON_INTERPRET", "0") != "0"):
            _divert(stack)
        yield


def _divert(stack: ExitStack) -> None:
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    before = os.environ.get("TRITON_INTERPRET")
    stack.callback(_set_variable, before)
    _set_variable("1")
    _interpreter.correct()

    @cache
    def twin(function: Any) -> Any:
        return InterpretedFunction(function)

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        twin(kernel.fn).pre_run_hooks = kernel.pre_run_hooks
        return twin(kernel.fn).run(*args, **kwargs)

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return twin(kernel.fn)(*args, **kwargs)

    def bind(kernel: Any, instance: Any, owner: Any = None) -> Any:
        """For `x.sum()` and its like, which only the compiler knows how to bind."""
        return types.MethodType(kernel, instance) if isinstance(instance, tl.tensor) else kernel

    for name, method in {"run": run, "__call__": call, "__get__": bind}.items():
        stack.enter_context(patch.object(JITFunction, name, method, create=True))


def _set_variable(value: str | None) -> None:
    if value is None:
        os.environ.pop("TRITON_INTERPRET", None)
    else:
        os.environ["TRITON_INTERPRET"] = value
