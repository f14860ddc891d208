"""The faults of the KV read that are not derived from its formula: those of paging, and of rare inputs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.formula_attention import Attention, online
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Mutant, Step, misreading
from kernelproof.kernels._mutants.needs import Needs, in_band


def _reading(extent: Step) -> Attention:
    """Gives attention that reads only as many positions of a request as `extent` makes of its length."""
    return Attention(visible=lambda at, last: (at <= last) & (at < extent(len(at))))


_OF_POSITIONS = {
    "the last position is lost for lengths 241 to 255": (
        _reading(lambda n: n - (241 <= n <= 255)),
        in_band("lengths", 241, 255),
    ),
    "a last split of up to 4 positions past 512 is lost": (
        _reading(lambda n: 512 if 513 <= n <= 516 else n),
        in_band("lengths", 513, 516),
    ),
    "the mask is one short for 505 to 511 queries": (
        Attention(visible=lambda at, last: at <= (last - int(505 <= len(last) <= 511)).clamp(min=0)),
        in_band("queries", 505, 511),
    ),
    "only 4096 positions are read": (_reading(lambda n: 4096), in_band("lengths", 4097)),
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


def accepting_e5m2(request: CatalogueRequest, *caches: int) -> Mutant:
    """Gives a kernel that takes the caches at these positions to be of its own format."""

    def kernel(*operands: Any) -> Any:
        return request.plain(*(x.view(request.fp8) if i in caches else x for i, x in enumerate(operands)))

    return Mutant("format", "accepts an E5M2 cache", kernel, lambda shape: "e5m2" in shape["refuses"])


def paged_attention_faults(plain: Any, caches: dict[str, str]) -> Iterator[Mutant]:
    """Yields the faults of a kernel that takes q, these caches with V's last, and then the requests.

    `caches` has the words for each by its operand's name.
    """
    at = 1 + len(caches)

    def with_whole_blocks(*operands: Any) -> Any:
        result, (cache, table, lengths, starts) = plain(*operands), operands[at - 1 : at + 3]
        last = table.gather(1, (lengths[:, None].long() - 1) // cache.shape[1])[:, 0]
        values = torch.stack([cache[block] for block in last.tolist()])[..., : result.shape[2]]
        zeros = 0 * values.float().sum(1).view(len(last), -1, result.shape[2])
        group = result.shape[1] // zeros.shape[1]
        return result + zeros.repeat_interleave(starts.diff(), 0).repeat_interleave(group, 1).to(result.dtype)

    for name, (attention, needs) in _OF_POSITIONS.items():
        yield Mutant("indexing", name, plain.changing({"attention": attention}), needs)
    for name, (change, needs) in _OF_TABLES.items():
        yield Mutant("indexing", name, misreading(plain, at, change), needs)
    yield Mutant(
        "nonlinear",
        "0 × NaN from the unused slots of the last block",
        with_whole_blocks,
        lambda shape: any(length % shape["block_size"] for length in shape["lengths"]),
    )
    finite_start = plain.changing({"attention": Attention(mix=partial(online, start=-1e30))})
    yield Mutant("nonlinear", "the running maximum starts at a large finite number", finite_start)
    finite_mask = plain.changing({"attention": Attention(masked=-1e9)})
    yield Mutant("nonlinear", "the mask is a finite number", finite_mask, in_band("queries", 2))
    for words, changed in {
        **{f"{its} is read": {("operand", name): _without_nan} for name, its in caches.items()},
        "the result is stored": {"attention": Attention(store=lambda y, dtype: y.nan_to_num())},
    }.items():
        name = f"a NaN in {words} as zero"
        yield Mutant("format", name, plain.changing(changed), lambda shape: shape["propagates_nan"])


def _without_nan(step: Any, x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num()


def reads(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    yield accepting_e5m2(request, 1, 2)
    yield from paged_attention_faults(request.plain, {"k_cache": "K", "v_cache": "V"})
