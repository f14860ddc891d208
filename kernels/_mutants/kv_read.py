"""The faults of the KV read that are not derived from its formula: those of paging, and of rare inputs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.formula_attention import Attention, online
from kernelproof.kernels._mutants.variant import CatalogueRequest, Needs, Step, Variant, fp8_dtype


def _in_band(key: str, first: int, last: int) -> Needs:
    return lambda shape: any(first <= size <= last for size in shape.get(key, []))


def _reading(extent: Step) -> Attention:
    """Reads only so many positions of a request, given its length."""
    return Attention(visible=lambda at, last: (at <= last) & (at < extent(len(at))))


_OF_POSITIONS = {
    "the last position is lost for lengths 241 to 255": (
        _reading(lambda n: n - (241 <= n <= 255)),
        _in_band("lengths", 241, 255),
    ),
    "a last split of up to 4 positions past 512 is lost": (
        _reading(lambda n: 512 if 513 <= n <= 516 else n),
        _in_band("lengths", 513, 516),
    ),
    "the mask is one short for 505 to 511 queries": (
        Attention(visible=lambda at, last: at <= (last - int(505 <= len(last) <= 511)).clamp(min=0)),
        _in_band("queries", 505, 511),
    ),
    "only 4096 positions are read": (_reading(lambda n: 4096), _in_band("lengths", 4097, 1 << 20)),
}
_OF_TABLES: dict[str, tuple[Step, Needs]] = {
    "a request's blocks are taken to be adjacent": (
        lambda t: torch.minimum(t[:, :1] + torch.arange(t.shape[1], device=t.device), t.amax(1, True)),
        lambda shape: max(shape["lengths"]) > shape["block_size"],
    ),
    "block numbers are held in 15 bits": (
        lambda t: t & 0x7FFF,
        lambda shape: shape.get("blocks", 0) > 1 << 15,
    ),
}


def accepting_e5m2(request: CatalogueRequest, first: int) -> Variant:
    """Gives a kernel that takes its two caches, from this position on, to be of its own format."""

    def kernel(*operands: Any) -> Any:
        caches = (each.view(fp8_dtype(request)) for each in operands[first : first + 2])
        return request.plain(*operands[:first], *caches, *operands[first + 2 :])

    return Variant("format", "accepts an E5M2 cache", kernel, lambda shape: "e5m2" in shape["refuses"])


def reads(request: CatalogueRequest, device: str) -> Iterator[Variant]:
    plain = request.plain

    def with_table(change: Step, *operands: Any) -> Any:
        return plain(*operands[:3], change(operands[3]), *operands[4:])

    def with_whole_blocks(*operands: Any) -> Any:
        q, _, v_cache, table, lengths, starts = operands[:6]
        last = table.gather(1, (lengths[:, None].long() - 1) // v_cache.shape[1])[:, 0]
        zeros = 0 * v_cache.view(torch.uint8)[last].view(v_cache.dtype).float().sum(1)
        zeros = zeros.repeat_interleave(starts.diff(), 0).repeat_interleave(q.shape[1] // zeros.shape[1], 1)
        return plain(*operands) + zeros.to(q.dtype)

    yield accepting_e5m2(request, 1)
    for name, (attention, needs) in _OF_POSITIONS.items():
        yield Variant("indexing", name, plain.changing({"attention": attention}), needs)
    for name, (change, needs) in _OF_TABLES.items():
        yield Variant("indexing", name, partial(with_table, change), needs)
    yield Variant(
        "nonlinear",
        "0 × NaN from the unused slots of the last block",
        with_whole_blocks,
        lambda shape: any(length % shape["block_size"] for length in shape["lengths"]),
    )
    finite_start = plain.changing({"attention": Attention(mix=partial(online, start=-1e30))})
    yield Variant("nonlinear", "the running maximum starts at a large finite number", finite_start)
    finite_mask = plain.changing({"attention": Attention(masked=-1e9)})
    yield Variant("nonlinear", "the mask is a finite number", finite_mask, _in_band("queries", 2, 1 << 20))
    for words, changed in {
        "K is read": {("operand", "k_cache"): lambda step, x: x.nan_to_num()},
        "V is read": {("operand", "v_cache"): lambda step, x: x.nan_to_num()},
        "the result is stored": {"attention": Attention(store=lambda y, dtype: y.nan_to_num())},
    }.items():
        name = f"a NaN in {words} as zero"
        yield Variant("format", name, plain.changing(changed), lambda shape: shape["propagates_nan"])
