"""The faults of the KV store that are not derived from its formula."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.codec import encoders
from kernelproof.kernels._mutants.floats import divide_wide, via_bf16
from kernelproof.kernels._mutants.formula_indices import merged
from kernelproof.kernels._mutants.kv_read import accepting_e5m2
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Mutant, Step, replacing
from kernelproof.kernels._mutants.needs import Needs, always

_OF_EACH_SCALE: dict[str, Step] = {
    "values are multiplied by the scale": lambda scale: 1 / scale,
    "scale is held in bf16": lambda scale: via_bf16(torch.tensor(scale)).item(),
    "scale is clamped to 1e-12": lambda scale: max(scale, 1e-12),
}
_OF_BOTH_SCALES: dict[str, Step] = {
    "K and V scales are swapped": lambda k, v: (v, k),
    "V takes K's scale": lambda k, v: (k, k),
    "nearly equal scales are merged": lambda k, v: (k, k if abs(k / v - 1) < 1e-3 else v),
}


def _as_a_run(slots: torch.Tensor, blocks: int, size: int) -> torch.Tensor:
    run = slots[0] + torch.arange(len(slots), device=slots.device)
    return run if slots.min() >= 0 and run[-1] == slots[-1] else slots


# Each takes the slots, and the number and size of the blocks.
_OF_SLOTS: dict[str, tuple[Step, Needs]] = {
    "a padded token goes to the last slot": (lambda s, blocks, size: s % (blocks * size), always),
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
    """Takes the new values for the channels before `limit`, and the old ones for the rest."""
    return torch.cat([new[..., :limit], old[..., limit:]], -1)


# Each takes the old values and the new.
_OF_WRITES: dict[str, tuple[Step, Needs]] = {
    "channels past the last full 32 are not stored": (
        lambda old, new: up_to(new.shape[-1] // 32 * 32, old, new),
        lambda shape: shape["head_size"] % 32 > 0,
    ),
    "only 256 channels are stored": (partial(up_to, 256), lambda shape: shape["head_size"] > 256),
    "heads are reversed": (lambda old, new: new.flip(1), lambda shape: shape["kv_heads"] > 1),
    "a head of zeros is not stored": (lambda old, new: new.where(new.any(-1, True), old), always),
}


def slot_faults(plain: Any, at: int) -> Iterator[Mutant]:
    """Yields the faults of a kernel that has its slots at this position, after a cache."""

    def with_slots(change: Step, *operands: Any) -> None:
        plain(*replacing(operands, at, change(operands[at], *operands[at - 1].shape[:2])))

    for name, (change, needs) in _OF_SLOTS.items():
        yield Mutant("indexing", name, partial(with_slots, change), needs)


def scale_faults(plain: Any, at: int) -> Iterator[Mutant]:
    """Yields the faults of a kernel whose operands from this position on are scales."""

    def with_scales(change: Step, *operands: Any) -> None:
        plain(*operands[:at], *map(change, operands[at:]))

    for name, change in _OF_EACH_SCALE.items():
        yield Mutant("scale", name, partial(with_scales, change))


def divisions(request: CatalogueRequest) -> Iterator[Mutant]:
    """Yields the other ways to divide by a scale, which are sound or not by the contract's variant."""
    plain, variant = request.plain, request.variant or ""

    def dividing(divide: Step) -> Any:
        """Gives the kernel with another division, also where the formula multiplies by a reciprocal."""
        steps = {"divide": lambda step, x, scale: divide(x, scale)}
        instead = {"divide": lambda step, one, scale: scale, "multiply": steps["divide"]}
        return plain.changing(instead if "reciprocal" in variant else steps)

    yield Mutant(
        "sound" if "approximate" in variant else "precision", "divides in float64", dividing(divide_wide)
    )
    if "reciprocal" in variant:
        yield Mutant("precision", "divides by the scale", dividing(torch.div))
    if "approximate" in variant:
        yield Mutant("sound", "multiplies by the scale's reciprocal", dividing(lambda x, s: x * (1 / s)))


def stores(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    plain = request.plain

    def with_scales(change: Step, *operands: Any) -> None:
        plain(*operands[:5], *change(*operands[5:]))

    yield from encoders(request, device, of_an_operand=False)
    yield accepting_e5m2(request, 2, 3)
    yield from divisions(request)
    yield from scale_faults(plain, 5)
    for name, change in _OF_BOTH_SCALES.items():
        yield Mutant("scale", name, partial(with_scales, change))
    yield from slot_faults(plain, 4)
    for name, (merge, needs) in _OF_WRITES.items():
        yield Mutant("indexing", name, plain.changing({"put": partial(merged, merge)}), needs)
