"""Faults of elementwise steps: a wrong operator or function, a narrower dtype, and a step too many."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from kernelproof.kernels._mutants.floats import truncated
from kernelproof.kernels._mutants.formula_steps import compute, torch_dtype
from kernelproof.oracles._tape.dtypes import is_wide
from kernelproof.oracles._tape.model import Step

from .evaluation import OnTensors, after, instead, wrapped
from .graph import Graph
from .hypotheses import Hypothesis, Program, StepFault

_FLOORS = (1e-12, 1e-10, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3)
_ROUNDINGS: dict[str, OnTensors] = {
    "rounds down": torch.floor,
    "rounds up": torch.ceil,
    "rounds toward zero": torch.trunc,
    "rounds to nearest even": torch.round,
    "rounds ties away from zero": lambda x: (x + 0.5 * x.sign()).trunc(),
    "rounds ties up": lambda x: (x + 0.5).floor(),
    "rounds by adding 0.5 and truncating": lambda x: (x + 0.5).trunc(),
}
_OPERATORS: dict[str, dict[str, OnTensors]] = {
    "add": {"gives $0 the wrong sign": lambda a, b: b - a, "gives $1 the wrong sign": lambda a, b: a - b}
    | {"leaves out $0": lambda a, b: b, "leaves out $1": lambda a, b: a}
    | {"counts $0 twice": lambda a, b: 2 * a + b, "counts $1 twice": lambda a, b: a + 2 * b}
    | {"multiplies where it should add": torch.mul, "takes a maximum where it should add": torch.maximum},
    "multiply": {"divides by $0": lambda a, b: b / a, "divides by $1": torch.div}
    | {"leaves out $0": lambda a, b: b, "leaves out $1": lambda a, b: a}
    | {"applies $0 twice": lambda a, b: a * a * b, "applies $1 twice": lambda a, b: a * b * b}
    | {"adds where it should multiply": torch.add},
    **{
        op: {"multiplies by $1": torch.mul, "leaves out $1": lambda a, b: a}
        | {"divides by $1 twice": lambda a, b: a / b / b, "is upside down": lambda a, b: b / a}
        | {"is an integer division": lambda a, b: (a / b).floor()}
        for op in ("quotient", "divide")
    },
    "maximum": {"ignores $0": lambda a, b: b, "ignores $1": lambda a, b: a}
    | {"mixes up minimum and maximum": torch.minimum, "adds where it should clamp": torch.add},
    "where": {
        "ignores its condition, and takes $1": lambda condition, a, b: a,
        "ignores its condition, and takes $2": lambda condition, a, b: b,
        "inverts its condition": lambda condition, a, b: b.where(condition > 0, a),
        "takes 0 for $1": lambda condition, a, b: b.where(condition <= 0, 0),
        "takes 0 for $2": lambda condition, a, b: a.where(condition > 0, 0),
    },
    "greater": {"also holds for equal values": torch.ge, "compares the other way round": torch.lt},
    "at_least": {"does not hold for equal values": torch.gt, "compares the other way round": torch.le},
    "absolute": {"keeps the sign": lambda x: x},
    "negate": {"has the wrong sign": lambda x: x},
    "exp": {"has the base 2": torch.exp2},
    "exp2": {"has the base e": torch.exp},
    "log": {"has the base 2": torch.log2},
    "log2": {"has the base e": torch.log},
    **dict.fromkeys(("floor", "ceil", "trunc", "nearest", "cast"), _ROUNDINGS),
}
_ACTIVATIONS: dict[str, OnTensors] = {
    "ReLU": torch.relu,
    "SiLU": F.silu,
    "the exact GELU": F.gelu,
    "the tanh form of GELU": partial(F.gelu, approximate="tanh"),
    "the quick GELU": lambda x: x * (1.702 * x).sigmoid(),
    "the squared ReLU": lambda x: x.relu().square(),
    "the sigmoid": torch.sigmoid,
    "the tanh": torch.tanh,
    "the softplus": F.softplus,
    "the exponential": torch.exp,
}
_FUNCTIONS: dict[str, OnTensors] = {
    "the square root": torch.sqrt,
    "the reciprocal root": torch.rsqrt,
    "the reciprocal": torch.reciprocal,
    "the square": torch.square,
    "the reciprocal square": lambda x: x**-2,
    "the magnitude": torch.abs,
    "the logarithm": torch.log,
    "the sine": torch.sin,
    "the cosine": torch.cos,
    "the softmax": lambda x: x.softmax(-1),
}
# These are the same function in exact arithmetic, or nearly.
_OTHER_FORMS: dict[str, dict[str, OnTensors]] = {
    "sigmoid": {
        "has the base 2": lambda x: (x * math.log(2)).sigmoid(),
        "has the wrong sign in its exponent": lambda x: (-x).sigmoid(),
        "is the normal distribution, as in GELU": torch.special.ndtr,
        "overflows in exp": lambda x: x.exp() / (1 + x.exp()),
    },
    "tanh": {"overflows in exp": lambda x: ((2 * x).exp() - 1) / ((2 * x).exp() + 1)},
}
_EXTRA_STEPS: dict[str, OnTensors] = {
    "has the wrong sign": torch.neg,
    "has 1 added to it": lambda x: x + 1,
    "has 1 taken from it": lambda x: x - 1,
    "is taken to be 0": torch.zeros_like,
    "is taken to be 1": torch.ones_like,
    "is taken to be minus infinity": lambda x: torch.full_like(x, -math.inf),
    "is replaced by 1 minus itself": lambda x: 1 - x,
    "has the mean of its last axis taken out": lambda x: x - x.mean(-1, True),
    "has the maximum of its last axis taken out": lambda x: x - x.amax(-1, True),
    "is divided by the sum of its last axis": lambda x: x / x.sum(-1, True),
    "is divided by the norm of its last axis": lambda x: x / x.norm(dim=-1, keepdim=True),
    "is rounded to bf16": torch.Tensor.bfloat16,
    "is rounded to f16": torch.Tensor.half,
    "is saturated to f16": lambda x: x.clamp(-65504, 65504).half(),
    "is truncated to bf16": truncated,
    "is cut to TF32": partial(truncated, dropped_bits=13),
    "is rounded to E4M3": lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn),
    "is rounded to E5M2": lambda x: x.to(torch.float8_e5m2),
    "is truncated to an integer": torch.trunc,
    "is rounded to an integer": torch.round,
    **{f"is replaced by {name} of itself": f for name, f in (_ACTIVATIONS | _FUNCTIONS).items()},
}
_OF_A_SCALE: dict[str, OnTensors] = {
    "is rounded up to a power of two": lambda x: x.log2().ceil().exp2(),
    "is rounded down to a power of two": lambda x: x.log2().floor().exp2(),
    "is rounded to the nearest power of two": lambda x: x.log2().round().exp2(),
}
_SAME_WIDTH = (
    {torch.bfloat16: "bf16", torch.float16: "f16"},
    {torch.float8_e4m3fn: "E4M3", torch.float8_e4m3fnuz: "E4M3 FNUZ", torch.float8_e5m2: "E5M2"},
)


def wrong_operators(program: Program, index: int) -> Iterator[StepFault]:
    graph, step = program.graph, program.graph.steps[index]
    if step.op == "negate" and any(graph.steps[each].text == step.text for each in graph.readers[index]):
        return  # it is a part of a difference or of a minimum
    for words, function in (_OPERATORS.get(step.op, {}) | _OTHER_FORMS.get(step.op, {})).items():
        yield words, instead(function)
    for words, rounding in list(_ROUNDINGS.items())[:4] if step.op == "mx_scale" else ():
        largest = step.detail.element.max
        for what, unit in (("amax / largest", largest), ("amax", 2.0**step.detail.element.emax)):
            yield (
                f"takes the logarithm of {what}, and {words}",
                instead(partial(_power_of_two, rounding, unit)),
            )
    inner = graph.steps[step.inputs[0]] if step.op in ("sqrt", "rsqrt") else step
    if inner is not step and inner.op in ("add", "maximum"):
        large, small = sorted(inner.inputs, key=graph.size, reverse=True)
        words = f"{'adds' if inner.op == 'add' else 'clamps to'} {graph.name(small)} after the root"
        yield words, partial(_outside_the_root, program, inner, large, small)
    for position, each in enumerate(step.inputs) if step.kind.elementwise else ():
        shape = (1,) * (len(step.shape) - len(graph.shape(each))) + graph.shape(each)
        if 1 < graph.size(each) == max(shape, default=1):
            for axis in (axis for axis, size in enumerate(step.shape) if size > 1 == shape[axis]):
                words = f"broadcasts ${position} the wrong way, and runs it along axis {axis}"
                yield words, partial(_broadcasting, position, axis)


def _outside_the_root(
    program: Program, inner: Step, large: int, small: int, step: Step, _: object
) -> torch.Tensor:
    root = compute(inner, program.plain.latest[large].sqrt(), program.plain.latest[small])
    return root if step.op == "sqrt" else 1 / root


def _power_of_two(rounding: OnTensors, unit: float, amax: torch.Tensor) -> torch.Tensor:
    return rounding((amax / unit).log2()).clamp(-127, 127).exp2()


def _broadcasting(position: int, axis: int, step: Step, *inputs: torch.Tensor) -> torch.Tensor:
    vector = inputs[position].flatten()
    turned = vector[torch.arange(step.shape[axis]) % len(vector)].view(-1, *[1] * len(step.shape[axis + 1 :]))
    return compute(step, *inputs[:position], turned, *inputs[position + 1 :])


def extra_steps(program: Program, index: int) -> Iterator[StepFault]:
    """Yields the faults that do something more to a step's right value."""
    step, value = program.graph.steps[index], program.plain.values[index]
    if step.op == "constant" and not step.shape:
        return  # whose wrong value is fitted
    yield from ((words, after(function)) for words, function in _EXTRA_STEPS.items())
    if (least := float(value.min())) >= 0:
        yield from ((words, after(function)) for words, function in _OF_A_SCALE.items())
        for floor in (each for each in _FLOORS if each > least):
            yield f"is raised to at least {floor:g}", after(partial(torch.clamp, min=floor))
    if bool((value == value.round()).all()):
        for bits, is_signed in ((4, True), (4, False), (8, True), (8, False), (16, True)):
            kind = f"a{' ' if is_signed else 'n un'}signed integer of {bits} bits"
            yield f"is held as {kind}", after(partial(wrapped, bits=bits, is_signed=is_signed))
        for half in (each for each in (8, 128) if each <= value.max() < 2 * each and least >= 0):
            words = f"is read as two's complement, where it is unsigned with a zero point of {half}"
            yield words, after(lambda x, half=half: (x + half) % (2 * half))
    if step.op in ("operand", "round") and step.dtype is not None and (is_wide(step.dtype) or step.is_fp8):
        own = torch_dtype(step.dtype)
        for other, name in next((each for each in _SAME_WIDTH if own in each), {}).items():
            yield f"has its bits read as {name}", after(partial(_reinterpreted, own, other))


def _reinterpreted(own: torch.dtype, other: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return x.to(own).view(other)


def _functions_in(graph: Graph) -> dict[tuple[int, int], list[int]]:
    """Gives the steps of each nonlinear function of one value, by that value and the function's result.

    An activation is such a function, whether it is one torch operator or is written out.
    """
    fixed, paths, found = set[int](), dict[int, dict[int, list[int]]](), {}
    for index in graph.live:
        step = graph.steps[index]
        varying = [each for each in step.inputs if each not in fixed]
        if not varying and not step.shape and step.op != "operand":
            fixed.add(index)
        if not varying or not step.kind.elementwise:
            continue
        ways = [{each: list[int]()} | paths.get(each, {}) for each in varying]
        common = (source for source in ways[0] if all(source in way for way in ways))
        joined = {source: sorted({index, *(i for way in ways for i in way[source])}) for source in common}
        paths[index] = {source: path for source, path in joined.items() if len(path) <= 16}
        for source, path in paths[index].items():
            is_whole = len(path) == 1 or (graph.ends_its_text(index) and graph.ends_its_text(source))
            if is_whole and graph.is_value(index) and any(_is_nonlinear(graph, i, fixed) for i in path):
                found[source, index] = path
    return found


def _is_nonlinear(graph: Graph, index: int, fixed: set[int]) -> bool:
    step = graph.steps[index]
    if step.op in ("multiply", "quotient", "divide"):
        return fixed.isdisjoint(step.inputs if step.op == "multiply" else step.inputs[1:])
    return step.op not in ("add", "negate", "round")


def grouped_functions(graph: Graph) -> list[dict[tuple[int, int], list[int]]]:
    """Groups the functions that a loop repeats, with the longest first."""
    groups: dict[tuple[str, str, int], dict[tuple[int, int], list[int]]] = {}
    for (source, result), path in sorted(_functions_in(graph).items(), key=lambda each: -len(each[1])):
        groups.setdefault((graph.name(source), graph.name(result), len(path)), {})[source, result] = path
    return list(groups.values())


def wrong_functions(program: Program) -> Iterator[Hypothesis]:
    """Yields the faults that leave out a function of one value, apply it twice or take another for it."""
    graph, plain = program.graph, program.plain

    def of(function: OnTensors, source: int) -> Callable[..., torch.Tensor]:
        return lambda step, *inputs: function(plain.latest[source])

    for group in grouped_functions(graph):
        (source, result), path = next(iter(group.items()))
        name, argument = graph.name(result), f"`{graph.steps[graph.tape.origin(source, 'negate')].text}`"
        argument = graph.name(source) if argument == f"`{graph.steps[result].text}`" else argument
        if graph.steps[source].op == "negate" and len(path) > 1:
            continue  # the same function of the value before the negation is in the list too
        yield f"{name} is left out, and gives just {argument}", {r: of(torch.clone, s) for s, r in group}
        twice = {r: after(replayed(program, s, each)) for (s, r), each in group.items()}
        yield f"{name} is applied twice", twice
        for words, function in (_ACTIVATIONS | (_FUNCTIONS if len(path) <= 2 else {})).items():
            yield f"{name} is computed as {words} of {argument}", {r: of(function, s) for s, r in group}


def replayed(program: Program, source: int, path: list[int]) -> OnTensors:
    """Gives the function that these steps make of the source, to be applied to another value."""

    def function(x: torch.Tensor) -> torch.Tensor:
        values = {source: x}
        for index in path:
            step = program.graph.steps[index]
            values[index] = compute(step, *(values.get(i, program.plain.values[i]) for i in step.inputs))
        return values[path[-1]]

    return function
