"""The faults of latent attention and of its cache write that are not derived from their formulas."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.codec import encoders
from kernelproof.kernels._mutants.floats import via_bf16, via_f16
from kernelproof.kernels._mutants.formula_attention import Attention
from kernelproof.kernels._mutants.formula_indices import merged
from kernelproof.kernels._mutants.formula_steps import compute
from kernelproof.kernels._mutants.kv_read import accepting_e5m2, paged_attention_faults
from kernelproof.kernels._mutants.kv_store import divisions, scale_faults, slot_faults, up_to
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Kind, Mutant, Step
from kernelproof.kernels._mutants.needs import Needs, in_band, more_than
from kernelproof.kernels._mutants.splits import in_splits
from kernelproof.kernels._validate import ROPE


def _in_two_products(join: Step) -> Attention:
    """Gives attention whose logits `join` makes of the latent product, the rotary one and the scale."""

    def logits(q: torch.Tensor, k: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        latent, rotary = (q[..., part] @ k[..., part].mT for part in (slice(-ROPE), slice(-ROPE, None)))
        return join(latent, rotary, scale)

    return Attention(logits=logits)


def _rotary(change: Step, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x[..., :-ROPE], change(x[..., -ROPE:])], -1)


def _with_keys(change: Step) -> Step:
    """Gives attention over what `change` makes of the keys and the cache's scale."""
    return lambda step, q, k, v, *scales: compute(step, q, change(k, scales[1]), v, *scales)


def _values_from_the_end(step: Any, q: torch.Tensor, k: torch.Tensor, v: Any, *scales: Any) -> torch.Tensor:
    return compute(step, q, k, k[..., ROPE:], *scales)


def _scaling_last(step: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *scales: Any) -> torch.Tensor:
    mixed = Attention(mix=lambda logits, v, dtype: via_bf16(logits.softmax(-1)) @ v * scales[2])
    return mixed(step, q, k, v, scales[0] * scales[1], 1, 1)


def _with_heads(change: Step) -> Step:
    """Gives attention whose heads read the queries of those that `change` makes of their numbers."""
    return lambda step, q, *rest: compute(step, q[:, change(torch.arange(q.shape[1]))], *rest)


_OF_ATTENTION: dict[Kind, dict[str, Step]] = {
    "sound": {
        "sums the latent and the rotary products apart": _in_two_products(lambda c, r, s: c * s + r * s)
    },
    "indexing": {
        "the rotary product is left out": _in_two_products(lambda c, r, s: c * s),
        "the values are the last channels of a row": _values_from_the_end,
        "the halves of the rotary key are swapped": _with_keys(
            lambda k, _: _rotary(lambda x: x.roll(ROPE // 2, -1), k)
        ),
    },
    "scale": {"the softmax scale misses the rotary product": _in_two_products(lambda c, r, s: c * s + r)},
    "precision": {
        "the rotary product is rounded to bf16": _in_two_products(lambda c, r, s: (c + via_bf16(r)) * s)
    },
}
_OF_HEADS: dict[str, tuple[Step, Needs]] = {
    "heads past 64 take the queries of earlier ones": (lambda h: h % 64, more_than(heads=64)),
    "a ragged last tile of heads repeats a query": (
        lambda h: h.clamp(max=len(h) // 16 * 16),
        lambda shape: shape["heads"] % 16 > 1,
    ),
}


def decodes(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    plain = request.plain

    def attending(step: Step) -> Any:
        return plain.changing({"attention": step})

    yield from paged_attention_faults(plain, {"kv_cache": "the cache"})
    yield from in_splits(plain)
    for kind, ways in _OF_ATTENTION.items():
        yield from (Mutant(kind, name, attending(step)) for name, step in ways.items())
    for name, (change, needs) in _OF_HEADS.items():
        yield Mutant("indexing", name, attending(_with_heads(change)), needs)
    most = Attention(visible=lambda at, last: at <= last.clamp(max=last.min() + 3))
    yield Mutant("indexing", "the mask is made for four queries", attending(most), in_band("queries", 5))
    if request.operation == "mla_decode":
        yield Mutant("precision", "the cache passes through f16", attending(Attention(dequantized=via_f16)))
        return
    unscaled = _with_keys(lambda k, scale: _rotary(lambda x: x / scale, k))
    yield Mutant("scale", "the cache's scale misses the rotary key", attending(unscaled))
    yield Mutant("sound", "applies the cache's scale to the logits and the result", attending(_scaling_last))
    yield accepting_e5m2(request, 1)


# Each takes the old rows and the new.
_OF_WRITES: dict[str, Step] = {
    "the rotary channels are not stored": partial(up_to, -ROPE),
    "the rotary channels come first": lambda old, new: new.roll(ROPE, -1),
    "only half of the rotary channels are stored": partial(up_to, -ROPE // 2),
    "a row of zeros is not stored": lambda old, new: new.where(new.any(-1, True), old),
}


def _stores(request: CatalogueRequest) -> Iterator[Mutant]:
    yield from slot_faults(request.plain, 3)
    for name, merge in _OF_WRITES.items():
        yield Mutant("indexing", name, request.plain.changing({"put": partial(merged, merge)}))


def mla_store(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    yield from _stores(request)
    for name, change in {"passes through f16": via_f16, "turns NaN into zero": torch.nan_to_num}.items():
        rounding = {"round": lambda step, x, change=change: compute(step, change(x))}
        yield Mutant("format", f"the copy {name}", request.plain.changing(rounding))


def mla_store_fp8(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    def rotary_unscaled(kv_c: torch.Tensor, k_pe: torch.Tensor, *rest: Any) -> None:
        request.plain(kv_c, k_pe * rest[-1], *rest)

    yield from _stores(request)
    yield from encoders(request, device, of_an_operand=False)
    yield accepting_e5m2(request, 2)
    yield from divisions(request)
    yield Mutant("scale", "the rotary channels are not scaled", rotary_unscaled)
    yield from scale_faults(request.plain, 4)
