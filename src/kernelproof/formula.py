"""The building blocks of an operation of your own. Only the names in `__all__` are public."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kernelproof.operations import _formula
from kernelproof.operations._formula import *  # noqa: F403
from kernelproof.operations._formula import __all__ as __all__
from kernelproof.operations._formula.definition import Definition, TorchBody
from kernelproof.operations._formula.operands import Operand


def operation(  # type: ignore[no-redef]
    operands: Mapping[str, Operand], *, strict: bool = False, **keywords: Any
) -> Callable[[Callable[..., Any]], Definition]:
    """Makes an operation of a formula, or of a plain torch function.

    With `strict`, every rounding of a torch function is required. The further keywords are `multiple_of`,
    `in_place`, `variants`, `harmless` and the keys of the operation's contract, `shapes` among them.
    """

    def define(body: Callable[..., Any]) -> Definition:
        as_torch = None if _uses_building_blocks(body, set()) else partial(_torch_body, strict)
        return _formula.operation(operands, **keywords)(body, _torch_body=as_torch)

    return define


def _torch_body(strict: bool, definition: Definition, function: Callable[..., Any]) -> TorchBody:
    from kernelproof._tracing.formula import TorchFormula  # only now, since it imports torch

    signature = definition._signature
    return TorchFormula(definition.__name__, function, list(signature.operands), strict, signature.in_place)


def _uses_building_blocks(value: Any, seen: set[int]) -> bool:
    """Says whether a function, or any that it names, uses this module, and so is no torch function.

    It is decided before any call, so that a mistake in a formula is not reported as one in torch code.
    """
    if id(value) in seen or not (inspect.isfunction(value) or inspect.ismodule(value)):
        return False
    seen.add(id(value))
    if inspect.ismodule(value):
        return value.__name__ == __name__
    if value.__module__ == _formula.Value.__module__:
        return True
    named = [value.__globals__.get(name) for name in value.__code__.co_names]
    return any(_uses_building_blocks(each, seen) for each in named)
