"""The faults of the KV read that are not derived from its formula: those of paging, and of rare inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.codec import Decoder, decoder_faults, reading
from kernelproof.kernels._mutants.formula_attention import Attention, online
from kernelproof.kernels._mutants.variant import Change, Step, Variant, fp8_dtype, further, refuse_e5m2, same
from kernelproof.kernels._registry import Request


@dataclass(frozen=True)
class _Read:
    check: Step = refuse_e5m2
    extent: Step = same  # how many positions are read, from the length and the block size
    blocks: Step = lambda row, pages: row[pages]
    decode: Step = Decoder()
    read: Step = lambda k, v: (k, v)
    attention: Attention = Attention()
    store: Step = same

    def __call__(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        query_start: torch.Tensor,
        *numbers: float,
    ) -> torch.Tensor:
        self.check(k_cache)
        count, block_size = partial(torch.arange, device=q.device), k_cache.shape[1]
        scales, results = torch.tensor(numbers, device=q.device), []
        for row, length, new in zip(
            block_table, seq_lens.tolist(), q.split(query_start.diff().tolist()), strict=True
        ):
            position = count(self.extent(length, block_size))
            where = self.blocks(row.long(), position // block_size), position % block_size
            k, v = (
                self.decode(each.view(torch.uint8)[where].view(each.dtype)) for each in (k_cache, v_cache)
            )
            last = length - len(new) + count(len(new))[:, None]
            results.append(self.attention.request(new.float(), *self.read(k, v), scales, q.dtype, last))
        return self.store(torch.cat(results)).to(q.dtype)


def _in_band(key: str, first: int, last: int) -> Step:
    return lambda shape: any(first <= size <= last for size in shape.get(key, []))


def _poisoned(shape: dict[str, Any]) -> bool:
    return shape["propagates_nan"]


_FAULTS = [
    Change(
        "indexing",
        "the last position is lost for lengths 241 to 255",
        _in_band("lengths", 241, 255),
        extent=lambda n, size: n - (241 <= n <= 255),
    ),
    Change(
        "indexing",
        "a last split of up to 4 positions past 512 is lost",
        _in_band("lengths", 513, 516),
        extent=lambda n, size: 512 if 513 <= n <= 516 else n,
    ),
    Change(
        "indexing",
        "the mask is one short for 505 to 511 queries",
        _in_band("queries", 505, 511),
        attention=Attention(
            visible=lambda at, last: at <= (last - int(505 <= len(last) <= 511)).clamp(min=0)
        ),
    ),
    Change(
        "indexing",
        "only 4096 positions are read",
        lambda shape: max(shape["lengths"]) > 4096,
        extent=lambda n, size: min(n, 4096),
    ),
    Change(
        "indexing",
        "a request's blocks are taken to be adjacent",
        lambda shape: max(shape["lengths"]) > shape["block_size"],
        blocks=lambda row, pages: (row[0] + pages).clamp(max=row.max()),
    ),
    Change(
        "indexing",
        "block numbers are held in 15 bits",
        lambda shape: shape.get("blocks", 0) > 1 << 15,
        blocks=lambda row, pages: row[pages] & 0x7FFF,
    ),
    Change(
        "nonlinear",
        "0 × NaN from the unused slots of the last block",
        lambda shape: any(length % shape["block_size"] for length in shape["lengths"]),
        extent=lambda n, size: -(-n // size) * size,
    ),
    Change(
        "nonlinear",
        "the running maximum starts at a large finite number",
        attention=Attention(mix=partial(online, start=-1e30)),
    ),
    Change(
        "nonlinear",
        "the mask is a finite number",
        lambda shape: max(shape.get("queries", [1])) > 1,
        attention=Attention(masked=-1e9),
    ),
    Change("format", "accepts an E5M2 cache", lambda shape: "e5m2" in shape["refuses"], check=same),
    Change("format", "a NaN in K is read as zero", _poisoned, read=lambda k, v: (k.nan_to_num(), v)),
    Change("format", "a NaN in V is read as zero", _poisoned, read=lambda k, v: (k, v.nan_to_num())),
    Change("format", "a NaN in the result is stored as zero", _poisoned, store=torch.nan_to_num),
]


def reads(request: Request, device: str) -> Iterator[Variant]:
    return further(_Read(), [*_FAULTS, *reading(decoder_faults(fp8_dtype(request))[2:])])
