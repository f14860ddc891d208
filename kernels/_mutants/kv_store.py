"""The faults of the KV store that are not derived from its formula."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.codec import encoders
from kernelproof.kernels._mutants.formula_indices import merged
from kernelproof.kernels._mutants.kv_read import accepting_e5m2
from kernelproof.kernels._mutants.variant import CatalogueRequest, Needs, Step, Variant, divide_wide, through

_BF16 = through(torch.bfloat16)
_OF_SCALES: dict[str, Step] = {
    "values are multiplied by the scale": lambda k, v: (1 / k, 1 / v),
    "K and V scales are swapped": lambda k, v: (v, k),
    "V takes K's scale": lambda k, v: (k, k),
    "scale is held in bf16": lambda k, v: _BF16(torch.tensor([k, v])).tolist(),
    "scale is clamped to 1e-12": lambda k, v: (max(k, 1e-12), max(v, 1e-12)),
    "nearly equal scales are merged": lambda k, v: (k, k if abs(k / v - 1) < 1e-3 else v),
}


def _as_a_run(slots: torch.Tensor, blocks: int, size: int) -> torch.Tensor:
    run = slots[0] + torch.arange(len(slots), device=slots.device)
    return run if slots.min() >= 0 and run[-1] == slots[-1] else slots


# Each takes the slots, and the number and size of the blocks.
_OF_SLOTS: dict[str, tuple[Step, Needs]] = {
    "a padded token goes to the last slot": (lambda s, blocks, size: s % (blocks * size), lambda shape: True),
    "slots are held in 16 bits": (
        lambda s, blocks, size: s.where(s < 0, s & 0xFFFF),
        lambda shape: shape.get("blocks", 0) * shape["block_size"] > 1 << 16,
    ),
    "block size is taken for a power of two": (
        lambda s, blocks, size: s.where(s < 0, s // size * size + (s & (size - 1))),
        lambda shape: shape["block_size"].bit_count() > 1,
    ),
    "consecutive slots are told by their ends alone": (_as_a_run, lambda shape: shape["tokens"] > 3),
}


def up_to(limit: int, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    return torch.cat([new[..., :limit], old[..., limit:]], -1)


# Each takes the old values and the new.
_OF_WRITES: dict[str, tuple[Step, Needs]] = {
    "channels past the last full 32 are not stored": (
        lambda old, new: up_to(new.shape[-1] // 32 * 32, old, new),
        lambda shape: shape["head_size"] % 32 > 0,
    ),
    "only 256 channels are stored": (partial(up_to, 256), lambda shape: shape["head_size"] > 256),
    "heads are reversed": (lambda old, new: new.flip(1), lambda shape: shape["kv_heads"] > 1),
    "a head of zeros is not stored": (lambda old, new: new.where(new.any(-1, True), old), lambda shape: True),
}


def slot_faults(plain: Any, at: int) -> Iterator[Variant]:
    """Yields those of a kernel that has its slots at this position, after a cache."""

    def with_slots(change: Step, *operands: Any) -> None:
        plain(*operands[:at], change(operands[at], *operands[at - 1].shape[:2]), *operands[at + 1 :])

    for name, (change, needs) in _OF_SLOTS.items():
        yield Variant("indexing", name, partial(with_slots, change), needs)


def divisions(request: CatalogueRequest) -> Iterator[Variant]:
    """Yields the other ways to divide by a scale, which are sound or not by the contract's variant."""
    plain, variant = request.plain, request.variant or ""

    def dividing(divide: Step) -> Any:
        """Gives the kernel with another division, also where the formula multiplies by a reciprocal."""
        steps = {"divide": lambda step, x, scale: divide(x, scale)}
        instead = {"divide": lambda step, one, scale: scale, "multiply": steps["divide"]}
        return plain.changing(instead if "reciprocal" in variant else steps)

    yield Variant(
        "sound" if "approximate" in variant else "precision", "divides in float64", dividing(divide_wide)
    )
    if "reciprocal" in variant:
        yield Variant("precision", "divides by the scale", dividing(torch.div))
    if "approximate" in variant:
        yield Variant("sound", "multiplies by the scale's reciprocal", dividing(lambda x, s: x * (1 / s)))


def stores(request: CatalogueRequest, device: str) -> Iterator[Variant]:
    plain = request.plain

    def with_scales(change: Step, *operands: Any) -> None:
        plain(*operands[:5], *change(*operands[5:]))

    yield from encoders(request, device, of_an_operand=False)
    yield accepting_e5m2(request, 2, 3)
    yield from divisions(request)
    for name, change in _OF_SCALES.items():
        yield Variant("scale", name, partial(with_scales, change))
    yield from slot_faults(plain, 4)
    for name, (merge, needs) in _OF_WRITES.items():
        yield Variant("indexing", name, plain.changing({"put": partial(merged, merge)}), needs)
