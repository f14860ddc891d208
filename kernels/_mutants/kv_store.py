"""The faults of the KV store that are not derived from its formula."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelproof.kernels._mutants.codec import Encoder, beyond_the_formula
from kernelproof.kernels._mutants.variant import (
    Change,
    Step,
    Variant,
    divide_wide,
    fp8_dtype,
    further,
    refuse_e5m2,
    same,
)
from kernelproof.kernels._registry import Request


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

    def up_to(limit: int) -> Step:
        return lambda new, old: torch.cat([new[..., :limit], old[..., limit:]], -1)

    approximate, finite = (word in (request.variant or "") for word in ("approximate", "finite"))
    changes = [
        *(
            Change(
                "sound" if finite and "turns infinity" in each.name else each.kind,
                each.name,
                encode=Encoder(dtype, **each.steps),
            )
            for each in beyond_the_formula(dtype, False)
        ),
        *([Change("precision", "divides by the scale", divide=torch.div)] if reciprocal else []),
        Change("sound" if approximate else "precision", "divides in float64", divide=divide_wide),
        Change("scale", "values are multiplied by the scale", divide=torch.mul),
        Change("scale", "K and V scales are swapped", scales=lambda k, v: (v, k)),
        Change("scale", "V takes K's scale", scales=lambda k, v: (k, k)),
        Change("scale", "scale is held in bf16", scales=lambda *both: [s.bfloat16().float() for s in both]),
        Change("scale", "scale is clamped to 1e-12", scales=lambda *both: [s.clamp(min=1e-12) for s in both]),
        Change("indexing", "a padded token goes to the last slot", slots=lambda s, total: s % total),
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
        Change("format", "accepts an E5M2 cache", lambda shape: "e5m2" in shape["refuses"], check=same),
    ]
    divide = (lambda x, scale: x * (torch.ones_like(scale) / scale)) if reciprocal else torch.div
    return further(_Store(Encoder(dtype), divide), changes)
