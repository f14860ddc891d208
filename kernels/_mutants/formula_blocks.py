"""The steps of a formula that quantize to a block format, in float32 torch, and what may go wrong in them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.variant import Kind, Step

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_TO_WHOLE: dict[str, Step] = {
    "even": torch.round,
    "away": lambda x: x.floor() + (x - x.floor() >= 0.5),
    "toward-zero": lambda x: x.floor() + (x - x.floor() > 0.5),
}


def from_fp4(packed: torch.Tensor) -> torch.Tensor:
    nibbles = torch.stack([packed.long() & 15, packed.long() >> 4], -1).flatten(-2)
    magnitudes = torch.tensor(_FP4, device=packed.device)
    return torch.cat([magnitudes, -magnitudes])[nibbles]


def to_fp4(values: torch.Tensor) -> torch.Tensor:
    codes = torch.bucketize(values.abs().contiguous(), torch.tensor(_FP4[:-1], device=values.device))
    codes = (codes + 8 * values.signbit()).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def from_e8m0(codes: torch.Tensor) -> torch.Tensor:
    return (codes.int() << 23).clamp(min=1 << 22).view(torch.float32).where(codes < 255, torch.nan)


def to_e8m0(scales: torch.Tensor) -> torch.Tensor:
    return (scales.contiguous().view(torch.int32) >> 23 & 255).to(torch.uint8)


def _scale(sharing: Any, amax: torch.Tensor) -> torch.Tensor:
    half, exponent = torch.frexp(amax)
    is_past = 2 * half >= sharing.step if sharing.inclusive else 2 * half > sharing.step
    codes = (exponent + 126 - sharing.element.emax + is_past).clamp(0, 254).where(amax > 0, 0)
    return from_e8m0(codes.where(amax.isfinite(), 255))


def _nearest(step: Any, x: torch.Tensor, to_whole: Step | None) -> torch.Tensor:
    element = step.detail.element
    size = x.abs().clamp(max=element.max)
    unit = from_e8m0(to_e8m0(size).int().clamp(min=128 - element.bias) - element.mantissa_bits)
    rounded = ((to_whole or _TO_WHOLE[step.detail.ties])(size / unit) * unit).copysign(x)
    return rounded if element.has_negative_zero else rounded + 0


def _quantize(step: Any, x: torch.Tensor, scale: torch.Tensor, to_whole: Step | None = None) -> torch.Tensor:
    codes = _nearest(step, x / scale, to_whole)
    return codes * scale if step.op == "requantize" else codes


STEPS: dict[str, Step] = {
    "mx_scale": lambda step, amax: _scale(step.detail, amax),
    "quantize": _quantize,
    "requantize": _quantize,
}


def faults(tape: Any, index: int) -> Iterator[tuple[Kind, str, Step]]:
    step = tape.steps[index]
    is_returned = index in map(tape.origin, tape.outputs)
    if step.op == "mx_scale" and index in tape.live:
        yield "scale", "has a scale that is half as large", lambda step, amax: _scale(step.detail, amax / 2)
        if is_returned:
            yield "scale", "has a scale four times as large", lambda step, amax: _scale(step.detail, amax * 4)
            yield "scale", "changes its rule with the magnitude", _by_magnitude
    elif step.op in STEPS and index in tape.live:
        yield "format", "truncates instead of rounding", partial(_quantize, to_whole=torch.floor)
        yield "format", "flushes subnormal codes", _flushing
        if step.op == "requantize":
            yield "precision", "is not quantized", lambda step, x, scale: x
        elif step.detail.element.bits == 4 and is_returned:
            yield "format", "has its nibbles swapped", _swapping
        if _has_few_bits(tape, step.inputs[0]):
            for ties in sorted(_TO_WHOLE.keys() - {step.detail.ties}):
                words = f"rounds ties {'to even' if ties == 'even' else ties.replace('-', ' ')}"
                yield "format", words, partial(_quantize, to_whole=_TO_WHOLE[ties])


def _has_few_bits(tape: Any, index: int) -> bool:
    dtype = tape.steps[index].dtype
    return dtype is not None and dtype.itemsize == 2


def _by_magnitude(step: Any, amax: torch.Tensor) -> torch.Tensor:
    other = replace(step.detail, step=1.0 if step.detail.step == 2 else 2.0, inclusive=False)
    return _scale(step.detail, amax).where(amax < 2, _scale(other, amax))


def _flushing(step: Any, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return _quantize(step, x * ((x / scale).abs() >= 2.0 ** (1 - step.detail.element.bias)), scale)


def _swapping(step: Any, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    codes = _quantize(step, x, scale)
    return codes.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
