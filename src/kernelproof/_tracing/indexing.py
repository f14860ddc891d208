"""The aten operators that move or choose elements. Each takes a call, and gives a value for each result.

Indices are those that torch has computed. Where sound kernels may have others, the elements that they
select are not judged. Only `gather` and `scatter` follow the indices that a kernel returns.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from kernelproof._execution.buffers import numpy_dtype, to_numpy
from kernelproof.oracles._tape.choices import TopK
from kernelproof.oracles._tape.values import Value, concatenate

from .arithmetic import EXACT, along, back_to
from .memory import TensorValues
from .recorder import TorchRecorder, Trait, common_dtype, expanded, reshaped


@dataclass(frozen=True)
class OperatorCall:
    """One operator, after torch has run it."""

    tape: TorchRecorder
    memory: TensorValues
    operator: Any
    results: list[torch.Tensor]

    def read(self, tensor: torch.Tensor) -> Value:
        return self.memory.read(tensor)

    def is_as_traced(self, tensor: torch.Tensor) -> Value:
        return self.tape.is_as_traced(self.read(tensor), tensor)


Operator = Callable[..., Value | tuple[Value, ...]]


def _rearranged(call: OperatorCall, *args: Any, **kwargs: Any) -> Value:
    """Follows an operator that only moves elements, by running it again on their serial numbers.

    The number 0 stands for a zero that the operator adds.
    """
    parts, count = [], 1

    def numbered(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal count
        parts.extend([reshaped(call.read(tensor), (tensor.numel(),))] if tensor.numel() else [])
        count += tensor.numel()
        return torch.arange(count - tensor.numel(), count).view(tensor.shape)

    places = call.operator(*tree_map_only(torch.Tensor, numbered, args), **kwargs).numpy()
    if len(parts) == 1 and places.all():
        return parts[0][places - 1]
    zero = call.tape.constant(np.zeros(1, numpy_dtype(call.results[0].dtype)))
    return concatenate([zero, *parts])[places]


def _padded(call: OperatorCall, x: torch.Tensor, sizes: list[int], value: float = 0) -> Value:
    inside = call.tape.constant(call.operator(torch.ones(x.shape, dtype=torch.bool), sizes).numpy())
    return EXACT["where"](call.tape, inside, _rearranged(call, x, sizes), value)


def _key(call: OperatorCall, indices: list[Any], rank: int) -> tuple[tuple[Any, ...], Value | None]:
    """Gives NumPy's form of an advanced index, and the condition under which each element is judged."""
    key = tuple(slice(None) if each is None else to_numpy(each) for each in indices)
    conditions = [
        _where_true(call, each) if each.dtype == torch.bool else call.is_as_traced(each)
        for each in indices
        if call.memory.follows(each)
    ]
    if not conditions:
        return key, None
    given = [i for i, each in enumerate(indices) if each is not None]
    own = max(1 if indices[i].dtype == torch.bool else indices[i].dim() for i in given)
    before = given[0] if given[-1] - given[0] < len(given) else 0
    condition = reduce(partial(EXACT["minimum"], call.tape), conditions)
    return key, reshaped(condition, (*condition.shape, *[1] * (rank - before - own)))


def _where_true(call: OperatorCall, mask: torch.Tensor) -> Value:
    """Gives the condition under which each element that a mask selects is judged.

    An element that a top-k may leave out of one mask is in another, and is left unjudged there. Any other
    mask must be certain, or the whole case is unjudged.
    """
    condition = call.is_as_traced(mask)
    if Trait.TOP_K not in call.tape.traits(condition):
        call.tape.require(condition)
    return condition[to_numpy(mask)]


def _index(call: OperatorCall, x: torch.Tensor, indices: list[Any]) -> Value:
    key, condition = _key(call, indices, call.results[0].dim())
    value = call.read(x)[key]
    return value if condition is None else call.tape.provided(value, condition)


def _nonzero(call: OperatorCall, x: torch.Tensor) -> Value:
    mask = x if x.dtype == torch.bool else x != 0
    if mask is not x:
        call.memory.assign(mask, call.tape.rounded(call.read(x), torch.bool))
    return call.tape.provided(call.read(call.results[0]), _where_true(call, mask)[:, None])


def _index_put(
    call: OperatorCall, x: torch.Tensor, indices: list[Any], new: Any, accumulate: bool = False
) -> Value:
    first = indices[0]
    if len(indices) == 1 and first.dtype == torch.bool and new.numel() == 1 and not accumulate:
        mask = reshaped(call.read(first), (*first.shape, *[1] * (x.dim() - first.dim())))
        return EXACT["where"](call.tape, mask, reshaped(call.read(new), ()), call.read(x))
    places = torch.ops.aten.index(torch.arange(x.numel()).view(x.shape), indices).numpy()
    if not places.size:
        return call.read(x)
    for each in filter(call.memory.follows, indices):
        if each.dtype != torch.bool and _is_chosen(call.read(each)):  # so another place may be written
            call.tape.require(call.is_as_traced(each))
    source, condition = expanded(call.read(new), places.shape), _key(call, indices, places.ndim)[1]
    return _put(
        call, x, places, source if condition is None else call.tape.provided(source, condition), accumulate
    )


def _is_chosen(value: Value) -> bool:
    """Says whether integers are computed on the tape, and are not the places at which a mask holds."""
    step = value._step
    while step.kind.move or step.op == "cast":
        step = value._recorder.steps[step.inputs[0]]
    return step.op != "provided"


def _put(call: OperatorCall, x: torch.Tensor, places: np.ndarray, source: Value, accumulate: bool) -> Value:
    """Writes to these flat places of x, or with `accumulate` adds to them."""
    tape, flat = call.tape, reshaped(call.read(x), (x.numel(),))
    if accumulate:
        order = np.argsort(places, axis=None, kind="stable")
        places, starts, counts = np.unique(places.flat[order], return_index=True, return_counts=True)
        turns = np.arange(counts.max())
        terms = np.where(
            turns < counts[:, None], order.take(starts[:, None] + turns, mode="clip"), order.size
        )
        padded = concatenate([reshaped(source, (order.size,)), tape.constant(np.zeros(1, np.float32))])
        source = flat[places] + tape.add("sum", [padded[terms]], places.shape)
    return reshaped(tape.put(flat, (places,), source), tuple(x.shape))


def _gathered_from(x: Value, index: torch.Tensor, dim: int) -> Value:
    """Gives the part of x that an index of `gather` reaches, with its axis last."""
    key = tuple(slice(None if i == dim % index.dim() else size) for i, size in enumerate(index.shape))
    return along(x[key], dim)


def _gather(call: OperatorCall, x: torch.Tensor, dim: int, index: torch.Tensor, **_: Any) -> Value:
    rows, places = _gathered_from(call.read(x), index, dim), along(call.read(index), dim)
    return back_to(call.tape.add("gather", [rows, places], places.shape, rows._step.dtype), dim)


def _scatter(
    accumulate: bool, call: OperatorCall, x: torch.Tensor, dim: int, index: Any, new: Any, **rest: Any
) -> Value:
    if rest:
        return NotImplemented
    tape, shape = call.tape, tuple(index.shape)
    source = call.read(new)[tuple(map(slice, shape))] if torch.is_tensor(new) else tape.number(new)
    source, others = expanded(source, shape), [i for i in range(x.dim()) if i != dim % x.dim()]
    if call.memory.follows(index) and not accumulate and all(x.shape[i] == shape[i] for i in others):
        inputs = [along(each, dim) for each in (call.read(x), call.read(index), source)]
        return back_to(tape.add("scatter", inputs, inputs[0].shape, common_dtype(inputs[0], source)), dim)
    if call.memory.follows(index) and _is_chosen(call.read(index)):
        tape.require(call.is_as_traced(index))
    elif call.memory.follows(index):
        source = tape.provided(source, call.is_as_traced(index))
    return _put(call, x, torch.arange(x.numel()).view(x.shape).gather(dim, index).numpy(), source, accumulate)


def _topk(
    call: OperatorCall,
    x: torch.Tensor,
    k: int,
    dim: int | None = -1,
    largest: bool = True,
    ordered: bool = True,
) -> tuple[Value, Value]:
    tape, rows, traced = call.tape, along(call.read(x), dim), call.results[-1]
    keys, shape = rows if largest else -rows, (*rows.shape[:-1], k)
    usual = to_numpy(traced if k == 1 else traced.movedim(dim or 0, -1)).reshape(shape)
    indices = tape.add("topk", [keys], shape, np.dtype(np.int64), TopK(k, ordered, usual))
    if ordered:
        values = tape.add("largest", [keys], shape, rows._step.dtype)
        values = values if largest else -values
    else:
        values = tape.add("gather", [rows, indices], shape, rows._step.dtype)
    return (values, indices) if k == 1 else (back_to(values, dim or 0), back_to(indices, dim or 0))


def _sort(call: OperatorCall, x: torch.Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return _topk(call, x, x.shape[dim], dim, descending)


def _extreme(
    largest: bool, call: OperatorCall, x: torch.Tensor, dim: Any = None, keepdim: bool = False
) -> Any:
    values = EXACT["amax" if largest else "amin"](call.tape, call.read(x), dim)
    return values if dim is None else (values, _topk(call, x, 1, dim, largest)[1])


def _sign_bit(call: OperatorCall, x: torch.Tensor) -> Value:
    """Gives whether each element is negative. A zero has the sign that torch gave it."""
    tape, value = call.tape, call.read(x)
    return EXACT["where"](
        tape, EXACT["eq"](tape, value, 0), call.read(call.results[0]), EXACT["lt"](tape, value, 0)
    )


def _product(call: OperatorCall, a: torch.Tensor, b: torch.Tensor) -> Value:
    if not a.numel():
        return call.tape.constant(0)
    return call.tape.dot(call.read(a), call.read(b.mT))


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(("cat", "stack", "repeat", "flip", "roll", "triu", "tril", "diag_embed"), _rearranged),
    "constant_pad_nd": _padded,
    "index": _index,
    "index_select": lambda call, x, dim, index: _index(call, x, [*[None] * (dim % x.dim()), index]),
    "embedding": lambda call, table, index, *_: _index(call, table, [index]),
    "masked_select": lambda call, x, mask: _index(call, x, [mask.expand(x.shape)]),
    "nonzero": _nonzero,
    "index_put": _index_put,
    "gather": _gather,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
    "signbit": _sign_bit,
    "topk": _topk,
    "sort": _sort,
    "max": partial(_extreme, True),
    "min": partial(_extreme, False),
    "argmax": lambda call, x, dim=None, *_: _topk(call, x, 1, dim)[1],
    "argmin": lambda call, x, dim=None, *_: _topk(call, x, 1, dim, False)[1],
    **dict.fromkeys(("mm", "bmm", "_int_mm"), _product),
}
