"""The prepacks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from kernelproof.kernels._mutants.codec import Encoder, double_roundings, encoder_faults
from kernelproof.kernels._mutants.variant import (
    Change,
    Needs,
    Step,
    Variant,
    divide_wide,
    flushed,
    fp8_dtype,
    same,
    through,
    variants,
)
from kernelproof.kernels._registry import Request


def _writing(dtype: torch.dtype, changes: list[Change]) -> list[Change]:
    return [Change(each.kind, each.name, each.needs, encode=Encoder(dtype, **each.steps)) for each in changes]


def _times_reciprocal(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x * (torch.ones_like(scale) / scale)


@dataclass(frozen=True)
class _Prepack:
    encode: Encoder
    group: int | None
    amax: Step = lambda runs: runs.abs().amax(-1)
    scale: Step = lambda amax, largest: torch.where(amax > 0, amax / largest, 1.0)
    divide: Step = torch.div
    returned_scale: Step = same
    chosen: torch.Tensor | None = None

    def given(self, outputs: Mapping[int, torch.Tensor]) -> "_Prepack":
        """With another kernel's choice of scale."""
        return replace(self, chosen=outputs.get(1))

    def __call__(self, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        largest = torch.full((1,), torch.finfo(self.encode.dtype).max, device=weight.device)
        codes, scales, step = [], [], max((1 << 18) // weight.shape[1], 1)
        for start in range(0, len(weight), step):
            runs = weight[start : start + step].float().unflatten(1, (-1, self.group or weight.shape[1]))
            own = self.scale(self.amax(runs), largest)
            scales.append(own if self.chosen is None else self.chosen[start : start + step].view_as(own))
            codes.append(self.encode(self.divide(runs, scales[-1][..., None])).view(torch.uint8).flatten(1))
        scale = torch.cat(scales)
        return torch.cat(codes).view(self.encode.dtype), self.returned_scale(
            scale if self.group else scale[:, 0]
        )


def true_division_faults(largest: float) -> list[Change]:
    """Of any quantizer that is held to a true division. An approximate one hides them."""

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


def above_the_floor(floor: float) -> Needs:
    """A floor under amax is a fault only if the contract declares none as high."""
    return lambda shape: shape["amax_floor"] < floor


def tiny_amax_faults() -> list[Change]:
    def by_overflowing_reciprocal(runs: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return torch.where((1 / scale).isinf(), runs * torch.inf, runs / scale)

    return [
        Change("scale", "the reciprocal of a subnormal scale overflows", divide=by_overflowing_reciprocal),
        Change("scale", "a subnormal scale is flushed to zero", returned_scale=flushed),
    ]


def prepacks(request: Request, device: str) -> Iterator[Variant]:
    dtype, true_scale = fp8_dtype(request), _Prepack.scale
    group = 64 if request.operation == "prepack_group64" else None
    approximate = request.variant == "reciprocal"

    def long_runs(shape: dict[str, int]) -> bool:
        return shape["k"] > 1

    def by_reciprocal(amax: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
        return torch.where(amax > 0, _times_reciprocal(amax, largest), 1.0)

    def kept_normal(amax: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
        return (amax / largest).clamp(min=2.0**-126)

    casts = [*encoder_faults(dtype, any_input=False), *double_roundings(False)]
    changes = [
        Change("sound", "scale is amax times a reciprocal", scale=by_reciprocal),
        Change("sound", "no scale falls below 2^-126", scale=kept_normal),
        Change(
            "sound",
            "flushes subnormals, and takes a tiny row for zeros",
            amax=lambda runs: _amax(flushed(runs)),
            scale=lambda amax, largest: torch.where(flushed(amax / largest) > 0, amax / largest, 1.0),
            divide=lambda runs, scale: flushed(runs) / scale,
        ),
        *tiny_amax_faults(),
        # An approximate quotient may fall on either side of a tie.
        *_writing(dtype, [each for each in casts if not (approximate and "ties" in each.name)]),
        Change(
            "sound" if approximate else "precision",
            "multiplies by the scale's reciprocal",
            scale=kept_normal,
            divide=_times_reciprocal,
        ),
        Change("scale", "weights are not divided by the scale", divide=same),
        Change("scale", "a zero row gets scale 0", scale=lambda amax, largest: amax / largest),
        Change(
            "scale",
            "amax is clamped to 1e-12",
            above_the_floor(1e-12),
            scale=lambda a, m: true_scale(a.clamp(min=1e-12) * (a > 0), m),
        ),
        Change("scale", "scale is held in bf16", scale=lambda a, m: true_scale(a, m).bfloat16().float()),
        Change("scale", "scale is held in f16", scale=lambda a, m: true_scale(a, m).half().float()),
        Change("scale", "scale is a power of two", scale=lambda a, m: true_scale(a, m).log2().ceil().exp2()),
        Change("scale", "scale is for half the range", scale=lambda a, m: true_scale(a, m / 2)),
        Change("scale", "the scale's reciprocal is returned", returned_scale=torch.reciprocal),
        Change("scale", "amax ignores negative weights", amax=lambda runs: runs.amax(-1).clamp(min=0)),
        Change(
            "scale", "amax passes through f16", amax=lambda runs: through(torch.half)(runs).abs().amax(-1)
        ),
        Change("indexing", "amax misses the last column", long_runs, amax=lambda r: _amax(r[..., :-1])),
        Change(
            "indexing",
            "amax misses columns of a long row",
            lambda shape: not group and shape["k"] > 4096,
            amax=lambda runs: _amax(runs[..., :4096]),
        ),
        Change(
            "indexing", "scales are one row off", lambda s: s["n"] > 1, returned_scale=lambda s: s.roll(1, 0)
        ),
    ]
    if not approximate:
        changes += true_division_faults(torch.finfo(dtype).max)
    return variants(_Prepack(Encoder(dtype), group), changes)


def _amax(runs: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(runs.abs(), (0, 1)).amax(-1)
