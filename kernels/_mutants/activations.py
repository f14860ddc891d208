"""The dynamic quantizers: what the variants that follow from their formulas leave out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from kernelproof.kernels._mutants.quantizers import (
    _amax,
    above_the_floor,
    tiny_amax_faults,
    true_division_faults,
)
from kernelproof.kernels._mutants.variant import Change, Step, Variant, fp8_dtype, same, through, variants
from kernelproof.kernels._registry import Request
from kernelproof.kernels._validate import BLOCK

_F16 = through(torch.half)
_FLOOR = 1e-10


@dataclass(frozen=True)
class _Quantizer:
    operation: str
    dtype: torch.dtype
    largest: float
    floor: float  # of the amax
    for_zeros: float = 1.0  # the scale of a group of zeros
    amax: Step = _amax
    scale: Step = same
    divide: Step = torch.div
    returned_scale: Step = same

    def given(self, outputs: Mapping[int, Tensor]) -> "_Quantizer":
        """With another kernel's choice of scale."""
        return replace(self, scale=lambda own: outputs.get(1, own))

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shape = {"quantize_group128": (len(x), -1, BLOCK), "quantize_tensor": (1, -1)}
        runs = x.float().reshape(shape.get(self.operation, x.shape))
        amax = self.amax(runs).clamp(min=self.floor)
        scale = self.scale(torch.where(amax > 0, amax / amax.new_full((), self.largest), self.for_zeros))
        limit = min(self.largest, torch.finfo(self.dtype).max)
        codes = self.divide(runs, scale[..., None]).clamp(-limit, limit).to(self.dtype)
        return codes.reshape(x.shape), self.returned_scale(scale).contiguous()


class _RunningMaximum:
    """An atomic maximum into a buffer that is zeroed once."""

    def __init__(self) -> None:
        self._most = 0.0

    def __call__(self, runs: Tensor) -> Tensor:
        amax = _amax(runs).clamp(min=self._most)
        self._most = float(amax)
        return amax


def quantizers(request: Request, device: str) -> Iterator[Variant]:
    dtype, operation = fp8_dtype(request), request.operation
    largest, floored = request.largest or torch.finfo(dtype).max, request.variant == "floored"
    grouped, whole = operation == "quantize_group128", operation == "quantize_tensor"

    def length(shape: dict[str, int]) -> int:
        return BLOCK if grouped else shape["k"] * shape["m"] ** whole

    def full_tiles(runs: Tensor) -> Tensor:
        return _amax(runs[..., : runs.shape[-1] // 64 * 64 or None])

    changes = [
        *(
            Change("format", f"takes {other} for the largest code, not {largest:g}", largest=other)
            for other in (448, 240, 224)
            if other != largest
        ),
        Change(
            "format",
            "saturates one code early",
            divide=lambda x, s: (x / s).clamp(-0.93 * largest, 0.93 * largest),
        ),
        Change("format", "FP8 cast rounds twice, through f16", divide=lambda x, scale: _F16(x / scale)),
        Change(
            "scale",
            "amax has a floor of 1e-12" if floored else "amax has a floor of 1e-10",
            (lambda shape: True) if floored else above_the_floor(_FLOOR),
            floor=1e-12 if floored else _FLOOR,
        ),
        Change("scale", "amax has a floor of 1e-4", above_the_floor(1e-4), floor=1e-4),
        Change(
            "scale",
            "1e-12 is added to the amax",
            above_the_floor(1e-12),
            amax=lambda runs: _amax(runs) + 1e-12 * (_amax(runs) > 0),
        ),
        Change("scale", "amax passes through f16", amax=lambda runs: _amax(_F16(runs))),
        Change("scale", "scale is held in f16", scale=_F16),
        Change("scale", "scale is a power of two", scale=lambda scale: scale.log2().ceil().exp2()),
        Change("scale", "the scale's reciprocal is returned", returned_scale=torch.reciprocal),
        Change(
            "indexing",
            "amax misses the first element",
            lambda s: length(s) > 1,
            amax=lambda r: _amax(r[..., 1:]),
        ),
        Change(
            "indexing",
            "amax misses a last partial tile of 64",
            lambda s: length(s) > 64 and length(s) % 64 > 1,
            amax=full_tiles,
        ),
        *(
            Change(
                "indexing",
                f"amax sees only the first {most} elements",
                lambda shape, most=most: length(shape) > most,  # type: ignore[misc]
                amax=lambda runs, most=most: _amax(runs[..., :most]),
            )
            for most in (64, 4096, 65536)
        ),
    ]
    if not floored:
        changes += [*tiny_amax_faults(), Change("sound", "zeros get the scale 0.37", for_zeros=0.37)]
    if not whole:
        changes.append(
            Change(
                "indexing",
                "scales are one token off",
                lambda s: s["m"] > 1,
                returned_scale=lambda s: s.roll(1, 0),
            )
        )
    if grouped:
        changes.append(
            Change(
                "indexing",
                "scales are written column-major",
                lambda shape: shape["m"] > 1 and shape["k"] > BLOCK,
                returned_scale=lambda scale: scale.T.reshape(scale.shape),
            )
        )
    if not request.variant:
        changes += true_division_faults(largest)
    plain = _Quantizer(operation, dtype, largest, _FLOOR * floored)
    yield from islice(variants(plain, changes), 1, None)
    if whole:
        stale = _Quantizer(operation, dtype, largest, _FLOOR * floored, amax=_RunningMaximum())
        yield Variant("state", "the amax of earlier calls is kept", stale, by_value=False)
