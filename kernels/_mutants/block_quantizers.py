"""The quantizers to block formats: the faults and the sound habits that are not derived."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels._mutants.floats import flushed, through, ulps
from kernelproof.kernels._mutants.formula_blocks import STEPS
from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Kind, Mutant, Step
from kernelproof.kernels._mutants.needs import Needs, always, floor_below, more_than
from kernelproof.kernels._torch.block_formats import from_e8m0

_SCALE, _CODES = STEPS["mx_scale"], STEPS["quantize"]
_E4M3 = through(torch.float8_e4m3fn)


def _exponent(of: Step) -> Step:
    """Gives a step whose scale has the exponent that `of` computes from the amax and the element."""
    return lambda step, amax: from_e8m0(of(amax, step.detail.element).nan_to_num().clamp(-127, 127) + 127)


def _another_rule(where: Step) -> Step:
    """Gives a step that takes the nearest other rule in some blocks: `even` for `floor`, else `floor`."""

    def scale(step: Any, amax: Tensor) -> Tensor:
        even = 2 - 2.0 ** -(step.detail.element.mantissa_bits + 1)
        other = replace(step.detail, step=even if step.detail.step == 2 else 2.0, inclusive=True)
        return torch.where(where(amax), _SCALE(replace(step, detail=other), amax), _SCALE(step, amax))

    return scale


def _last_block(amax: Tensor) -> Tensor:
    return (torch.arange(amax.numel(), device=amax.device) == amax.numel() - 1).reshape(amax.shape)


def _wrapping(step: Any, amax: Tensor) -> Tensor:
    return from_e8m0((torch.frexp(amax).exponent + 126 - step.detail.element.emax) % 256).where(
        (amax > 0) & (amax < 2.0 ** (step.detail.element.emax - 127)), _SCALE(step, amax)
    )


def _zeroing(step: Any, x: Tensor, scale: Tensor) -> Tensor:
    return _CODES(step, x, scale.where(scale > 2.0**-127, 1))


def _overflowing(step: Any, x: Tensor, scale: Tensor) -> Tensor:
    """Does not saturate, so that FP8 becomes NaN and the carry of FP4 runs into the sign."""
    element = step.detail.element
    is_past = (x / scale).abs() > float(element.magnitudes[-2:].mean())
    return _CODES(step, x, scale).where(~is_past, torch.nan if element.bits == 8 else -0.0)


def _wrapping_shift(step: Any, x: Tensor, scale: Tensor) -> Tensor:
    exponent = torch.frexp(x / scale).exponent
    return _CODES(step, torch.where((exponent < -30) & (exponent > -40), x * 2.0**32, x), scale)


def _in_torch_dtypes(kernel: Any) -> Step:
    def quantize(*operands: Tensor) -> tuple[Tensor, ...]:
        dtypes = zip(kernel(*operands), (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu), strict=True)
        return tuple(each.view(dtype) if each.dtype == torch.uint8 else each for each, dtype in dtypes)

    return quantize


def _scales_by_columns(kernel: Any) -> Step:
    def quantize(*operands: Tensor) -> tuple[Tensor, Tensor]:
        codes, scale = kernel(*operands)
        return codes, scale.T.contiguous().view(scale.shape)

    return quantize


def _changed(
    request: CatalogueRequest, kind: Kind, name: str, needs: Needs = always, **steps: Step
) -> Mutant:
    return Mutant(kind, name, request.plain.changing(steps), needs)


def _shared(request: CatalogueRequest) -> Iterator[Mutant]:
    has_several = more_than(m=1, k=128)
    yield Mutant("sound", "returns torch's own dtypes", _in_torch_dtypes(request.plain), by_value=False)
    yield _changed(request, "sound", "never gives -0", quantize=lambda *inputs: _CODES(*inputs) + 0)
    yield Mutant("indexing", "stores its scales by columns", _scales_by_columns(request.plain), has_several)
    yield _changed(
        request,
        "indexing",
        "takes the amax of half a block",
        max=lambda _, x: x[..., : x.shape[-1] // 2].amax(-1),
    )
    yield _changed(
        request,
        "scale",
        "lets a NaN spoil its whole row",
        has_several,
        max=lambda _, x: x.amax(-1) + 0 * x.amax((-2, -1))[:, None],
    )
    yield _changed(
        request,
        "format",
        "does not saturate",
        lambda _: request.scale_rule not in ("ceil", "rceil"),
        quantize=_overflowing,
    )
    yield _changed(
        request,
        "format",
        "shifts a tiny element by its exponent modulo 32",
        lambda _: request.variant != "narrow",
        quantize=_wrapping_shift,
    )
    if "fp4" in request.operation:
        yield _changed(
            request,
            "precision",
            "rounds to E4M3 on the way to FP4",
            quantize=lambda step, x, scale: _CODES(
                step, _E4M3((x / scale).clamp(-6, 6)), torch.ones_like(scale)
            ),
        )


def powers_of_two(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    yield from _shared(request)
    sound: dict[str, dict[str, Step]] = {
        "gives a block of zeros the scale 1": {
            "mx_scale": lambda step, amax: _SCALE(step, amax).where(amax > 0, 1)
        },
        "keeps its scale at 2^-126 or more": {
            "mx_scale": lambda *inputs: _SCALE(*inputs).clamp(min=2.0**-126)
        },
        "zeroes the codes under the least scale": {"quantize": _zeroing},
        "flushes the least scale to zero, and its codes too": {
            "mx_scale": lambda *inputs: flushed(_SCALE(*inputs)),
            "quantize": _zeroing,
        },
        "takes no notice of a NaN": {"max": lambda _, x: x.nan_to_num(0).amax(-1)},
    }
    if request.scale_rule in (None, "rceil"):
        sound["takes its scale from ceil(log2(amax × (1 / largest)))"] = {
            "mx_scale": _exponent(lambda amax, element: (amax * (1 / element.max)).log2().ceil())
        }
    yield from (Mutant("sound", name, request.plain.changing(steps)) for name, steps in sound.items())
    scales = {
        "takes floor + 1 for ceil(log2(amax))": _exponent(lambda amax, e: amax.log2().floor() + 1 - e.emax),
        "rounds log2(amax) to nearest": _exponent(lambda amax, e: amax.log2().round() - e.emax),
        "takes floor(log2(amax / largest))": _exponent(lambda amax, e: (amax / e.max).log2().floor()),
        "lets the exponent of a tiny block wrap": _wrapping,
        "gives a block of zeros a NaN scale": lambda step, amax: _SCALE(step, amax).where(
            amax > 0, torch.nan
        ),
        "keeps its exponent within ±64": lambda *inputs: _SCALE(*inputs).clamp(2.0**-64, 2.0**64),
        "changes its rule in the last block": _another_rule(_last_block),
        "takes its amax in float16": lambda step, amax: _SCALE(step, amax.half().float()),
    }
    if request.scale_rule == "rceil":
        scales["takes floor + 1 for ceil(log2(amax / largest))"] = _exponent(
            lambda amax, element: (amax / element.max).log2().floor() + 1
        )
    yield from (_changed(request, "scale", name, mx_scale=step) for name, step in scales.items())
    yield _changed(
        request,
        "scale",
        "changes its rule after the 32nd row",
        more_than(m=32),
        mx_scale=_another_rule(lambda amax: torch.arange(len(amax), device=amax.device)[:, None] >= 32),
    )
    yield _changed(
        request,
        "scale",
        "raises amax to 1e-10",
        floor_below(1e-10),
        mx_scale=lambda step, amax: _SCALE(step, amax.clamp(min=1e-10)),
    )
    yield _changed(
        request,
        "scale",
        "reads the least scale as zero",
        quantize=lambda step, x, scale: _CODES(step, x, scale * (scale > 2.0**-127)),
    )


def nvfp4(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    yield from _shared(request)
    yield _changed(
        request,
        "sound",
        "multiplies by a reciprocal that is an ulp off",
        quotient=lambda _, a, b: a * torch.where(torch.frexp(b).mantissa == 0.5, 1 / b, ulps(1 / b, 1)),
    )
    yield _changed(
        request,
        "sound",
        "fills what is free with its largest value",
        free_unless=lambda step, x, holds: x.where(holds > 0, step.detail[1]),
    )
    yield _changed(
        request,
        "scale",
        "does not saturate its scale",
        round=lambda step, x: compute(step, x).where(x < 480, torch.nan),
    )
    if request.variant != "unscaled":
        yield Mutant("scale", "takes the global scale for its inverse", lambda x, g: request.plain(x, 1 / g))
        yield Mutant("scale", "takes no notice of the global scale", lambda x, g: request.plain(x, g / g))
