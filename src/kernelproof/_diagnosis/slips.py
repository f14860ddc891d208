"""The slips that a kernel may make in one step of a tape. In their words, $0 and $1 stand for its inputs.

Unlike a mutant, a slip need not change any result, and no probe is owed for it. So there are many more.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch

from kernelproof.kernels._mutants.floats import truncated
from kernelproof.kernels._mutants.formula_steps import compute

from .evaluation import Evaluation, StepFunction
from .misreadings import TILES

Slip = tuple[str, StepFunction]
_OnTensors = Callable[..., torch.Tensor]
_FLOORS = (1e-12, 1e-10, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3)
_MOST_PARTS = 16  # of a sum, each of which takes a call
_ROUNDINGS: dict[str, _OnTensors] = {
    "rounds down": torch.floor,
    "rounds up": torch.ceil,
    "rounds toward zero": torch.trunc,
    "rounds to nearest even": torch.round,
    "rounds ties away from zero": lambda x: (x + 0.5 * x.sign()).trunc(),
}
_IN_PLACE_OF: dict[str, dict[str, _OnTensors]] = {
    "add": {"subtracts $0": lambda a, b: b - a, "gives $1 the wrong sign": lambda a, b: a - b}
    | {"leaves out $0": lambda a, b: b, "leaves out $1": lambda a, b: a}
    | {"counts $0 twice": lambda a, b: 2 * a + b, "counts $1 twice": lambda a, b: a + 2 * b}
    | {"multiplies where it should add": torch.mul},
    "multiply": {"divides by $0": lambda a, b: b / a, "divides by $1": torch.div}
    | {"leaves out $0": lambda a, b: b, "leaves out $1": lambda a, b: a}
    | {"applies $0 twice": lambda a, b: a * a * b, "applies $1 twice": lambda a, b: a * b * b}
    | {"adds where it should multiply": torch.add},
    **{
        op: {"multiplies by $1": torch.mul, "leaves out $1": lambda a, b: a}
        | {"divides by $1 twice": lambda a, b: a / b / b, "is upside down": lambda a, b: b / a}
        for op in ("quotient", "divide")
    },
    "maximum": {"ignores $0": lambda a, b: b, "ignores $1": lambda a, b: a, "takes the other": torch.minimum}
    | {"adds where it should clamp": torch.add},
    "where": {
        "ignores its condition, and takes $1": lambda condition, a, b: a,
        "ignores its condition, and takes $2": lambda condition, a, b: b,
        "inverts its condition": lambda condition, a, b: b.where(condition > 0, a),
        "takes 0 for $1": lambda condition, a, b: b.where(condition <= 0, 0),
        "takes 0 for $2": lambda condition, a, b: a.where(condition > 0, 0),
    },
    "greater": {"also holds for equal values": torch.ge},
    "at_least": {"does not hold for equal values": torch.gt},
    "absolute": {"keeps the sign": lambda x: x},
    "rsqrt": {"is a square root": torch.sqrt, "is a reciprocal, with no root": torch.reciprocal}
    | {"squares, where it should take a root": lambda x: x**-2},
    "sqrt": {"is a reciprocal root": torch.rsqrt, "takes no root": lambda x: x}
    | {"squares, where it should take a root": torch.square},
    "exp": {"has the base 2": torch.exp2},
    "exp2": {"has the base e": torch.exp},
    "log": {"has the base 2": torch.log2},
    "log2": {"has the base e": torch.log},
    "sin": {"is a cosine": torch.cos},
    "cos": {"is a sine": torch.sin},
    "sigmoid": {
        "is a softmax": lambda x: x.softmax(-1),
        "is left out": lambda x: x,
        "has the wrong sign in its exponent": lambda x: (-x).sigmoid(),
        "has the base 2": lambda x: (x * math.log(2)).sigmoid(),
        "is that of GELU": torch.special.ndtr,
        "is that of ReLU": lambda x: x > 0,
    },
    "tanh": {"is left out": lambda x: x, "is a sigmoid": torch.sigmoid},
    "erf": {
        "is approximated by tanh": lambda x: (1.1283792 * (x + 0.08943 * x**3)).tanh(),
        "is that of SiLU": lambda x: (x * 0.5**0.5).tanh(),
    },
    "softmax": {
        "is a sigmoid": torch.sigmoid,
        "has the base 2": lambda x: (x * math.log(2)).softmax(-1),
        "is not divided by its total": lambda x: (x - x.amax(-1, True)).exp(),
        "runs along the axis before the last": lambda x: x.softmax(-2),
    },
    "sum": {"is a mean": lambda x: x.mean(-1), "is a maximum": lambda x: x.amax(-1)},
    "max": {
        "is a sum": lambda x: x.sum(-1),
        "starts from zero": lambda x: x.amax(-1).clamp(min=0),
        "is taken over the axis before the last too": lambda x: x.amax((-1, -2))[..., None],
        "is taken over the whole tensor": torch.amax,
    },
    "cumsum": {"leaves out each element's own term": lambda x: x.cumsum(-1) - x},
    **dict.fromkeys(("floor", "ceil", "trunc", "nearest", "cast"), _ROUNDINGS),
}
_NARROWER: dict[str, _OnTensors] = {
    "is rounded to bf16": torch.Tensor.bfloat16,
    "is rounded to f16": torch.Tensor.half,
    "is cut to TF32": partial(truncated, dropped_bits=13),
    "is rounded to E4M3": lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn),
}


def after(function: _OnTensors) -> StepFunction:
    """Gives the step that applies the function to the right value."""
    return lambda step, *inputs: function(compute(step, *inputs) if step.inputs else inputs[0])


def giving(value: torch.Tensor) -> StepFunction:
    return lambda step, *inputs: value


def slips(plain: Evaluation, index: int) -> Iterator[Slip]:
    step = plain.tape.steps[index]
    for words, function in _IN_PLACE_OF.get(step.op, {}).items():
        yield words, partial(_instead, function)
    if step.op in ("dot", "sum", "max", "softmax"):
        yield from _of_a_reduction(step, plain.tape.steps[step.inputs[0]].shape[-1])
        yield from (
            _of_a_tiled_sum(plain.tape.steps[step.inputs[0]].shape[-1]) if step.op in ("dot", "sum") else ()
        )
        yield from _unmasked_padding(plain, step) if step.op == "sum" else ()
    elif step.op == "where" and plain.tape.steps[step.inputs[0]].shape[-1:] > (2,):
        for shift, join in product((1, -1), (torch.maximum, torch.minimum)):
            yield "is off by one at an edge of its mask", partial(_with_moved_edge, shift, join)
    elif step.op == "attention":
        yield from _of_attention(plain, step)
    elif step.op == "operand":
        yield "has 1 added to it", after(lambda x: x + 1)
        yield "has the wrong sign", after(torch.neg)
        if step.shape:
            yield "has the mean of its last axis taken out", after(lambda x: x - x.mean(-1, True))
            yield "is divided by the sum of its last axis", after(lambda x: x / x.sum(-1, True))
    elif step.op in ("add", "multiply", "sqrt", "rsqrt"):
        yield from _misplaced_terms(plain, step)
    if step.op == "operand" or step.kind.inexact:
        yield from ((words, after(function)) for words, function in _NARROWER.items())
    if step.op in ("operand", "max", "quotient", "divide") and (values := plain.values[index]).numel():
        yield from _of_a_scale(float(values.min())) if values.min() >= 0 else ()


def _of_a_scale(least: float) -> Iterator[Slip]:
    yield "is rounded up to a power of two", after(lambda x: x.log2().ceil().exp2())
    yield "is rounded down to a power of two", after(lambda x: x.log2().floor().exp2())
    for floor in (each for each in _FLOORS if each > least):
        yield f"is raised to at least {floor:g}", after(partial(torch.clamp, min=floor))


def _instead(function: _OnTensors, step: Any, *inputs: torch.Tensor) -> torch.Tensor:
    return function(*inputs)


def _parts(at: Any, count: Any, most: int) -> Iterator[tuple[str, Any]]:
    """Yields the parts of `count` terms to which a loop may keep, as masks over the positions `at`."""
    yield "misses its first term", at > 0
    yield "misses its last term", at < count - 1
    yield "takes only the first half of its terms", at < count // 2
    yield "takes only every other term", at % 2 == 0
    for tile in (each for each in TILES[1:] if each < most):
        yield f"drops the terms past the last full tile of {tile}", at < count // tile * tile
        yield f"takes only its first terms, as many as {tile}", at < tile
        yield f"keeps only the last tile of {tile}", at >= (count - 1) // tile * tile
        yield f"drops the first tile of {tile}", at >= tile
        yield f"drops the last tile of {tile}", at < (count - 1) // tile * tile


def _of_a_reduction(step: Any, count: int) -> Iterator[Slip]:
    neutral = 0.0 if step.op in ("dot", "sum") else -math.inf

    def keeping(kept: torch.Tensor, step: Any, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return compute(step, x.where(kept, neutral), *others)

    def padded(extra: int, step: Any, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(x, (0, extra)).softmax(-1)[..., :count]

    if count > 1:
        yield from (
            (words, partial(keeping, kept)) for words, kept in _parts(torch.arange(count), count, count)
        )
    if step.op == "sum" and count > 1:
        yield "is divided by one less than its count", after(lambda y: y * count / (count - 1))
    for words, size in _padded_sizes(count).items():
        if step.op == "sum":
            yield (
                f"is divided by its count rounded up to {words}",
                after(partial(torch.mul, other=count / size)),
            )
        elif step.op == "softmax":
            yield f"counts logits of zero that pad it to {words}", partial(padded, size - count)


def _of_a_tiled_sum(count: int) -> Iterator[Slip]:
    def weighted(times: torch.Tensor, step: Any, x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        return compute(step, x * times, *others)

    def in_parts(size: int, dtype: torch.dtype, is_running: bool, step: Any, *inputs: Any) -> torch.Tensor:
        total = torch.zeros(())
        for parts in zip(*(each.split(size, -1) for each in inputs), strict=True):
            part = compute(step, *parts)
            total = (total + part).to(dtype).float() if is_running else total + part.to(dtype).float()
        return total

    at = torch.arange(count)
    for tile in (each for each in TILES[2:8] if each < count and count % each):
        overlap = (at >= count - tile) & (at < count // tile * tile)
        yield f"counts twice the overlap of a last, shifted tile of {tile}", partial(weighted, 1 + overlap)
        again = 1 + (at == count - 1) * (-count % tile)
        yield f"repeats its last term to fill a tile of {tile}", partial(weighted, again)
    for name, dtype in (("bf16", torch.bfloat16), ("f16", torch.float16)):
        for tile in (each for each in TILES[3:8] if each < count <= _MOST_PARTS * each):
            yield (
                f"rounds its running sum to {name} after each tile of {tile}",
                partial(in_parts, tile, dtype, True),
            )
        for splits in (each for each in (2, 4, 8) if each < count):
            size = -(-count // splits)
            yield (
                f"rounds its splits to {name}, of which it has {splits}",
                partial(in_parts, size, dtype, False),
            )


def _padded_sizes(count: int) -> dict[str, int]:
    sizes = {f"a multiple of {tile}": -(-count // tile) * tile for tile in TILES[2:10]}
    sizes["a power of two"] = 1 << (count - 1).bit_length()
    return {words: size for words, size in sizes.items() if size > count}


def _unmasked_padding(plain: Evaluation, step: Any) -> Iterator[Slip]:
    """Yields the slips in which operands are padded with zeros, and what follows from those is not masked."""
    tape, (source,) = plain.tape, step.inputs
    count, changes = tape.steps[source].shape[-1], dict[int, StepFunction]()
    for index in tape.sources(source):
        if tape.steps[index].op == "operand" and tape.steps[index].shape[-1:] == (count,):
            changes[index] = after(torch.zeros_like)
        elif tape.steps[index].op in ("sum", "max"):
            changes[index] = giving(plain.values[index])
    if (values := plain.changed(changes)) and (term := values[source][..., 0]).any():
        for words, size in _padded_sizes(count).items():
            extra = partial(torch.add, other=(size - count) * term)
            yield f"has unmasked terms from the zeros that pad its rows to {words}", after(extra)


def _with_moved_edge(shift: int, join: _OnTensors, step: Any, mask: Any, *rest: Any) -> torch.Tensor:
    count = mask.shape[-1]
    return compute(step, join(mask, mask[..., (torch.arange(count) + shift).clamp(0, count - 1)]), *rest)


def _of_attention(plain: Evaluation, step: Any) -> Iterator[Slip]:
    first, stop = step.detail.first, step.detail.stop
    heads, keys = step.shape[1], plain.tape.steps[step.inputs[1]].shape[0]

    def seeing(first: np.ndarray, stop: np.ndarray, step: Any, *inputs: torch.Tensor) -> torch.Tensor:
        detail = replace(step.detail, first=first.clip(0, keys), stop=stop.clip(0, keys))
        return compute(replace(step, detail=detail), *inputs)

    yield "misses each query's first key", partial(seeing, first + 1, stop)
    yield "sees one key before the first", partial(seeing, first - 1, stop)
    count = stop - first
    for tile in (each for each in TILES[1:] if each < count.max(initial=0)):
        full = first + count // tile * tile
        yield f"drops the keys past the last full tile of {tile}", partial(seeing, first, full)
        yield (
            f"sees only its first keys, as many as {tile}",
            partial(seeing, first, first + count.clip(0, tile)),
        )
        yield f"sees only its last keys, as many as {tile}", partial(seeing, stop - count.clip(0, tile), stop)
        last = first + (count - 1) // tile * tile
        yield f"keeps only the last tile of {tile}", partial(seeing, last, stop)
    if heads > 1:
        yield "gives every head the first KV head", partial(_with_kv_heads, lambda x: x[:, :1].expand_as(x))
        yield "gives each head the next KV head", partial(_with_kv_heads, lambda x: x.roll(-1, 1))


def _with_kv_heads(change: _OnTensors, step: Any, q: Any, k: Any, v: Any, *rest: Any) -> torch.Tensor:
    return compute(step, q, change(k), change(v), *rest)


def _misplaced_terms(plain: Evaluation, step: Any) -> Iterator[Slip]:
    """Yields the slips that put a term or a factor on the wrong side of a bracket."""
    tape, values = plain.tape, plain.values
    for position, source in enumerate(step.inputs):
        while tape.steps[source].op in ("round", "may_round", "may_store"):
            source = tape.steps[source].inputs[0]
        inner = tape.steps[source]
        if inner.op != ("multiply" if step.op == "add" else "add"):
            continue
        for kept, moved in (inner.inputs, inner.inputs[::-1]):
            a, b, name = values[kept], values[moved], f"`{tape.steps[moved].text}`"
            if step.op == "add":
                function = partial(lambda a, b, other, *both: (a + both[other]) * b, a, b, 1 - position)
                yield f"multiplies ${1 - position} by {name} too", partial(_instead, function)
            elif step.op == "multiply":
                function = partial(lambda a, b, other, *both: a * both[other] + b, a, b, 1 - position)
                yield f"does not multiply {name} by ${1 - position}", partial(_instead, function)
            elif not tape.steps[moved].shape:
                root = (a.sqrt() + b) ** (1 if step.op == "sqrt" else -1)
                yield f"adds {name} after the root", giving(root)
