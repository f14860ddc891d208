"""What may be done to a step of a formula, soundly or not."""

from collections.abc import Iterator
from dataclasses import replace
from math import frexp, prod
from typing import Any

import torch

from kernelproof.kernels._mutants.codec import Encoder, encoder_faults
from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.kernels._mutants.variant import Kind, Step, exp_by_exp2, flushed, through, truncated, ulps

Fault = tuple[Kind, str, Step]
_FUNCTIONS = ("exp", "sigmoid", "tanh", "erf", "sqrt", "rsqrt")
_INEXACT = ("add", "multiply", "quotient", "divide", "dot", "sum", *_FUNCTIONS)
_BF16 = through(torch.bfloat16)


def _instead(function: Step) -> Step:
    return lambda step, fp8, *inputs: function(*inputs)


def _after(function: Step) -> Step:
    return lambda *arguments: function(compute(*arguments))


def _before(function: Step) -> Step:
    return lambda step, fp8, *inputs: compute(step, fp8, *map(function, inputs))


def _in_tiles(size: int, each: Step = lambda total: total, order: Step = list) -> Step:
    """A sum whose running total goes through `each`. A long one takes 64 tiles."""

    def total(step: Any, fp8: torch.dtype, *inputs: torch.Tensor) -> torch.Tensor:
        k = inputs[0].shape[-1]
        width, result = max(size, k // 64), inputs[0].new_zeros(())
        for start in order(range(0, k, width)):
            result = each(result + compute(step, fp8, *(x[..., start : start + width] for x in inputs)))
        return result

    return total


def _in_float64(step: Any, fp8: torch.dtype, *inputs: torch.Tensor) -> torch.Tensor:
    return compute(step, fp8, *(each.double() for each in inputs)).float()


SOUND: dict[str, dict[str, Step]] = {
    "sums in float64": dict.fromkeys(("dot", "sum"), _in_float64),
    "sums backward in small tiles": dict.fromkeys(("dot", "sum"), _in_tiles(1, order=reversed)),
    "functions two ulps high": dict.fromkeys(_FUNCTIONS, _after(lambda y: ulps(y, 2))),
    "divides by a reciprocal, and takes exp by exp2": {
        "quotient": _instead(lambda a, b: a * (1 / b)),
        "exp": _instead(exp_by_exp2),
        "sigmoid": _instead(lambda x: 1 / (1 + exp_by_exp2(-x))),
        "tanh": _instead(lambda x: 2 * torch.sigmoid(2 * x) - 1),
    },
    "flushes subnormals": dict.fromkeys(("operand", "round", *_INEXACT), _after(flushed)),
}


def faults(tape: Any, index: int, fp8: torch.dtype) -> Iterator[Fault]:
    """Those that can change a result, as far as the steps alone tell."""
    step = tape.steps[index]
    if not any(index in tape.sources(output) for output in tape.outputs):
        return
    inputs, readers = [tape.steps[each] for each in step.inputs], tape.readers(index)
    if step.op == "operand":
        yield from _of_operand(step, fp8)
    elif step.op == "round" and inputs[0].dtype != step.dtype:
        yield from _of_rounding(tape, index, fp8)
    elif step.op in ("dot", "sum", "max") and inputs[0].shape[-1] > 1:
        yield "indexing", "misses its last term", _before(lambda x: x[..., : max(x.shape[-1] - 1, 1)])
        if step.op != "max" and inputs[0].shape[-1] > 32:
            yield "precision", "accumulates in bf16", _in_tiles(16, _BF16)
            yield "precision", "accumulates in fp16", _in_tiles(16, through(torch.float16))
    elif step.op in ("add", "multiply", "quotient", "divide"):
        for position in (0, 1) if step.op in ("add", "multiply") else (1,):
            if inputs[position].dtype != "fp8":
                kept = _instead(lambda *both, position=position: both[1 - position])
                yield "scale", f"leaves out `{_unnegated(tape, inputs[position]).text}`", kept
    elif step.op == "absolute":
        yield "nonlinear", "keeps the sign", _instead(lambda x: x)
    elif step.op == "where":
        yield "nonlinear", "ignores its condition", _instead(lambda condition, a, b: a)
    elif step.op == "sigmoid":
        yield "nonlinear", "overflows in exp", _instead(lambda x: x.exp() / (1 + x.exp()))
    if step.op in _FUNCTIONS:
        yield "precision", "is good to 10 bits only", _after(lambda y: truncated(y, 14))
    if step.op == "divide" and not _is_power_of_two(inputs[1]):
        yield "precision", "multiplies by a reciprocal", _instead(lambda a, b: a * (1 / b))
    rounded_next = all(each.op == "round" and each.dtype == "bf16" for each in readers)
    scaling = step.op != "add" and any(map(_is_power_of_two, inputs))
    if step.op in _INEXACT and not rounded_next and not scaling:
        yield "precision", "is rounded to bf16", _after(_BF16)


def _unnegated(tape: Any, step: Any) -> Any:
    """A difference is recorded as a sum, whose negated term has the text of the whole."""
    return tape.steps[step.inputs[0]] if step.op == "negate" else step


def _is_power_of_two(step: Any) -> bool:
    return step.op == "constant" and abs(frexp(step.detail)[0]) == 0.5


def _of_operand(step: Any, fp8: torch.dtype) -> Iterator[Fault]:
    if step.dtype == "fp8":
        least, other = torch.finfo(fp8).smallest_normal, 0.5 if fp8 == torch.float8_e4m3fn else 2
        yield "format", "is read with the other of OCP and FNUZ", _after(lambda x: x * other)
        yield "format", "has its subnormals flushed", _after(lambda x: x * (x.abs() >= least))
    elif step.dtype == "f32" and step.shape:
        yield "scale", "is held in bf16", _after(_BF16)
    for axis in {0, len(step.shape) - 1} if prod(step.shape) > 1 else ():
        if step.shape[axis] > 1:
            yield "indexing", f"is read one short at the end of axis {axis}", _after(_repeating(axis))


def _repeating(axis: int) -> Step:
    def read(x: torch.Tensor) -> torch.Tensor:
        places = torch.arange(x.shape[axis], device=x.device)
        return x.index_select(axis, places.clamp(max=max(len(places) - 2, 0)))

    return read


def _of_rounding(tape: Any, index: int, fp8: torch.dtype) -> Iterator[Fault]:
    step = tape.steps[index]
    if step.dtype == "fp8":
        for change in encoder_faults(fp8, any_input=False):
            # After an approximate step a sound kernel may fall on either side of a tie, or of zero.
            blurred = tape.steps[step.inputs[0]].op in ("quotient", *_FUNCTIONS) and "ties" in change.name
            blurred |= "sign of zero" in change.name and not tape.has_signed_zero(index)
            if not blurred and "saturates" not in change.name:
                encoder = replace(Encoder(fp8), **change.steps)
                cast = _instead(
                    lambda x, encoder=encoder: encoder(x.clamp(-step.detail, step.detail)).float()
                )
                yield change.kind, change.name.removeprefix("FP8 cast "), cast
        yield "format", "saturates too early", _before(lambda x: x.clamp(-step.detail / 2, step.detail / 2))
        if "max" not in {tape.steps[each].op for each in tape.sources(index)}:
            largest = torch.finfo(fp8).max
            yield "format", "does not saturate", _after_overflow(largest * 1.07)
    elif step.dtype == "f32":
        yield "scale", "is held in bf16", _after(_BF16)
    else:
        dropped = 16 if step.dtype == "bf16" else 13
        yield "format", "truncates instead of rounding", _before(lambda x: truncated(x, dropped))
    if step.dtype != "f32" and any(each.op in _INEXACT for each in tape.readers(index)):
        yield "precision", "is not rounded", _instead(lambda x: x)


def _after_overflow(limit: float) -> Step:
    return lambda step, fp8, x: compute(step, fp8, x).where(x.abs() < limit, torch.nan)
