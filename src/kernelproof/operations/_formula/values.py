"""What a formula is written with. A value holds no numbers: each step on it is recorded on a tape."""

import inspect
import linecache
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice, permutations
from typing import Any

import numpy as np

from kernelproof.oracles._tape import Step

Block = tuple[int | None, ...]


@dataclass
class Recorder:
    largest: float  # of the FP8 format
    steps: list[Step] = field(default_factory=list)

    def add(
        self,
        op: str,
        inputs: Sequence["Value"],
        shape: tuple[int, ...],
        dtype: str | None = None,
        detail: Any = None,
        text: str = "",
    ) -> "Value":
        if 0 in shape:
            raise ValueError(f"a value of shape {list(shape)} has no elements")
        self.steps.append(
            Step(op, tuple(each._index for each in inputs), shape, dtype, detail, text or _text())
        )
        return Value(self, len(self.steps) - 1)


class Value:
    """A tensor in a formula. It has a shape, arithmetic, `<` and `>`, and broadcasts as NumPy does."""

    __array_ufunc__ = None  # NumPy's own functions know nothing of envelopes

    def __init__(self, recorder: Recorder, index: int) -> None:
        self._recorder, self._index, self._step = recorder, index, recorder.steps[index]
        self._block: Block | None = None  # of an operand that is another's scales

    @property
    def shape(self) -> tuple[int, ...]:
        return self._step.shape

    def reshape(self, *shape: int) -> "Value":
        return self._moved("reshape", _hollow(self).reshape(*shape))

    def transpose(self, first: int, second: int) -> "Value":
        return self._moved("transpose", _hollow(self).swapaxes(first, second), (first, second))

    def __getitem__(self, key: Any) -> "Value":
        key = key if isinstance(key, tuple) else (key,)
        for each in key:
            forward = isinstance(each, slice) and (each.step or 1) > 0
            if not (forward or each is None or each is ... or isinstance(each, int)):
                raise TypeError("a value takes as indices only integers, forward slices, None and ...")
        key = key if ... in key else (*key, ...)
        return self._moved("index", _hollow(self)[key], key)

    def __add__(self, other: "Value | float") -> "Value":
        return _elementwise("add", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self + -other

    def __rsub__(self, other: float) -> "Value":
        return -self + other

    def __mul__(self, other: "Value | float") -> "Value":
        return _elementwise("multiply", self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return _elementwise("quotient", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return _elementwise("quotient", other, self)

    def __neg__(self) -> "Value":
        return _elementwise("negate", self, dtype=self._step.dtype)

    def __abs__(self) -> "Value":
        return _elementwise("absolute", self, dtype=self._step.dtype)

    def __gt__(self, other: "Value | float") -> "Value":
        return _elementwise("greater", self, other)

    def __lt__(self, other: "Value | float") -> "Value":
        return _elementwise("greater", other, self)

    def __eq__(self, other: object) -> bool:
        raise TypeError("values are compared with < and > alone")

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value; use where(condition, a, b)")

    def __array__(self, *arguments: Any, **keywords: Any) -> np.ndarray:
        raise TypeError("a formula is written with the functions of kernelproof.formula, not NumPy's")

    __radd__, __rmul__ = __add__, __mul__

    def _moved(self, op: str, result: np.ndarray, detail: Any = None) -> "Value":
        return self._recorder.add(op, [self], result.shape, self._step.dtype, detail)


def bf16(x: Value) -> Value:
    """A rounding point: to bfloat16, to nearest with ties to even."""
    return _elementwise("round", x, dtype="bf16")


def f16(x: Value) -> Value:
    """A rounding point: to float16."""
    return _elementwise("round", x, dtype="f16")


def f32(x: Value) -> Value:
    """A rounding point: to float32."""
    return _elementwise("round", x, dtype="f32")


def fp8(x: Value, largest: float | None = None) -> Value:
    """A rounding point: to the contract's FP8 format, saturating at its largest value or at this one."""
    return _elementwise("round", x, dtype="fp8", detail=largest or _values(x)[0]._recorder.largest)


def divide(a: Value | float, b: Value | float) -> Value:
    """True division, correctly rounded to float32, where `a / b` may be a few ulps off."""
    return _elementwise("divide", a, b, dtype="f32")


def dot(x: Value, weight: Value) -> Value:
    """x · weightᵀ by the contract's accumulator, for [..., M, K] and [..., N, K]."""
    x, weight = _values(x, weight)
    if min(len(x.shape), len(weight.shape)) < 2 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"dot takes [..., M, K] and [..., N, K], not {list(x.shape)} and {list(weight.shape)}"
        )
    batch = np.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    return x._recorder.add("dot", [x, weight], (*batch, x.shape[-2], weight.shape[-2]))


def sum(x: Value) -> Value:
    """Over the last axis, which is dropped, by the contract's accumulator."""
    (x,) = _values(x)
    return x._recorder.add("sum", [x], x.shape[:-1])


def max(x: Value) -> Value:
    """Over the last axis, which is dropped."""
    (x,) = _values(x)
    return x._recorder.add("max", [x], x.shape[:-1], x._step.dtype)


def abs(x: Value) -> Value:
    return x.__abs__()


def maximum(a: Value | float, b: Value | float) -> Value:
    return _elementwise("maximum", a, b)


def minimum(a: Value | float, b: Value | float) -> Value:
    return -maximum(-a, -b)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    if not isinstance(condition, Value) or condition._step.op != "greater":
        raise TypeError("the condition of where is a comparison of a value, with < or >")
    return _elementwise("where", condition, a, b)


def concatenate(parts: Sequence[Value], axis: int = -1) -> Value:
    parts = _values(*parts)
    dtypes = {each._step.dtype for each in parts}
    shape = np.concatenate([_hollow(each) for each in parts], axis).shape
    return parts[0]._recorder.add(
        "concatenate", parts, shape, dtypes.pop() if len(dtypes) == 1 else None, axis
    )


def dequantize(codes: Value, scale: Value) -> Value:
    """Each code times the scale of its block, not rounded."""
    codes, scale = _values(codes, scale)
    if scale._block is None or len(scale._block) != len(codes.shape):
        raise TypeError("dequantize takes an FP8 operand, and the operand that is declared as its scales")
    shape = tuple(size if each else 1 for size, each in zip(codes.shape, scale._block, strict=True))
    return codes * scale._recorder.add(
        "spread", [scale], shape, "f32", (codes.shape, scale._block), scale._step.text
    )


def exp(x: Value) -> Value:
    return _elementwise("exp", x)


def sigmoid(x: Value) -> Value:
    return _elementwise("sigmoid", x)


def tanh(x: Value) -> Value:
    return _elementwise("tanh", x)


def erf(x: Value) -> Value:
    return _elementwise("erf", x)


def sqrt(x: Value) -> Value:
    return _elementwise("sqrt", x)


def rsqrt(x: Value) -> Value:
    return _elementwise("rsqrt", x)


def _elementwise(op: str, *operands: Value | float, dtype: str | None = None, detail: Any = None) -> Value:
    values = _values(*operands)
    for short, full in permutations(values, 2):
        _check_dropped_axis(short, full)
    try:
        shape = np.broadcast_shapes(*(each.shape for each in values))
    except ValueError:
        shapes = " and ".join(str(list(each.shape)) for each in values)
        raise ValueError(f"`{_text()}` cannot broadcast {shapes}") from None
    return values[0]._recorder.add(op, values, shape, dtype, detail)


def _check_dropped_axis(short: Value, full: Value) -> None:
    """One value for each row meets the columns: of the rows that it came from, or where it cannot fit."""
    if not short.shape or short.shape != full.shape[:-1] or math.prod(short.shape) == 1:
        return
    steps = short._recorder.steps
    fits = all(1 in pair or pair[0] == pair[1] for pair in zip(short.shape, full.shape[1:], strict=True))
    for step in (steps[each] for each in sorted(_aligned(steps, short._index))):
        if step.op in ("sum", "max") and (
            not fits or _aligned(steps, step.inputs[0]) & _aligned(steps, full._index)
        ):
            raise ValueError(
                f"`{_text()}` sets {list(short.shape)} against the last axes of {list(full.shape)}, "
                f"since `{step.text}` drops its axis; put it back with [..., None]"
            )


def _aligned(steps: list[Step], index: int) -> set[int]:
    """This step, and those that it follows element by element."""
    found = {index}
    for later in range(index, -1, -1):
        if later in found and steps[later].op not in ("dot", "index", "reshape", "transpose"):
            found.update(each for each in steps[later].inputs if steps[each].shape == steps[index].shape)
    return found


def _values(*operands: Any) -> list[Value]:
    """With numbers as constants."""
    recorder = next((each._recorder for each in operands if isinstance(each, Value)), None)
    if recorder is None:
        raise TypeError("at least one argument must be a value of the formula; use math for plain numbers")
    for each in operands:
        if not isinstance(each, Value) and not (
            isinstance(each, int | float | np.number) and math.isfinite(each)
        ):
            raise TypeError(f"a formula takes its own values and finite numbers, not {each!r:.40}")
    return [
        each if isinstance(each, Value) else recorder.add("constant", [], (), None, float(each), f"{each:g}")
        for each in operands
    ]


def _hollow(x: Value) -> np.ndarray:
    """Of the same shape, in no memory."""
    return np.empty(x.shape, np.dtype([]))


def _text() -> str:
    """The expression of the formula that is being evaluated."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    assert frame
    top, bottom, left, right = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    lines = [
        each.encode() for each in linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 : bottom]
    ]
    if not lines or top != frame.f_lineno:
        return f"line {frame.f_lineno}"
    lines[-1] = lines[-1][:right]
    return " ".join(b" ".join(lines)[left:].decode(errors="replace").split())
