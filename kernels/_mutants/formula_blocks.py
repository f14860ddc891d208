"""The steps of a formula that quantize to a block format, in float32 torch, and what may go wrong in them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.floats import swap_nibbles
from kernelproof.kernels._mutants.mutant import Fault, Step
from kernelproof.kernels._torch.block_formats import TO_WHOLE, nearest, shared_scale


def _scale(sharing: Any, amax: torch.Tensor) -> torch.Tensor:
    return shared_scale(amax, sharing.element.emax, sharing.step, sharing.inclusive)


def _quantize(step: Any, x: torch.Tensor, scale: torch.Tensor, to_whole: Step | None = None) -> torch.Tensor:
    element = step.detail.element
    codes = nearest(
        x / scale, element.max, element.mantissa_bits, element.bias, to_whole or TO_WHOLE[step.detail.ties]
    )
    return codes * scale if step.op == "requantize" else codes


STEPS: dict[str, Step] = {
    "mx_scale": lambda step, amax: _scale(step.detail, amax),
    "e8m0": lambda step, x: x.to(torch.float8_e8m0fnu).float(),
    "quantize": _quantize,
    "requantize": _quantize,
    "free_unless": lambda step, x, holds: x.where((holds > 0) | x.isfinite(), 0),
}


def faults(tape: Any, index: int) -> Iterator[Fault]:
    step = tape.steps[index]
    is_returned = index in map(tape.origin, tape.outputs)
    if step.op == "mx_scale" and index in tape.live:
        yield "scale", "has a scale that is half as large", lambda step, amax: _scale(step.detail, amax / 2)
        if is_returned:
            yield "scale", "has a scale four times as large", lambda step, amax: _scale(step.detail, amax * 4)
            yield "scale", "changes its rule with the magnitude", _by_magnitude
    elif step.op in ("quantize", "requantize") and index in tape.live:
        yield "format", "truncates instead of rounding", partial(_quantize, to_whole=torch.floor)
        yield "format", "flushes subnormal codes", _flushing
        if step.op == "requantize":
            yield "precision", "is not quantized", lambda step, x, scale: x
        elif step.detail.element.bits == 4 and is_returned:
            yield "format", "has its nibbles swapped", lambda *inputs: swap_nibbles(_quantize(*inputs))
        if _has_few_bits(tape, step.inputs[0]) and step.detail.ties != "either":
            for ties in sorted(TO_WHOLE.keys() - {step.detail.ties, "either"}):
                words = f"rounds ties {'to even' if ties == 'even' else ties.replace('-', ' ')}"
                yield "format", words, partial(_quantize, to_whole=TO_WHOLE[ties])


def _has_few_bits(tape: Any, index: int) -> bool:
    dtype = tape.steps[index].dtype
    return dtype is not None and dtype.itemsize == 2


def _by_magnitude(step: Any, amax: torch.Tensor) -> torch.Tensor:
    other = replace(step.detail, step=1.0 if step.detail.step == 2 else 2.0, inclusive=False)
    return _scale(step.detail, amax).where(amax < 2, _scale(other, amax))


def _flushing(step: Any, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return _quantize(step, x * ((x / scale).abs() >= 2.0 ** (1 - step.detail.element.bias)), scale)
