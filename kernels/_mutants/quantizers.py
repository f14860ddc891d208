"""The prepacks and the KV store."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from kernelproof.kernels._mutants.codec import OTHER_NAN, Encoder, double_roundings, encoder_faults
from kernelproof.kernels._mutants.variant import (
    Change,
    Kind,
    Needs,
    Step,
    Variant,
    flushed,
    fp8_dtype,
    refuse_e5m2,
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


def _divide_wide(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Float32 values that round to FP8 as the float64 quotient does."""
    exact = x.double() / scale.double()
    near = exact.float()
    on_grid = near.view(torch.int32) & 0xFFFF == 0
    return torch.where(
        on_grid & (near != exact), near.nextafter(torch.where(exact > near, 1e38, -1e38)), near
    )


def true_division_faults(largest: float) -> list[Change]:
    """Of any quantizer that is held to a true division. An approximate one hides them."""

    def by_amax(runs: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        amax = _amax(runs)[..., None]
        return torch.where(amax > 2.0**-118, runs * (amax.new_full((), largest) / amax), runs / scale)

    return [
        Change("precision", "divides in float64", divide=_divide_wide),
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


@dataclass(frozen=True)
class _Store:
    encode: Encoder
    divide: Step
    scales: Step = lambda k_scale, v_scale: (k_scale, v_scale)
    slots: Step = same  # takes the slots and how many the cache has
    place: Step = lambda slots, cache: (slots // cache.shape[1], slots % cache.shape[1])
    merge: Step = same  # takes the new codes and those that they replace
    check: Step = refuse_e5m2

    def __call__(
        self,
        k: torch.Tensor,
        v: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        k_scale: float,
        v_scale: float,
    ) -> None:
        self.check(k_cache)
        slots = self.slots(slot_mapping, k_cache.shape[0] * k_cache.shape[1])
        scales = self.scales(*torch.tensor([[k_scale], [v_scale]], device=k.device))
        for source, cache, scale in zip((k, v), (k_cache, v_cache), scales, strict=True):
            where = self.place(slots[slots >= 0], cache)
            codes = self.encode(self.divide(source[slots >= 0].float(), scale)).view(torch.uint8)
            cache.view(torch.uint8)[where] = self.merge(codes, cache.view(torch.uint8)[where])


def _as_a_run(slots: torch.Tensor, total: int) -> torch.Tensor:
    run = slots[0] + torch.arange(len(slots), device=slots.device)
    return run if slots.min() >= 0 and run[-1] == slots[-1] else slots


def stores(request: Request, device: str) -> Iterator[Variant]:
    dtype, reciprocal = fp8_dtype(request), request.variant in ("reciprocal", "reciprocal-finite")

    def several(shape: dict[str, int]) -> bool:
        return shape["tokens"] > 2

    def up_to(limit: int) -> Step:
        return lambda new, old: torch.cat([new[..., :limit], old[..., limit:]], -1)

    approximate, finite = (word in (request.variant or "") for word in ("approximate", "finite"))
    division: Kind = "sound" if approximate else "precision"
    casts = [
        Change("sound", each.name, **each.steps) if finite and "turns infinity" in each.name else each
        for each in (OTHER_NAN, *encoder_faults(dtype, any_input=True), *double_roundings(False))
        if not (approximate and "ties" in each.name)  # such a quotient may fall on either side of a tie
    ]
    changes = [
        *_writing(dtype, casts),
        Change("precision", "divides by the scale", divide=torch.div)
        if reciprocal
        else Change(division, "multiplies by the scale's reciprocal", divide=_times_reciprocal),
        Change(division, "divides in float64", divide=_divide_wide),
        Change("scale", "values are not divided by the scale", divide=same),
        Change("scale", "values are multiplied by the scale", divide=torch.mul),
        Change("scale", "K and V scales are swapped", scales=lambda k, v: (v, k)),
        Change("scale", "V takes K's scale", scales=lambda k, v: (k, k)),
        Change("scale", "scale is held in bf16", scales=lambda *both: [s.bfloat16().float() for s in both]),
        Change("scale", "scale is clamped to 1e-12", scales=lambda *both: [s.clamp(min=1e-12) for s in both]),
        Change("indexing", "a padded token goes to the last slot", slots=lambda s, total: s % total),
        Change("indexing", "a padded token goes to slot 0", slots=lambda s, total: s.clamp(min=0)),
        Change("indexing", "slot 0 is taken for padding", several, slots=lambda s, total: s.where(s > 0, -1)),
        Change(
            "indexing",
            "stops at the first padded token",
            several,
            slots=lambda s, total: s.where((s < 0).cumsum(0) == 0, -1),
        ),
        Change(
            "indexing",
            "slots are held in 16 bits",
            lambda shape: shape.get("blocks", 0) * shape["block_size"] > 1 << 16,
            slots=lambda s, total: s.where(s < 0, s & 0xFFFF),
        ),
        Change(
            "indexing",
            "block size is taken for a power of two",
            lambda shape: shape["block_size"].bit_count() > 1,
            place=lambda s, cache: (s // cache.shape[1], s & (cache.shape[1] - 1)),
        ),
        Change(
            "indexing",
            "channels past the last full 32 are not stored",
            lambda shape: shape["head_size"] % 32 > 0,
            merge=lambda new, old: up_to(new.shape[-1] // 32 * 32)(new, old),
        ),
        Change("indexing", "only 256 channels are stored", lambda s: s["head_size"] > 256, merge=up_to(256)),
        Change(
            "indexing", "heads are reversed", lambda s: s["kv_heads"] > 1, merge=lambda new, old: new.flip(1)
        ),
        Change(
            "state",
            "a head of zeros is not stored",
            merge=lambda new, old: new.where(new.any(-1, keepdim=True).bool(), old),
        ),
        Change(
            "indexing",
            "consecutive slots are told by their ends alone",
            lambda s: s["tokens"] > 3,
            slots=_as_a_run,
        ),
        Change(
            "scale",
            "nearly equal scales are merged",
            scales=lambda k, v: (k, k.where((k / v - 1).abs() < 1e-3, v)),
        ),
        Change("state", "zeros are not stored", merge=lambda new, old: new.where(new != 0, old)),
        Change("format", "accepts an E5M2 cache", lambda shape: "e5m2" in shape["refuses"], check=same),
    ]
    return variants(_Store(Encoder(dtype), _times_reciprocal if reciprocal else torch.div), changes)
