"""The KV read."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kernelproof.kernels._mutants.codec import Decoder, decoder_faults, reading
from kernelproof.kernels._mutants.variant import (
    Change,
    Step,
    Variant,
    exp_by_exp2,
    fp8_dtype,
    refuse_e5m2,
    same,
    through,
    truncated,
    ulps,
    variants,
)
from kernelproof.kernels._registry import Request

_bf16, _f16 = through(torch.bfloat16), through(torch.half)


def _as_q(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype).float()


def _online(
    logits: torch.Tensor,
    v: torch.Tensor,
    dtype: torch.dtype,
    *,
    block: int = 16,
    exp: Step = torch.exp,
    weights: Step = same,
    carry: Step = same,
    start: float = -torch.inf,
    rescales_total: bool = True,
) -> torch.Tensor:
    peak = torch.full_like(logits[..., :1], start)
    total, mixed = torch.zeros_like(peak), torch.zeros_like(peak)
    for part, values in zip(logits.split(block, -1), v.split(block, 1), strict=True):
        higher = torch.maximum(peak, part.amax(-1, keepdim=True))
        shrink, p = torch.where(higher > peak, exp(peak - higher), 1.0), exp(part - higher)
        total = total * (shrink if rescales_total else 1) + p.sum(-1, keepdim=True)
        mixed, peak = carry(mixed * shrink + weights(p, dtype) @ values), higher
    return mixed / total


def _in_splits(
    logits: torch.Tensor, v: torch.Tensor, dtype: torch.dtype, *, weights: Step = same, part: Step = same
) -> torch.Tensor:
    pieces = logits.chunk(3, -1)
    peaks = torch.stack([piece.amax(-1, keepdim=True) for piece in pieces])
    ps = [
        (piece - peak).exp().where(peak != -torch.inf, 0) for piece, peak in zip(pieces, peaks, strict=True)
    ]
    totals = torch.stack([p.sum(-1, keepdim=True) for p in ps])
    means = [
        weights(p / t.clamp(min=1), dtype) @ each
        for p, t, each in zip(ps, totals, v.chunk(3, 1), strict=True)
    ]
    shares = totals * (peaks - peaks.amax(0)).exp()
    return (part(torch.stack(means)) * shares).sum(0) / shares.sum(0)


@dataclass(frozen=True)
class _Read:
    check: Step = refuse_e5m2
    scales: Step = lambda softmax, k, v: (softmax, k, v)
    extent: Step = same  # how many positions are read, from the length and the block size
    blocks: Step = lambda row, pages: row[pages]
    kv_head: Step = lambda head, heads, kv_heads: head // (heads // kv_heads)
    decode: Step = Decoder()
    dequantized: Step = same
    read: Step = lambda k, v: (k, v)
    logits: Step = lambda q, k, scale, dtype: q @ k.mT * scale
    visible: Step = lambda position, last, queries: position <= last
    masked: float = -torch.inf
    mix: Step = lambda logits, v, dtype: logits.softmax(-1) @ v
    store: Step = same

    def __call__(
        self,
        q: torch.Tensor,
        k_cache: torch.Tensor,
        v_cache: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        query_start: torch.Tensor,
        *scales: float,
    ) -> torch.Tensor:
        self.check(k_cache)
        count = partial(torch.arange, device=q.device)
        softmax_scale, k_scale, v_scale = self.scales(*torch.tensor(scales, device=q.device))
        block_size, heads = k_cache.shape[1], self.kv_head(count(q.shape[1]), q.shape[1], k_cache.shape[2])
        results = []
        for row, length, new in zip(
            block_table, seq_lens.tolist(), q.split(query_start.diff().tolist()), strict=True
        ):
            position = count(self.extent(length, block_size))
            where = self.blocks(row.long(), position // block_size), position % block_size
            k, v = (
                self.dequantized(
                    self.decode(cache.view(torch.uint8)[where].view(cache.dtype)) * scale, q.dtype
                )
                for cache, scale in ((k_cache, k_scale), (v_cache, v_scale))
            )
            k, v = self.read(k, v)
            logits = self.logits(
                new.float().transpose(0, 1), k.transpose(0, 1)[heads], softmax_scale, q.dtype
            )
            visible = self.visible(position, length - len(new) + count(len(new))[:, None], len(new))
            mixed = self.mix(logits.where(visible, self.masked), v.transpose(0, 1)[heads], q.dtype)
            results.append(mixed.transpose(0, 1))
        return self.store(torch.cat(results).float(), q.dtype).to(q.dtype)


def _sound() -> list[Change]:
    def wide(logits: torch.Tensor, v: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return logits.double().softmax(-1) @ v.double()

    def rounded_both_ways(logits: torch.Tensor, v: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        p = _as_q((logits - logits.amax(-1, keepdim=True)).exp(), dtype)
        return ulps(p @ v / p.sum(-1, keepdim=True), 3)

    return [
        Change("sound", "in float64", logits=lambda q, k, s, dtype: q.double() @ k.double().mT * s, mix=wide),
        Change("sound", "scales q first", logits=lambda q, k, s, dtype: (q * s) @ k.mT),
        Change("sound", "online, by exp2", mix=partial(_online, block=4, exp=exp_by_exp2)),
        Change("sound", "online, with exp 3 ulps high", mix=partial(_online, exp=lambda x: ulps(x.exp(), 3))),
        Change("sound", "in splits", mix=_in_splits),
        Change(
            "sound",
            "rounds K, V and the online weights",
            dequantized=_as_q,
            mix=partial(_online, weights=_as_q),
        ),
        Change("sound", "rounds the normalized weights of splits", mix=partial(_in_splits, weights=_as_q)),
        Change("sound", "rounds the weights, and sums those", dequantized=_as_q, mix=rounded_both_ways),
    ]


def _indexing() -> list[Change]:
    def prefill(shape: dict[str, Any]) -> bool:
        return max(shape.get("queries", [1])) > 1

    def longer(than: int) -> Step:
        return lambda shape: max(shape["lengths"]) > than

    def in_band(key: str, first: int, last: int) -> Step:
        return lambda shape: any(first <= size <= last for size in shape.get(key, []))

    return [
        Change(
            "indexing",
            "the last position is lost for lengths 241 to 255",
            in_band("lengths", 241, 255),
            extent=lambda n, size: n - (241 <= n <= 255),
        ),
        Change(
            "indexing",
            "a last split of up to 4 positions past 512 is lost",
            in_band("lengths", 513, 516),
            extent=lambda n, size: 512 if 513 <= n <= 516 else n,
        ),
        Change(
            "indexing",
            "the mask is one short for 505 to 511 queries",
            in_band("queries", 505, 511),
            visible=lambda at, last, new: at <= (last - int(505 <= new <= 511)).clamp(min=0),
        ),
        Change("indexing", "no causal mask", prefill, visible=lambda at, last, new: at <= last.max()),
        Change(
            "indexing", "a query sees the next token", prefill, visible=lambda at, last, new: at <= last + 1
        ),
        Change(
            "indexing",
            "a query misses its own token",
            longer(1),
            visible=lambda at, last, new: at < last.clamp(min=1),
        ),
        Change(
            "indexing",
            "the mask ignores the cached tokens",
            lambda shape: shape["lengths"] != shape.get("queries") and longer(1)(shape),
            visible=lambda at, last, new: at <= last - last.min(),
        ),
        Change(
            "indexing",
            "position 255 is dropped",
            longer(256),
            visible=lambda at, last, new: (at <= last) & (at != 255),
        ),
        Change("indexing", "only 4096 positions are read", longer(4096), extent=lambda n, size: min(n, 4096)),
        Change(
            "indexing",
            "heads take KV heads in turn",
            lambda shape: 1 < shape["kv_heads"] < shape["heads"],
            kv_head=lambda head, heads, kv_heads: head % kv_heads,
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
    ]


def reads(request: Request, device: str) -> Iterator[Variant]:
    def dtype_is(name: str) -> Step:
        return lambda shape: shape["dtype"] == name and max(shape["lengths"]) > 2

    def long(shape: dict[str, Any]) -> bool:
        return max(shape["lengths"]) > 32

    def prefill(shape: dict[str, Any]) -> bool:
        return max(shape.get("queries", [1])) > 1

    def poisoned(shape: dict[str, Any]) -> bool:
        return shape["propagates_nan"]

    def logits_of(change: Step) -> Step:
        return lambda q, k, s, dtype: change(q @ k.mT * s)

    f32, bf16, tf32 = dtype_is("f32"), dtype_is("bf16"), partial(truncated, dropped_bits=13)
    changes = [
        *_sound(),
        *_indexing(),
        *reading(decoder_faults(fp8_dtype(request))),
        Change("format", "accepts an E5M2 cache", lambda shape: "e5m2" in shape["refuses"], check=same),
        Change("format", "a NaN in K is read as zero", poisoned, read=lambda k, v: (k.nan_to_num(), v)),
        Change("format", "a NaN in V is read as zero", poisoned, read=lambda k, v: (k, v.nan_to_num())),
        Change(
            "format", "a NaN in the result is stored as zero", poisoned, store=lambda y, d: y.nan_to_num()
        ),
        Change("scale", "K's scale is dropped", scales=lambda s, k, v: (s, 1, v)),
        Change("scale", "V's scale is dropped", scales=lambda s, k, v: (s, k, 1)),
        Change("scale", "K and V scales are swapped", scales=lambda s, k, v: (s, v, k)),
        Change("scale", "K's scale is held in bf16", scales=lambda s, k, v: (s, _bf16(k), v)),
        Change("scale", "V's scale is held in bf16", scales=lambda s, k, v: (s, k, _bf16(v))),
        Change("scale", "the softmax scale is held in f16", scales=lambda s, k, v: (_f16(s), k, v)),
        Change(
            "scale",
            "the softmax scale is fixed at 1/√D",
            logits=lambda q, k, s, d: q @ k.mT * q.shape[2] ** -0.5,
        ),
        Change("precision", "K or V passes through f16", dequantized=_f16),
        Change("precision", "K or V is rounded to bf16 for an f32 q", f32, dequantized=_bf16),
        Change(
            "precision",
            "logits are computed in TF32",
            f32,
            logits=lambda q, k, s, d: tf32(q) @ tf32(k).mT * s,
        ),
        Change("precision", "the scaled q is rounded to bf16", logits=lambda q, k, s, d: _bf16(q * s) @ k.mT),
        Change("precision", "logits are rounded to bf16", logits=logits_of(_bf16)),
        Change("precision", "logits are rounded to f16", logits=logits_of(_f16)),
        Change(
            "precision", "weights are rounded to f16 for an f32 q", f32, mix=partial(_online, weights=_f16)
        ),
        Change(
            "precision",
            "weights are rounded to E4M3",
            mix=partial(_online, weights=through(torch.float8_e4m3fn)),
        ),
        Change("precision", "accumulates in bf16", long, mix=partial(_online, carry=_bf16)),
        Change(
            "precision", "the splits' results are rounded to bf16", f32, mix=partial(_in_splits, part=_bf16)
        ),
        Change(
            "precision",
            "store truncates instead of rounding",
            bf16,
            store=lambda y, dtype: truncated(y) if dtype == torch.bfloat16 else y,
        ),
        Change(
            "nonlinear",
            "softmax has no maximum",
            mix=lambda x, v, d: x.exp() @ v / x.exp().sum(-1, keepdim=True),
        ),
        Change("nonlinear", "the running maximum starts at 0", mix=partial(_online, start=0.0)),
        Change(
            "nonlinear",
            "the running maximum starts at a large finite number",
            mix=partial(_online, start=-1e30),
        ),
        Change(
            "nonlinear", "the running total is not rescaled", long, mix=partial(_online, rescales_total=False)
        ),
        Change("nonlinear", "the mask is a finite number", prefill, masked=-1e9),
        Change("nonlinear", "logits are clamped to ±80", logits=logits_of(lambda x: x.clamp(-80, 80))),
    ]
    return variants(_Read(), changes)
