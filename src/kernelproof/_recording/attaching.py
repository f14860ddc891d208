"""Putting a recorder between a function and all of its callers."""

import inspect
import operator
from functools import partial, reduce, update_wrapper
from types import FunctionType
from typing import Any

from kernelproof._errors import InputError, suggestion

from .recorder import CallRecorder, SelfFilter
from .sample import Recording

_RECORDER = "__kernelproof_recorder"  # begins the name of a global that a rerouted function calls


def attach(module: Any, path: str, recording: Recording) -> None:
    """Records the calls of the module's function or method. Raises InputError if it has no such one."""
    *parents, name = path.split(".")
    owner = reduce(_attribute, parents, module)
    target = _attribute(owner, name)
    if isinstance(target, CallRecorder):
        return
    only: SelfFilter | None = partial(_belongs_to, owner) if _is_inherited(owner, name) else None
    if isinstance(target, type) and hasattr(target, "forward"):
        return attach(module, f"{path}.forward", recording)
    if hasattr(type(target), "forward"):  # some decorators turn a function into a torch.nn.Module
        instance, target = target, type(target).forward
        only = partial(operator.is_, instance)
    # A bound method has its function inside, as has an operator from torch.library.custom_op.
    function = getattr(target, "__func__", None) or getattr(target, "_init_fn", target)
    if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
        raise InputError(f"{path} is a generator or a coroutine; name the function that does its arithmetic")
    if isinstance(function, FunctionType):
        _reroute(function, recording, only)
    elif isinstance(target, type):
        raise InputError(f"{path} is a class; name a method, as in MODULE:Class.forward")
    elif hasattr(target, "__getitem__") and hasattr(target, "arg_names"):
        raise InputError(f"{path} is a Triton kernel; name the Python function that launches it")
    elif not callable(target) or inspect.ismethoddescriptor(target):
        raise InputError(f"{path} is not a function")
    else:
        setattr(owner, name, CallRecorder(target, recording))


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        choices = [key for key, value in vars(owner).items() if callable(value) and key[:1] != "_"]
        raise InputError(f"{owner.__name__} has no {name!r}; {suggestion(name, choices)[:200]}") from None


def _is_inherited(owner: Any, name: str) -> bool:
    return (
        isinstance(owner, type)
        and name not in vars(owner)
        and isinstance(inspect.getattr_static(owner, name, None), FunctionType | classmethod)
    )


def _belongs_to(owner: type, self: Any) -> bool:
    return issubclass(self if isinstance(self, type) else type(self), owner)


def _reroute(function: FunctionType, recording: Recording, only: SelfFilter | None) -> None:
    """Replaces the function's code with a call of a recorder, which calls a copy of the function.

    The function stays the same object, so aliases, registries and earlier imports of it are all recorded.
    """
    code = function.__code__
    if any(name.startswith(_RECORDER) for name in code.co_names):
        return
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(copy, function)
    vars(copy).pop("__wrapped__")
    vars(copy).update(vars(function))
    name = f"{_RECORDER}_{id(function)}__"
    function.__globals__[name] = CallRecorder(copy, recording, only)
    # Python requires the new code to have the old one's free variables, though it never reaches them.
    free = ", ".join(code.co_freevars)
    scope: dict[str, Any] = {}
    exec(f"outer = lambda {free}: lambda *_a, **_k: {name}(*_a, **_k) if True else [{free}]", scope)
    relay = scope["outer"](*code.co_freevars).__code__
    function.__code__ = relay.replace(
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
    )
    function.__defaults__ = function.__kwdefaults__ = None
    vars(function).update(__wrapped__=copy, __signature__=inspect.signature(copy))
