"""Matching the arguments of a recorded call to the parameters of an operation or a reference."""

from collections.abc import Callable
from functools import partial, wraps
from inspect import BoundArguments, Parameter, Signature
from types import SimpleNamespace
from typing import Any

import numpy as np

from .reading import Argument, Call, Unsaved


def bind(call: Call, signature: Signature) -> BoundArguments:
    """Gives a value to each parameter. Raises ValueError if one has none, or an argument would be lost.

    A parameter takes the argument of its name, or else the attribute of that name of an object such as
    `self`. The other parameters take the other arguments in order.
    """
    kinds = {each.kind for each in signature.parameters.values()}
    parameters = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    objects = [each.value for each in call.arguments if _is_object(each)]
    attributes = {name: value for each in reversed(objects) for name, value in vars(each).items()}
    named = attributes | {each.name: each.value for each in call.arguments}
    values = {each.name: named[each.name] for each in parameters if each.name in named}
    rest = [each for each in call.arguments if each.name not in values]
    unfilled = [each for each in parameters if each.name not in values]
    plain = [each for each in rest if not _is_object(each)]
    # An object is passed whole only to a function that lacks an argument without it, and takes no part of it.
    if (
        len(plain) >= sum(each.default is each.empty for each in unfilled)
        or values.keys() & attributes.keys()
    ):
        rest = plain
    for parameter in unfilled:
        if rest and (parameter.default is parameter.empty or rest[0].passed == "position"):
            values[parameter.name] = rest.pop(0).value
        elif parameter.default is parameter.empty:
            raise ValueError(f"nothing in the call gives `{parameter.name}`; it has {', '.join(named)}")
    for name, value in values.items():
        if isinstance(value, Unsaved):
            raise ValueError(f"`{name}` was of the type {value.type_name}, which is not recorded")
    return _bound(signature, values, rest, kinds)


def _bound(
    signature: Signature, values: dict[str, Any], rest: list[Argument], kinds: set[Any]
) -> BoundArguments:
    """Gives the rest to `*args` and `**kwargs`. Only what cannot change the result may be left over."""
    bound = signature.bind_partial()
    bound.arguments.update(values)
    bound.apply_defaults()
    more, keywords = [], {}
    for each in rest:
        if each.passed == "position" and Parameter.VAR_POSITIONAL in kinds:
            more.append(each.value)
        elif each.passed != "default" and Parameter.VAR_KEYWORD in kinds:
            keywords[each.name] = each.value
        elif each.passed != "default" and each.value is not None and each.name != "out":
            raise ValueError(f"no parameter takes its argument `{each.name}`")
    return signature.bind(*bound.args, *more, **bound.kwargs, **keywords)


def _is_object(argument: Argument) -> bool:
    return isinstance(argument.value, SimpleNamespace)


def kernel_adapter(bound: BoundArguments) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a wrapper that makes a kernel take a reference's arguments. It can be pickled.

    The kernel may take some by keyword only, and may lack a parameter that was left at its default.
    """
    parameters = bound.signature.parameters
    at_default = [
        name
        for name, value in bound.arguments.items()
        if not isinstance(value, np.ndarray) and repr(value) == repr(parameters[name].default)
    ]
    positional = [name for name, each in parameters.items() if each.kind < Parameter.VAR_POSITIONAL]
    return partial(_adapted, positional, at_default)


def _adapted(names: list[str], at_default: list[str], kernel: Callable[..., Any]) -> Callable[..., Any]:
    try:
        parameters = Signature.from_callable(kernel).parameters
    except ValueError:  # a function in C has no signature
        return kernel
    kinds = [each.kind for each in parameters.values()]
    if Parameter.VAR_POSITIONAL in kinds:
        return kernel
    room = sum(kind < Parameter.VAR_POSITIONAL for kind in kinds)

    @wraps(kernel)
    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs |= dict(zip(names[room:], args[room:], strict=False))
        kwargs = {name: each for name, each in kwargs.items() if name in parameters or name not in at_default}
        return kernel(*args[:room], *args[max(room, len(names)) :], **kwargs)

    return call
