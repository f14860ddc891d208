"""What a formula is written with. A value holds no numbers: each step on it is recorded on a tape."""

import inspect
import linecache
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, permutations
from types import FrameType
from typing import Any

import numpy as np

from .._formats import BF16, E2M1, E8M0, F16, F32, Format
from .attention import Attention
from .attention_range import AttentionFreedoms
from .block_scales import BlockScaling, ElementRounding
from .choices import TopK
from .dtypes import WIDE, is_integer, is_wide
from .model import Step, Tape

Block = tuple[int | None, ...]


@dataclass
class Recorder:
    """Collects the steps of a tape as a formula runs."""

    fmt: Format
    steps: list[Step] = field(default_factory=list)
    text: str = ""  # of the steps to come, where no formula's expression gives it
    checks_axes: bool = True  # refuses a broadcast that follows from an axis which a sum has dropped

    def add(
        self,
        op: str,
        inputs: Sequence["Value"],
        shape: tuple[int, ...],
        dtype: np.dtype | None = None,
        detail: Any = None,
        text: str = "",
    ) -> "Value":
        indices = tuple(each._index for each in inputs)
        self.steps.append(Step(op, indices, tuple(shape), dtype, detail, text or self.text or _text()))
        return Value(self, len(self.steps) - 1)

    def constant(self, value: Any) -> "Value":
        if isinstance(value, np.ndarray):
            return self.add("constant", [], value.shape, value.dtype, value)
        return self.add("constant", [], (), None, float(value), f"{value:g}")


def record(
    formula: Callable[..., Any],
    operands: Mapping[str, Any],
    fmt: Format,
    blocks: Mapping[str, Block] | None = None,
    in_place: Sequence[str] = (),
) -> Tape:
    """Calls a formula on values that stand for these arrays and numbers, of which only the shapes count.

    An array of integers or booleans is passed as it is, so the tape holds for those very contents.
    `blocks` has the block of each operand that is another's scales, and `in_place` names those written.
    """
    recorder, values = Recorder(fmt), []
    for i, (name, each) in enumerate(operands.items()):
        values.append(recorder.add("operand", [], np.shape(each), getattr(each, "dtype", F32), i, name))
        values[-1]._block = (blocks or {}).get(name)
    arguments = zip(values, operands.values(), strict=True)
    returned = formula(*(given if is_integer(value._step.dtype) else value for value, given in arguments))
    results = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
    for i, name in enumerate(operands):
        if values[i]._index != i and name not in in_place:
            raise TypeError(f"`{name}` is written, so declare it with in_place=[{name!r}]")
    written = tuple(i for i, name in enumerate(operands) if name in in_place)
    integers = {i: x for i, x in enumerate(operands.values()) if is_integer(recorder.steps[i].dtype)}
    for result in results or ([] if in_place else [None]):
        if not isinstance(result, Value) or result._step.dtype is None:
            raise TypeError("each result must be a tensor that ends in bf16, f16, f32, fp8 or fp4")
        if result._step.dtype == E2M1.dtype and (not result.shape or result.shape[-1] % 2):
            raise ValueError(f"an fp4 result has an even last dimension, not {list(result.shape)}")
    outputs = tuple(each._index for each in (*results, *(values[i] for i in written)))
    return Tape(tuple(recorder.steps), outputs, fmt, in_place=written, integers=integers)


class Value:
    """A tensor in a formula. It has a shape, arithmetic, `<` and `>`, and broadcasts as NumPy does."""

    __array_ufunc__ = None  # NumPy's own functions know nothing of envelopes

    def __init__(self, recorder: Recorder, index: int) -> None:
        self._recorder, self._index = recorder, index
        self._block: Block | None = None  # of an operand that is another's scales

    @property
    def _step(self) -> Step:
        return self._recorder.steps[self._index]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._step.shape

    def reshape(self, *shape: int) -> "Value":
        return self._moved("reshape", _shape_only(self).reshape(*shape))

    def transpose(self, first: int, second: int) -> "Value":
        return self._moved("transpose", _shape_only(self).swapaxes(first, second), (first, second))

    def __getitem__(self, key: Any) -> "Value":
        key = _key(key)
        if not (result := _shape_only(self)[key]).size and not any(
            isinstance(each, np.ndarray) for each in key
        ):
            raise ValueError(f"a value of shape {list(result.shape)} has no elements")
        return self._moved("index", result, key)

    def __setitem__(self, key: Any, new: "Value") -> None:
        """Writes to an operand in place."""
        key, steps, root = _key(key), self._recorder.steps, self._step
        while root.op == "put":
            root = steps[root.inputs[0]]
        if root.op != "operand":
            raise TypeError("only an operand itself can be written in place, not a view or a result of one")
        if not isinstance(new, Value) or new._step.dtype is None or new._step.dtype != root.dtype:
            raise TypeError(f"what is written to `{root.text}` must end in a rounding to its dtype")
        _shape_only(self)[key] = _shape_only(new)  # which raises if the shapes do not fit
        self._index = self._recorder.add("put", [self, new], self.shape, root.dtype, key)._index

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


def bf16(x: Value, *, optional: bool = False) -> Value:
    """Rounds to the nearest bfloat16, with ties to even. A kernel may skip an `optional` rounding."""
    return _rounding(x, BF16, optional)


def perhaps_bf16(x: Value) -> Value:
    """Marks an optional rounding whose result stays exact, so that it can lie on a later rounding's tie.

    The roundings of the products before it are settled here. A factor that a kernel moves across this point
    is allowed for only by their slack.
    """
    return _elementwise("may_store", x, detail=BF16)


def f16(x: Value, *, optional: bool = False) -> Value:
    """Rounds to the nearest float16, with ties to even. A kernel may skip an `optional` rounding."""
    return _rounding(x, F16, optional)


def f32(x: Value) -> Value:
    """Rounds to the nearest float32, with ties to even."""
    return _rounding(x, F32, False)


def fp8(x: Value, largest: float | None = None) -> Value:
    """Rounds to the contract's FP8 format, and saturates at its largest value or at this one."""
    fmt = _values(x)[0]._recorder.fmt
    return _elementwise("round", x, dtype=fmt.dtype, detail=largest or fmt.max)


def fp4(x: Value, *, ties: str = "even") -> Value:
    """Rounds to E2M1 and saturates. Ties go to `even`, `away`, `toward-zero` or `either` way."""
    return _elementwise("quantize", x, 1, dtype=E2M1.dtype, detail=ElementRounding(E2M1, ties))


def mx_scale(amax: Value, dtype: str, rule: str, *, scale_dtype: str = "e8m0") -> Value:
    """Gives the power of two that a block of `fp4` or `fp8` elements shares under this rule."""
    if scale_dtype not in ("e8m0", "f32"):
        raise ValueError(f"a block's scale is e8m0 or f32, not {scale_dtype!r}")
    held = F32 if scale_dtype == "f32" else E8M0.dtype
    return _elementwise("mx_scale", amax, dtype=held, detail=BlockScaling.of(_element(amax, dtype), rule))


def quantize_mx(
    x: Value, dtype: str, rule: str, *, block: int = 32, ties: str = "even", scale_dtype: str = "e8m0"
) -> tuple[Value, Value]:
    """Gives `fp4` or `fp8` codes, and a scale for each block of the last axis. The last may be short."""
    blocks, element = in_blocks(x, block), _element(x, dtype)
    scale = mx_scale(max(abs(blocks)), dtype, rule, scale_dtype=scale_dtype)
    codes = _elementwise(
        "quantize", blocks, scale[..., None], dtype=element.dtype, detail=ElementRounding(element, ties)
    )
    return from_blocks(codes, x.shape[-1]), scale


def through_mx(x: Value, dtype: str, rule: str, *, block: int = 32, ties: str = "even") -> Value:
    """Gives the codes of `quantize_mx` times their scales, for a kernel that returns neither."""
    blocks, rounding = in_blocks(x, block), ElementRounding(_element(x, dtype), ties)
    scale = mx_scale(max(abs(blocks)), dtype, rule)
    return from_blocks(_elementwise("requantize", blocks, scale[..., None], detail=rounding), x.shape[-1])


def in_blocks(x: Value, block: int) -> Value:
    """Splits the last axis into runs of this size, and fills the last of them with zeros."""
    if not (isinstance(block, int) and block > 0 and _values(x)[0].shape):
        raise ValueError(f"cannot cut {list(x.shape)} into blocks of {block!r}")
    return pad(x, -(-x.shape[-1] // block) * block).reshape(*x.shape[:-1], -(-x.shape[-1] // block), block)


def from_blocks(blocks: Value, size: int) -> Value:
    """Undoes `in_blocks`, for a last axis of this size."""
    joined = blocks.reshape(*blocks.shape[:-2], math.prod(blocks.shape[-2:]))
    return joined if joined.shape[-1] == size else joined[..., :size]


def divide(a: Value | float, b: Value | float, *, or_reciprocal: bool = False, ulps: int = 0) -> Value:
    """Divides truly and rounds correctly to float32, where `a / b` may be a few ulps off.

    A kernel may be `ulps` off even where b is a power of two. With `or_reciprocal`, it may instead multiply a
    by the float32 nearest to 1 / b.
    """
    detail = (or_reciprocal, ulps) if or_reciprocal or ulps else None
    return _elementwise("divide", a, b, dtype=F32, detail=detail)


def dot(x: Value, weight: Value) -> Value:
    """Gives x · weightᵀ by the contract's accumulator, for [..., M, K] and [..., N, K]."""
    x, weight = _values(x, weight)
    if min(len(x.shape), len(weight.shape)) < 2 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"dot takes [..., M, K] and [..., N, K], not {list(x.shape)} and {list(weight.shape)}"
        )
    batch = np.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
    return x._recorder.add("dot", [x, weight], (*batch, x.shape[-2], weight.shape[-2]))


def sum(x: Value) -> Value:
    """Sums the last axis by the contract's accumulator, and drops that axis."""
    (x,) = _values(x)
    return x._recorder.add("sum", [x], x.shape[:-1])


def atomic_sum(x: Value, dtype: np.dtype) -> Value:
    """Sums the last axis. A kernel may keep the total in this 16-bit dtype, and add in any order."""
    return x._recorder.add("atomic_sum", [x], x.shape[:-1], detail=dtype)


def max(x: Value) -> Value:
    """Gives the maximum along the last axis, and drops that axis."""
    (x,) = _values(x)
    return x._recorder.add("max", [x], x.shape[:-1], x._step.dtype)


def softmax(x: Value) -> Value:
    """Gives a softmax along the last axis. A kernel may compute it online, with a running maximum."""
    (x,) = _values(x)
    return x._recorder.add("softmax", [x], x.shape)


def attention(
    q: Value,
    k: Value,
    v: Value,
    scale: Value | float,
    visible: np.ndarray | tuple[Any, Any] | None = None,
    k_scale: Value | float = 1,
    v_scale: Value | float = 1,
    *,
    sinks: Value | None = None,
    dtype: str | None = None,
    allows: str | Sequence[str] | None = None,
) -> Value:
    """Gives softmax(scale × q · (k_scale × k)ᵀ) · (v_scale × v), rounded to `dtype` or else to that of q.

    q is [T, heads, D], k is [N, kv_heads, D] and v is [N, kv_heads, E]. `visible` is a mask [T, N], or each
    query's first key and the one past its last. `sinks` has a logit for each head, which joins the
    denominator alone. `allows` names one or more further freedoms.
    """
    inputs = _values(q, k, v, scale, k_scale, v_scale, *([] if sinks is None else [sinks]))
    q, k, v, *scales = inputs[:6]
    ranks = {len(each.shape) for each in (q, k, v)}
    if ranks != {3} or k.shape[:2] != v.shape[:2] or q.shape[2] != k.shape[2] or q.shape[1] % k.shape[1]:
        raise ValueError(
            "attention takes [T, heads, D], [N, kv_heads, D] and [N, kv_heads, E], with heads a multiple of "
            f"kv_heads, not {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if any(math.prod(each.shape) != 1 for each in scales):
        raise ValueError("each scale of attention is one number")
    if sinks is not None and inputs[6].shape != q.shape[1:2]:
        raise ValueError(
            f"sinks must have shape [{q.shape[1]}], one for each head, not {list(inputs[6].shape)}"
        )
    result = WIDE.get(dtype) if dtype else q._step.dtype
    if not is_wide(result):
        raise TypeError("the result of attention needs a dtype of bf16, f16 or f32: its own, or that of q")
    held = q._step.dtype if is_wide(q._step.dtype) else result
    names = [allows] if isinstance(allows, str) else allows or []
    freedoms = AttentionFreedoms.named(names, None if held == F32 else held, q._recorder.fmt)
    detail = Attention(*_windows(visible, q.shape[0], k.shape[0]), freedoms)
    return q._recorder.add("attention", inputs, (*q.shape[:2], v.shape[2]), result, detail, "attention")


def topk(x: Value, k: int, *, ordered: bool = True) -> Value:
    """Gives the int32 indices of the k largest values of the last axis. Near ties may go either way."""
    (x,) = _values(x)
    if not 0 < k <= x.shape[-1]:
        raise ValueError(f"topk cannot take {k} of {x.shape[-1]} values")
    return x._recorder.add("topk", [x], (*x.shape[:-1], k), np.dtype(np.int32), TopK(k, ordered))


def gather(x: Value, indices: Value | np.ndarray) -> Value:
    """Takes from each row of x the elements that the same row of the indices names."""
    x, indices = _values(x, indices)
    if not is_integer(indices._step.dtype) or indices.shape[:-1] != x.shape[:-1]:
        raise TypeError(f"gather takes integers of shape {[*x.shape[:-1], 'k']} for its indices")
    return x._recorder.add("gather", [x, indices], indices.shape, x._step.dtype)


def abs(x: Value) -> Value:
    return x.__abs__()


def maximum(a: Value | float, b: Value | float) -> Value:
    return _elementwise("maximum", a, b)


def minimum(a: Value | float, b: Value | float) -> Value:
    return -maximum(-a, -b)


def where(condition: Value | np.ndarray, a: Value | float, b: Value | float) -> Value:
    """Gives a where the mask or the comparison holds, and b elsewhere."""
    is_mask = isinstance(condition, np.ndarray) and condition.dtype == bool
    if not is_mask and not (isinstance(condition, Value) and condition._step.op == "greater"):
        raise TypeError("the condition of where is a mask, or a comparison of a value, with < or >")
    return _elementwise("where", condition, a, b)


def provided(x: Value, condition: Value) -> Value:
    """Gives x, which is judged only where the comparison holds for every sound kernel."""
    return _elementwise("provided", x, condition, dtype=x._step.dtype)


def free_unless(x: Value, condition: Value, low: float, high: float) -> Value:
    """Gives x. Where the comparison fails, a kernel may take any value from `low` to `high` for it."""
    return _elementwise("free_unless", x, condition, detail=(low, high))


def concatenate(parts: Sequence[Value], axis: int = -1) -> Value:
    """Joins values along an axis."""
    parts = _values(*parts)
    dtypes = {each._step.dtype for each in parts}
    shape = np.concatenate([_shape_only(each) for each in parts], axis).shape
    return parts[0]._recorder.add(
        "concatenate", parts, shape, dtypes.pop() if len(dtypes) == 1 else None, axis
    )


def pad(x: Value, size: int) -> Value:
    """Fills the last axis up to this size with zeros."""
    zeros = np.zeros((*x.shape[:-1], size - x.shape[-1]), x._step.dtype or F32)
    return concatenate([x, x._recorder.constant(zeros)]) if zeros.size else x


def dequantize(codes: Value, scale: Value, block: Block | None = None) -> Value:
    """Gives each code times the scale of its block, not rounded. Slices of the two need their `block`."""
    codes, scale = _values(codes, scale)
    block = block or scale._block
    if block is None or len(block) != len(codes.shape):
        raise TypeError(
            "dequantize takes an FP8 or FP4 operand, and the operand that is declared as its scales"
        )
    blocks = [-(-size // side) for size, side in zip(codes.shape, block, strict=True) if side] or [1]
    if math.prod(scale.shape) != math.prod(blocks):
        raise ValueError(f"`{scale._step.text}` must have shape {blocks}, not {list(scale.shape)}")
    shape = tuple(size if each else 1 for size, each in zip(codes.shape, block, strict=True))
    return codes * scale._recorder.add(
        "spread", [scale], shape, scale._step.dtype, (codes.shape, block), scale._step.text
    )


def _function(op: str) -> Callable[[Value], Value]:
    return lambda x: _elementwise(op, x)


exp, log, sigmoid, tanh, erf = map(_function, ("exp", "log", "sigmoid", "tanh", "erf"))
sqrt, rsqrt, sin, cos = map(_function, ("sqrt", "rsqrt", "sin", "cos"))


def _rounding(x: Value, dtype: np.dtype, optional: bool) -> Value:
    return _elementwise("may_round", x, detail=dtype) if optional else _elementwise("round", x, dtype=dtype)


def _element(x: Value, dtype: str) -> Format:
    """Gives the format of a block's elements."""
    if dtype not in ("fp4", "fp8"):
        raise ValueError(f"the elements of a block are fp4 or fp8, not {dtype!r}")
    return E2M1 if dtype == "fp4" else _values(x)[0]._recorder.fmt


def _windows(visible: Any, queries: int, keys: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Gives each query's first key, the key past its last, and any mask."""
    ends, mask = (visible, None) if isinstance(visible, tuple) else ((0, keys), visible)
    if mask is not None and not (isinstance(mask, np.ndarray) and mask.dtype == bool):
        raise TypeError("what is visible is a NumPy mask, or a pair of each query's first and stop")
    first, stop = (np.broadcast_to(each, queries).astype(np.int64, casting="safe") for each in ends)
    mask = None if mask is None else np.broadcast_to(mask, (queries, keys))
    return first.clip(0, keys), stop.clip(0, keys), mask


def _key(key: Any) -> tuple[Any, ...]:
    """Checks an index, and gives it as a tuple that has an ellipsis."""
    key = key if isinstance(key, tuple) else (key,)
    for each in key:
        forward = isinstance(each, slice) and (each.step or 1) > 0
        integers = isinstance(each, np.ndarray | np.integer) and is_integer(each.dtype)
        if not (forward or integers or each is None or each is ... or isinstance(each, int)):
            raise TypeError("a value takes as indices only integers, masks, forward slices, None and ...")
    return key if any(each is ... for each in key) else (*key, ...)


def _elementwise(op: str, *operands: Any, dtype: np.dtype | None = None, detail: Any = None) -> Value:
    values = _values(*operands)
    for short, full in permutations(values, 2) if values[0]._recorder.checks_axes else ():
        _check_dropped_axis(short, full)
    try:
        shape = np.broadcast_shapes(*(each.shape for each in values))
    except ValueError:
        shapes = " and ".join(str(list(each.shape)) for each in values)
        raise ValueError(f"`{_text()}` cannot broadcast {shapes}") from None
    return values[0]._recorder.add(op, values, shape, dtype, detail)


def _check_dropped_axis(short: Value, full: Value) -> None:
    """Refuses one value for each row that broadcasts along the columns, as when a sum dropped an axis."""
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
    """Gives this step, and those that it follows element by element."""
    found = {index}
    for later in range(index, -1, -1):
        if later in found and steps[later].op not in ("dot", "index", "reshape", "transpose"):
            found.update(each for each in steps[later].inputs if steps[each].shape == steps[index].shape)
    return found


def _values(*operands: Any) -> list[Value]:
    """Gives the operands as values, with each number as a constant."""
    recorder = next((each._recorder for each in operands if isinstance(each, Value)), None)
    if recorder is None:
        raise TypeError("at least one argument must be a value of the formula; use math for plain numbers")
    for each in operands:
        is_number = isinstance(each, int | float | np.number) and not math.isnan(each)
        integers = isinstance(each, np.ndarray) and is_integer(each.dtype)
        if not (isinstance(each, Value) or is_number or integers):
            raise TypeError(f"a formula takes its own values, numbers and integer arrays, not {each!r:.40}")
    return [each if isinstance(each, Value) else recorder.constant(each) for each in operands]


def _shape_only(x: Value) -> np.ndarray:
    """Gives an array of the same shape that takes no memory."""
    return np.empty(x.shape, np.dtype([]))


def _text() -> str:
    """Gives the expression of the formula that is being evaluated."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    assert frame
    return expression_of(frame)


def expression_of(frame: FrameType) -> str:
    """Gives the source of the expression that a frame is evaluating."""
    top, bottom, left, right = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    lines = [
        each.encode() for each in linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 : bottom]
    ]
    if not lines or top != frame.f_lineno:
        return f"line {frame.f_lineno}"
    lines[-1] = lines[-1][:right]
    return " ".join(b" ".join(lines)[left:].decode(errors="replace").split())
