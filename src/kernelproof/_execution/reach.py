"""Finding the Triton kernels that a function may launch, from the names that its code uses."""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

_LIBRARIES = ("torch", "triton", "numpy", "kernelproof", *sys.stdlib_module_names)


def reaches_triton(function: Any) -> bool:
    if not (jit := sys.modules.get("triton.runtime.jit")):
        return False
    seen, waiting = {}, [function]
    while waiting:
        if isinstance(each := waiting.pop(), jit.KernelInterface):
            return True
        if id(each) not in seen:
            seen[id(each)] = each
            waiting += _named_by(each)
    return False


def _named_by(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if str(getattr(value, "__module__", "builtins")).partition(".")[0] in _LIBRARIES:
        return []
    if inspect.isclass(value):
        return [getattr(each, "__func__", each) for each in vars(value).values()]
    if not inspect.isfunction(value):
        return [type(value)]
    names = set(_names(value.__code__))
    found = [value.__globals__.get(name) for name in names]
    found += inspect.getclosurevars(value).nonlocals.values()
    return found + [vars(each).get(name) for each in found if inspect.ismodule(each) for name in names]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
