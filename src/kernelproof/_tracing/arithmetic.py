"""The aten operators that compute, as steps. Each takes the arguments of its schema, with tensors as values.

An elementwise kind of step that names its torch function needs no entry here.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernelproof.oracles._tape.kinds import KINDS
from kernelproof.oracles._tape.values import Value

from .recorder import BOOL, CannotFollow, TorchRecorder, Trait, common_dtype, expanded, reshaped

Operator = Callable[..., Value]


def _value(tape: TorchRecorder, x: Any) -> Value:
    return x if isinstance(x, Value) else tape.number(x)


def _step(op: str, tape: TorchRecorder, *inputs: Any) -> Value:
    dtype = BOOL if op in ("greater", "at_least", "equal") else None
    return tape.step(op, *(_value(tape, each) for each in inputs), dtype=dtype)


def _add(tape: TorchRecorder, a: Any, b: Any, alpha: float = 1) -> Value:
    b = _value(tape, b)
    return _step("add", tape, a, b if alpha == 1 else -b if alpha == -1 else b * tape.number(alpha))


def _divide(tape: TorchRecorder, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    """Records a division. On a GPU, torch itself multiplies by the reciprocal of a Python number."""
    is_true = not tape.is_lenient and isinstance(b, Value) and not rounding_mode
    a, b = _value(tape, a), _value(tape, b)
    result = tape.step("divide", a, b, dtype=np.dtype(np.float32)) if is_true else a / b
    return tape.step(rounding_mode, result) if rounding_mode else result


def _power(tape: TorchRecorder, base: Any, exponent: Any) -> Value:
    """Records a power: by products for a whole exponent, by a root for ±0.5, and else by exp2 and log2."""
    if not isinstance(base, Value):
        return tape.step("exp2", exponent if base == 2 else exponent * tape.number(math.log2(base)))
    if not isinstance(exponent, Value) and abs(exponent) == 0.5:
        return tape.step("sqrt" if exponent > 0 else "rsqrt", base)
    if isinstance(exponent, Value) or exponent % 1 != 0:
        return tape.step("exp2", tape.step("log2", base) * _value(tape, exponent))
    if exponent < 0:
        return 1 / _power(tape, base, -exponent)
    if exponent < 2:
        return base if exponent else tape.constant(1)
    half = _power(tape, base, exponent // 2)
    return half * half * base if exponent % 2 else half * half


def _minimum(tape: TorchRecorder, a: Any, b: Any) -> Value:
    return -tape.step("maximum", -_value(tape, a), -_value(tape, b))


def _clamp(tape: TorchRecorder, x: Value, least: Any = None, most: Any = None) -> Value:
    x = x if least is None else _step("maximum", tape, x, least)
    return x if most is None else _minimum(tape, x, most)


def _where(tape: TorchRecorder, condition: Value, a: Any, b: Any) -> Value:
    a, b = _value(tape, a), _value(tape, b)
    return tape.step("where", condition, a, b, dtype=common_dtype(a, b))


def along(x: Value, dims: int | Sequence[int] | None) -> Value:
    """Joins these axes, or all if none is named, into one last axis."""
    rank = len(x.shape)
    axes = sorted({each % max(rank, 1) for each in np.atleast_1d(dims)}) if dims or dims == 0 else range(rank)
    order = [*(each for each in range(rank) if each not in axes), *axes][:rank]
    if order != sorted(order):
        strides = np.empty(x.shape, np.uint8).transpose(order).strides
        shape = tuple(x.shape[each] for each in order)
        x = x._recorder.add("strided", [x], shape, x._step.dtype, (strides, 0))
    kept = x.shape[: max(rank - len(axes), 0)]
    return reshaped(x, (*kept, math.prod(x.shape[len(kept) :])))


def back_to(x: Value, dim: int) -> Value:
    """Moves the last axis back to where `along` took it from."""
    for axis in range(len(x.shape) - 1, dim % len(x.shape), -1):
        x = x.transpose(axis, axis - 1)
    return x


def _sum(tape: TorchRecorder, x: Value, dims: Any = None, *_: Any, **__: Any) -> Value:
    product = tape.steps[x._step.inputs[0]] if x._step.op == "may_round" else x._step
    if product.op == "multiply" and tape.is_lenient:
        a, b = (Value(tape, each) for each in product.inputs)
        if (Trait.SOFTMAX in tape.traits(a)) != (Trait.SOFTMAX in tape.traits(b)):  # attention, written out
            return tape.dot(*(along(expanded(each, x.shape), dims)[..., None, :] for each in (a, b)))
    rows = along(x, dims)
    scattered = Trait.OPTIONAL_ROUNDING in tape.traits(x)
    return tape.add("sum", [rows], rows.shape[:-1], None, scattered)


def _max(tape: TorchRecorder, x: Value, dims: Any = None, *_: Any) -> Value:
    rows = along(x, dims)
    return tape.add("max", [rows], rows.shape[:-1], x._step.dtype)


def _cumulative_sum(tape: TorchRecorder, x: Value, dim: int, **_: Any) -> Value:
    rows = along(x, dim)
    return back_to(tape.add("cumsum", [rows], rows.shape), dim)


def _softmax(tape: TorchRecorder, x: Value, dim: int, *_: Any) -> Value:
    return back_to(tape.softmax(along(x, dim)), dim)


def _round(tape: TorchRecorder, x: Value, decimals: int = 0) -> Value:
    if decimals:
        raise CannotFollow("a rounding to decimals")
    return tape.step("nearest", x)


_BY_TORCH_NAME: dict[str, Operator] = {
    kind.torch: partial(_step, op) for op, kind in KINDS.items() if kind.torch and kind.elementwise
}
# These are exact, so they also take integers that depend on a kernel's choices.
EXACT: dict[str, Operator] = {
    **{name: _BY_TORCH_NAME[name] for name in ("gt", "ge", "eq", "maximum", "abs")},
    "lt": lambda tape, a, b: _step("greater", tape, b, a),
    "le": lambda tape, a, b: _step("at_least", tape, b, a),
    "ne": lambda tape, a, b: _step("greater", tape, 1, _step("equal", tape, a, b)),
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": _minimum,
    "where": _where,
    "masked_fill": lambda tape, x, mask, value: _where(tape, mask, value, x),
    "fill": lambda tape, x, value: _value(tape, value),
    "zero": lambda tape, x: tape.constant(0),
    "clone": lambda tape, x, **_: x,
    "_to_copy": lambda tape, x, **_: x,
    "copy": lambda tape, target, source, *_: source,
    "amax": _max,
    "amin": lambda tape, x, *rest: -_max(tape, -x, *rest),
}
ARITHMETIC: dict[str, Operator] = _BY_TORCH_NAME | {
    "add": _add,
    "sub": lambda tape, a, b, alpha=1: _add(tape, a, b, -alpha),
    "rsub": lambda tape, a, b, alpha=1: _add(tape, b, a, -alpha),
    "div": _divide,
    "reciprocal": lambda tape, x: 1 / x,
    "pow": _power,
    "round": _round,
    "sum": _sum,
    "cumsum": _cumulative_sum,
    "_softmax": _softmax,
}
# These are followed on integers that hold the bits of floats. Each maps to NumPy's name for it.
ON_BITS = {
    **{name: name for name in ("add", "bitwise_and", "bitwise_or", "bitwise_xor")},
    **dict.fromkeys(("__lshift__", "bitwise_left_shift"), "left_shift"),
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), "right_shift"),
    "sub": "subtract",
}
