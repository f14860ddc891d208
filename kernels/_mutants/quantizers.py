"""The quantizers of weights and of activations: the faults that are not derived."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kernelproof.kernels._mutants.floats import divide_wide, flushed, via_f16
from kernelproof.kernels._mutants.mutant import Change, Mutant, Step, same, with_changes
from kernelproof.kernels._mutants.needs import always, floor_below
from kernelproof.kernels._registry import Request
from kernelproof.kernels._validate import BLOCK, GROUP

_FLOOR = 1e-10


def _amax(runs: Tensor) -> Tensor:
    return torch.nn.functional.pad(runs.abs(), (0, 1)).amax(-1)


@dataclass(frozen=True)
class _Quantizer:
    """A quantizer to FP8 with float32 scales, as a record of steps."""

    run: int | None  # the columns that share a scale: None for a row, and 0 for all of x
    dtype: torch.dtype
    largest: float
    floor: float  # of the amax
    for_zeros: float = 1.0  # the scale of a group of zeros
    amax: Step = _amax
    share: Step = torch.div  # takes the amax and the largest code
    scale: Step = same
    divide: Step = torch.div
    returned_scale: Step = same

    def given(self, outputs: Mapping[int, Tensor]) -> "_Quantizer":
        """Gives this kernel with another's choice for some outputs, by their positions."""
        return replace(self, scale=lambda own: outputs.get(1, own))

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shape = x.shape if self.run is None else (len(x), -1, self.run) if self.run else (1, -1)
        runs = x.float().reshape(shape)
        amax = self.amax(runs).clamp(min=self.floor)
        scale = self.scale(
            torch.where(amax > 0, self.share(amax, amax.new_full((), self.largest)), self.for_zeros)
        )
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


def _true_division_faults(largest: float) -> list[Change]:
    """Gives the faults that show only in a quantizer which is held to a true division."""

    def by_amax(runs: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        amax = _amax(runs)[..., None]
        return torch.where(amax > 2.0**-118, runs * (amax.new_full((), largest) / amax), runs / scale)

    return [
        Change("precision", "divides in float64", divide=divide_wide),
        Change("precision", "multiplies by largest / amax, and does not divide by the scale", divide=by_amax),
        Change(
            "scale",
            "codes are for another scale than the one returned",
            returned_scale=lambda scale: scale.nextafter(2 * scale),
        ),
    ]


def _tiny_amax_faults() -> list[Change]:
    def by_overflowing_reciprocal(runs: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch.where((1 / scale).isinf(), runs * torch.inf, runs / scale)

    return [
        Change("scale", "the reciprocal of a subnormal scale overflows", divide=by_overflowing_reciprocal),
        Change("scale", "a subnormal scale is flushed to zero", returned_scale=flushed),
    ]


def _quantizers(run: int | None, rows: str, request: Request, device: str) -> Iterator[Mutant]:
    """Yields a quantizer's further kernels. `rows` is what the shapes call the first dimension."""
    dtype, floored, whole = request.fp8, request.variant == "floored", run == 0
    largest = request.largest or torch.finfo(dtype).max

    def length(shape: dict[str, int]) -> int:
        return run or shape["k"] * shape[rows] ** whole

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
        Change("format", "FP8 cast rounds twice, through f16", divide=lambda x, scale: via_f16(x / scale)),
        Change(
            "scale",
            "amax has a floor of 1e-12" if floored else "amax has a floor of 1e-10",
            always if floored else floor_below(_FLOOR),
            floor=1e-12 if floored else _FLOOR,
        ),
        Change("scale", "amax has a floor of 1e-4", floor_below(1e-4), floor=1e-4),
        Change(
            "scale",
            "1e-12 is added to the amax",
            floor_below(1e-12),
            amax=lambda runs: _amax(runs) + 1e-12 * (_amax(runs) > 0),
        ),
        Change("scale", "amax passes through f16", amax=lambda runs: _amax(via_f16(runs))),
        Change("scale", "scale is held in f16", scale=via_f16),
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
        changes += [
            *_tiny_amax_faults(),
            Change("sound", "zeros get the scale 0.37", for_zeros=0.37),
            Change("sound", "scale is amax times a reciprocal", share=lambda amax, most: amax * (1 / most)),
            Change(
                "sound",
                "flushes subnormals, and takes a tiny row for zeros",
                amax=lambda runs: _amax(runs).where(_amax(runs) >= largest * 2.0**-126, 0),
                divide=lambda runs, scale: flushed(runs) / scale,
            ),
        ]
    if not whole:
        changes.append(
            Change(
                "indexing",
                "scales are one row off",
                lambda s: s[rows] > 1,
                returned_scale=lambda s: s.roll(1, 0),
            )
        )
    if run:
        changes.append(
            Change(
                "indexing",
                "scales are written column-major",
                lambda shape: shape[rows] > 1 and shape["k"] > run,
                returned_scale=lambda scale: scale.T.reshape(scale.shape),
            )
        )
    if request.variant == "reciprocal":
        changes.append(
            Change(
                "sound",
                "multiplies by the reciprocal of a scale that is kept normal",
                scale=lambda scale: scale.clamp(min=2.0**-126),
                divide=lambda runs, scale: runs * (1 / scale),
            )
        )
    if not request.variant:
        changes += _true_division_faults(largest)
    plain = _Quantizer(run, dtype, largest, _FLOOR * floored)
    yield from with_changes(plain, changes)
    if whole:
        stale = _Quantizer(run, dtype, largest, _FLOOR * floored, amax=_RunningMaximum())
        yield Mutant("state", "the amax of earlier calls is kept", stale, by_value=False)


prepack_row, prepack_group64 = (partial(_quantizers, run, "n") for run in (None, GROUP))
quantize_token, quantize_group128, quantize_tensor = (
    partial(_quantizers, run, "m") for run in (None, BLOCK, 0)
)
