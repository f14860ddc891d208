"""What may be done to a step of a formula, soundly or not."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch

from kernelproof.kernels._mutants import formula_attention
from kernelproof.kernels._mutants.codec import cast_faults, read_faults
from kernelproof.kernels._mutants.floats import (
    exp_by_exp2,
    flushed,
    swap_nibbles,
    truncated,
    ulps,
    via_bf16,
    via_f16,
)
from kernelproof.kernels._mutants.formula_attention import is_power_of_two
from kernelproof.kernels._mutants.formula_steps import compute, torch_dtype
from kernelproof.kernels._mutants.mutant import Fault, Step

_OPTIONAL = ("may_round", "may_store")


def _instead(function: Step) -> Step:
    return lambda step, *inputs: function(*inputs)


def _after(function: Step) -> Step:
    return lambda *arguments: function(compute(*arguments))


def _before(function: Step) -> Step:
    return lambda step, *inputs: compute(step, *map(function, inputs))


def _in_tiles(size: int, each: Step = lambda total: total, order: Step = list) -> Step:
    """Gives a sum whose running total goes through `each`. A long one takes 64 tiles."""

    def total(step: Any, *inputs: torch.Tensor) -> torch.Tensor:
        k = inputs[0].shape[-1]
        width, result = max(size, k // 64), inputs[0].new_zeros(())
        for start in order(range(0, k, width)):
            result = each(result + compute(step, *(x[..., start : start + width] for x in inputs)))
        return result

    return total


def _in_float64(step: Any, *inputs: torch.Tensor) -> torch.Tensor:
    return compute(step, *(each.double() for each in inputs)).float()


_BY_OTHER_MEANS = {
    "quotient": _instead(lambda a, b: a * (1 / b)),
    "exp": _instead(exp_by_exp2),
    "sigmoid": _instead(lambda x: 1 / (1 + exp_by_exp2(-x))),
    "tanh": _instead(lambda x: 2 * torch.sigmoid(2 * x) - 1),
}


def sound_changes(steps: Sequence[Any]) -> Iterator[tuple[str, dict[str, Step]]]:
    """Yields each sound way to do these steps otherwise, with what it does for each op."""
    functions = {step.op for step in steps if step.kind.approximate} - {"exp2", "log2"}
    inexact = {step.op for step in steps if step.kind.inexact}
    changes: dict[str, Any] = {
        "sums in float64": dict.fromkeys(("dot", "sum"), _in_float64),
        "sums backward in small tiles": dict.fromkeys(("dot", "sum"), _in_tiles(1, order=reversed)),
        "functions two ulps high": dict.fromkeys(functions, _after(lambda y: ulps(y, 2))),
        "divides by a reciprocal, and takes exp by exp2": _BY_OTHER_MEANS,
        "flushes subnormals": dict.fromkeys(("operand", "round", *inexact), _after(flushed)),
        "makes the optional roundings": dict.fromkeys(
            _OPTIONAL, lambda step, x: x.to(torch_dtype(step.detail)).float()
        ),
    }
    changes |= {name: {"attention": each} for name, each in formula_attention.sound(steps).items()}
    ops = {step.op for step in steps}
    return ((name, changed) for name, changed in changes.items() if ops.intersection(changed))


def faults(tape: Any, index: int) -> Iterator[Fault]:
    """Yields the faults of a step that can change a result, as far as the steps alone tell."""
    step = tape.steps[index]
    if index not in tape.live:
        return
    inputs, readers = [tape.steps[each] for each in step.inputs], tape.readers(index)
    if step.op == "operand":
        yield from _of_operand(step) if readers or index not in tape.in_place else ()
    elif step.op == "attention":
        yield from formula_attention.faults(tape, step)
    elif step.op == "round" and _name(inputs[0]) != _name(step):
        yield from _of_rounding(tape, index) if step.is_fp8 or not inputs[0].is_fp8 else ()
    elif step.op in ("dot", "sum", "max") and inputs[0].shape[-1] > 1:
        yield "indexing", "misses its last term", _before(lambda x: x[..., : max(x.shape[-1] - 1, 1)])
        if step.op != "max" and inputs[0].shape[-1] > 32:
            yield "precision", "accumulates in bf16", _in_tiles(16, via_bf16)
            yield "precision", "accumulates in fp16", _in_tiles(16, via_f16)
    elif step.op in ("add", "multiply", "quotient", "divide"):
        # To leave only the 1 of 1 / x or of a factor 1 + x is the fault of the product that leaves that out.
        is_factor = step.op == "add" and bool(readers) and all(each.op == "multiply" for each in readers)
        for position in (0, 1) if step.op in ("add", "multiply") else (1,):
            other = inputs[1 - position]
            leaves_one = (step.op == "divide" or is_factor) and (other.op, other.text) == ("constant", "1")
            if not inputs[position].is_fp8 and not leaves_one:
                kept = _instead(lambda *both, position=position: both[1 - position])
                yield "scale", f"leaves out {_named_inputs(tape, step, position)}", kept
    elif step.op == "absolute":
        yield "nonlinear", "keeps the sign", _instead(lambda x: x)
    elif step.op == "where":
        yield "nonlinear", "ignores its condition", _instead(lambda condition, a, b: a)
    elif step.op == "softmax":
        yield (
            "nonlinear",
            "does not take out its maximum",
            _instead(lambda x: x.exp() / x.exp().sum(-1, True)),
        )
    elif step.op == "nearest":
        yield "format", "truncates instead of rounding", _instead(torch.trunc)
    elif step.op == "sigmoid":
        yield "nonlinear", "overflows in exp", _instead(lambda x: x.exp() / (1 + x.exp()))
    if step.kind.approximate:
        yield "precision", "is good to 10 bits only", _after(lambda y: truncated(y, 14))
    if step.op == "divide" and not step.detail and not any(map(is_power_of_two, inputs)):
        yield "precision", "multiplies by a reciprocal", _instead(lambda a, b: a * (1 / b))
    if _shows_a_rounding(tape, index):
        yield "precision", "is rounded to bf16", _after(via_bf16)


def _shows_a_rounding(tape: Any, index: int) -> bool:
    """Says whether the step makes new bits, which its readers do not round to bfloat16 anyway."""
    step = tape.steps[index]
    rounded_next = all(_rounds_to(each) == "bfloat16" for each in tape.readers(index))
    scaling = step.op != "add" and any(is_power_of_two(tape.steps[each]) for each in step.inputs)
    return step.kind.inexact and not rounded_next and not scaling


def _only_stores(tape: Any, index: int) -> bool:
    """Says whether the step passes on a value that nothing else reads, and that has a rounding's mutant."""
    stored = tape.origin(tape.steps[index].inputs[0])
    source = tape.origin(stored, "provided")
    if (step := tape.steps[source]).op == "where" and tape.steps[step.inputs[2]].op == "constant":
        source = tape.origin(step.inputs[1])
    return len(tape.readers(source)) == len(tape.readers(stored)) == 1 and _shows_a_rounding(tape, source)


def _name(step: Any) -> str:
    return "" if step.dtype is None else step.dtype.name


def _rounds_to(step: Any) -> str:
    return step.detail.name if step.op in _OPTIONAL else _name(step) if step.op == "round" else ""


def _named_inputs(tape: Any, step: Any, position: int) -> str:
    """Names an input of every step of one expression, since in a loop a mutant changes them all."""
    alike = (each for each in tape.steps if each.text == step.text and each.op == step.op)
    texts = dict.fromkeys(_unnegated(tape, tape.steps[each.inputs[position]]).text for each in alike)
    return " and ".join(f"`{text}`" for text in texts)


def _unnegated(tape: Any, step: Any) -> Any:
    """Gives the term that a difference subtracts, whose negation has the text of the whole difference."""
    return tape.steps[step.inputs[0]] if step.op == "negate" else step


def _of_operand(step: Any) -> Iterator[Fault]:
    if step.is_fp8:
        for words, change in read_faults(torch_dtype(step.dtype)).items():
            yield "format", words, _after(change)
    elif _name(step) == "float4_e2m1fn":
        yield "format", "has its nibbles swapped", _after(swap_nibbles)
        yield "format", "has its subnormals flushed", _after(lambda x: x * (x.abs() >= 1))
    elif _name(step) == "float8_e8m0fnu":
        yield "scale", "is read with a bias of 128", _after(lambda x: x / 2)
    elif _name(step) == "float32" and step.shape:
        yield "scale", "is held in bf16", _after(via_bf16)
    for axis in {0, len(step.shape) - 1} if prod(step.shape) > 1 else ():
        if step.shape[axis] > 1:
            yield "indexing", f"is read one short at the end of axis {axis}", _after(_repeating(axis))


def _repeating(axis: int) -> Step:
    def read(x: torch.Tensor) -> torch.Tensor:
        places = torch.arange(x.shape[axis], device=x.device)
        return x.index_select(axis, places.clamp(max=max(len(places) - 2, 0)))

    return read


def _of_rounding(tape: Any, index: int) -> Iterator[Fault]:
    step = tape.steps[index]
    if step.is_fp8:
        fp8 = torch_dtype(step.dtype)
        source = tape.steps[tape.origin(step.inputs[0], "maximum", "free_unless")]
        limit = step.detail or torch.finfo(fp8).max
        is_loose = source.op == "quotient" or (source.op == "divide" and source.detail is not None)
        for words, encoder in cast_faults(fp8).items():
            # After an approximate step a sound kernel may fall on either side of a tie, or of zero.
            blurred = (is_loose or source.kind.approximate) and "ties" in words
            if not blurred and ("sign of zero" not in words or tape.has_signed_zero(index)):
                yield "format", words, encoder
        yield "format", "saturates too early", _before(lambda x: x.clamp(-limit / 2, limit / 2))
        if "max" not in {tape.steps[each].op for each in tape.sources(index)}:
            largest = torch.finfo(fp8).max
            yield "format", "does not saturate", _after_overflow(largest * 1.07)
    elif _name(step) == "float32":
        if not _only_stores(tape, index):
            yield "scale", "is held in bf16", _after(via_bf16)
    else:
        dropped = 16 if _name(step) == "bfloat16" else 13
        yield "format", "truncates instead of rounding", _before(lambda x: truncated(x, dropped))
    if _name(step) != "float32" and any(each.kind.inexact for each in tape.readers(index)):
        yield "precision", "is not rounded", _instead(lambda x: x)


def _after_overflow(limit: float) -> Step:
    return lambda step, x: compute(step, x).where(x.abs() < limit, torch.nan)
