"""The attention step of a formula in torch, done soundly or not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import frexp, log
from typing import Any

import numpy as np
import torch

from kernelproof.kernels._mutants.floats import exp_by_exp2, through, truncated, ulps, via_bf16, via_f16
from kernelproof.kernels._mutants.mutant import Fault, Kind, Step, same

_e4m3 = through(torch.float8_e4m3fnuz)  # whose subnormals reach lower, so that it is sound in both formats


def _as_q(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to(dtype).float()


def online(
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
    carry_total: Step = same,
    lag: float = 0,  # by how much a logit must pass the running maximum to raise it
) -> torch.Tensor:
    """Mixes the values by an online softmax, with a running maximum over blocks of keys."""
    peak = torch.full_like(logits[..., :1], start)
    total, mixed = torch.zeros_like(peak), torch.zeros_like(peak)
    for part, values in zip(logits.split(block, -1), v.split(block, 1), strict=True):
        higher = torch.maximum(peak, part.amax(-1, keepdim=True))
        higher = higher.where((higher - peak > lag) | higher.isnan(), peak)
        shrink = torch.where(higher > peak, exp(peak - higher), 1.0)
        p = exp(part - higher).where(higher != -torch.inf, 0)
        total = carry_total(total * (shrink if rescales_total else 1) + p.sum(-1, keepdim=True))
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
class Attention:
    """Attention as a record of steps. Their `dtype` is the narrowest that may hold K, V and the weights."""

    scales: Step = lambda softmax, k, v: (softmax, k, v)
    kv_head: Step = lambda head, heads, kv_heads: head // (heads // kv_heads)
    dequantized: Step = same
    logits: Step = lambda q, k, scale, dtype: q @ k.mT * scale
    visible: Step = lambda position, last: position <= last
    in_window: Step = lambda position, first: position >= first
    masked: float = -torch.inf
    sinks: Step = same  # takes them and the softmax scale. Each becomes the logit of a last key of no value
    mix: Step = lambda logits, v, dtype: logits.softmax(-1) @ v
    store: Step = same  # takes the result and its dtype

    def __call__(self, step: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *scales: Any) -> Any:
        detail, results = step.detail, q.new_zeros(step.shape)
        half, dtype = detail.freedoms.half, getattr(torch, step.dtype.name)
        held = torch.float32 if half is None else getattr(torch, half.name)
        count = partial(torch.arange, device=q.device)
        softmax_scale, k_scale, v_scale = self.scales(*scales[:3])
        heads = self.kv_head(count(q.shape[1]), q.shape[1], k.shape[1]) if k.shape[1] > 1 else slice(None)
        for tokens in _requests(detail):
            keys = slice(detail.first[tokens].min(), detail.stop[tokens].max())
            first, last = (
                torch.tensor(each[tokens, None] - keys.start, device=q.device)
                for each in (detail.first, detail.stop - 1)
            )
            mask = True if detail.mask is None else torch.tensor(detail.mask[tokens, keys], device=q.device)
            if keys.start >= keys.stop:
                continue
            positions = count(keys.stop - keys.start)
            visible = self.visible(positions, last) & self.in_window(positions, first) & mask
            own_k, own_v = (
                self.dequantized(x[keys] * scale, held).transpose(0, 1)[heads]
                for x, scale in ((k, k_scale), (v, v_scale))
            )
            logits = self.logits(q[tokens].transpose(0, 1), own_k, softmax_scale, held)
            logits = logits.where(visible, self.masked)
            if scales[3:]:
                sinks = self.sinks(scales[3], softmax_scale)[:, None, None].expand(-1, len(tokens), 1)
                logits, own_v = torch.cat([logits, sinks], -1), torch.nn.functional.pad(own_v, (0, 0, 0, 1))
            results[tokens] = self.mix(logits, own_v, held).transpose(0, 1).float()
        return self.store(results, dtype).to(dtype).float()


def _requests(detail: Any) -> list[np.ndarray]:
    """Gives each run of queries whose keys overlap."""
    apart = (detail.first[1:] >= detail.stop[:-1]) | (detail.stop[1:] <= detail.first[:-1])
    return np.split(np.arange(len(detail.first)), np.flatnonzero(apart) + 1)


def _rounded_both_ways(logits: torch.Tensor, v: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    p = _as_q((logits - logits.amax(-1, keepdim=True)).exp(), dtype)
    return ulps(p @ v / p.sum(-1, keepdim=True), 3)


SOUND = {
    "attends in float64": Attention(
        logits=lambda q, k, s, dtype: q.double() @ k.double().mT * s,
        mix=lambda logits, v, dtype: logits.softmax(-1) @ v.double(),
    ),
    "scales q first": Attention(logits=lambda q, k, s, dtype: (q * s) @ k.mT),
    "online, by exp2": Attention(mix=partial(online, block=4, exp=exp_by_exp2)),
    "online, with exp 3 ulps high": Attention(mix=partial(online, exp=lambda x: ulps(x.exp(), 3))),
    "in splits": Attention(mix=_in_splits),
    "rounds K, V and the online weights": Attention(dequantized=_as_q, mix=partial(online, weights=_as_q)),
    "rounds the normalized weights of splits": Attention(mix=partial(_in_splits, weights=_as_q)),
    "rounds the weights, and sums those": Attention(dequantized=_as_q, mix=_rounded_both_ways),
}


def _cut(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _as_q(truncated(x, 16 if dtype == torch.bfloat16 else 13), dtype)


def _scaling_queries(factor: float) -> Attention:
    return Attention(
        logits=lambda q, k, s, dtype: _as_q(q * (s * factor), dtype) @ k.mT / factor,
        mix=partial(online, block=64, weights=_as_q),
    )


# By the freedom that each takes.
_SOUND_WITH = {
    "truncated_weights": {
        "truncates the weights": Attention(mix=partial(online, block=32, weights=_cut)),
        "rescales lazily": Attention(mix=partial(online, block=32, weights=_as_q, lag=5.5)),
        "rescales lazily, and truncates the weights": Attention(mix=partial(online, weights=_cut, lag=5.5)),
    },
    "scaled_queries": {
        "rounds the scaled q": _scaling_queries(1.0),
        "rounds q, scaled for exp2": _scaling_queries(1 / log(2)),
    },
    "truncated_result": {"truncates its result": Attention(mix=partial(online, weights=_as_q), store=_cut)},
    "rounded_splits": {
        "rounds the results of splits": Attention(
            mix=lambda logits, v, dtype: _in_splits(logits, v, dtype, weights=_as_q, part=through(dtype))
        )
    },
    "cast_weights": {
        "casts the weights to E4M3": Attention(mix=partial(online, block=32, weights=_e4m3)),
        "casts the weights times 240": Attention(
            mix=partial(online, weights=lambda p, _: _e4m3(p * 240) / 240)
        ),
    },
}


def sound(steps: Sequence[Any]) -> dict[str, Attention]:
    """Gives the ways that are sound for every attention among these steps."""
    freedoms, found = [step.detail.freedoms for step in steps if step.op == "attention"], dict(SOUND)
    for name, ways in _SOUND_WITH.items():
        found |= ways if all(getattr(each, name) and each.half is not None for each in freedoms) else {}
    return found


def faults(tape: Any, step: Any) -> Iterator[Fault]:
    """Yields the faults that can change the result of this step."""
    inputs = [tape.steps[each] for each in step.inputs]
    longest = (step.detail.stop - step.detail.first).max()
    families: dict[Kind, Iterator[tuple[str, Attention]]] = {
        "indexing": _of_indexing(step.detail, inputs[0].shape[1], inputs[1].shape[1]),
        "scale": _of_scales(*inputs[3:6]),
        "precision": _of_precision(step, inputs, longest),
        "nonlinear": _of_softmax(longest),
    }
    if longest > 2:
        yield from ((kind, words, fault) for kind, family in families.items() for words, fault in family)


def _of_indexing(detail: Any, heads: int, kv_heads: int) -> Iterator[tuple[str, Attention]]:
    stops = [detail.stop[tokens] - detail.first[tokens].min() for tokens in _requests(detail)]
    yield "misses each query's last key", Attention(visible=lambda at, last: at < last.clamp(min=1))
    if any(each.min() < each.max() for each in stops):
        yield "has no causal mask", Attention(visible=lambda at, last: at <= last.max())
        yield "lets a query see the next key", Attention(visible=lambda at, last: at <= last + 1)
    if any(each.min() > 1 for each in stops):
        yield (
            "ignores the cached keys in its mask",
            Attention(visible=lambda at, last: at <= last - last.min()),
        )
    if any(each.max() > 256 for each in stops):
        yield "drops position 255", Attention(visible=lambda at, last: (at <= last) & (at != 255))
    if any(np.ptp(detail.first[tokens]) for tokens in _requests(detail)):
        yield "has a window one key too long", Attention(in_window=lambda at, first: at >= first - 1)
        yield (
            "has a window one key too short",
            Attention(in_window=lambda at, first: at >= first + (first > 0)),
        )
        yield "gives all queries the first one's window", Attention(in_window=lambda at, first: at >= 0)
    if 1 < kv_heads < heads:
        yield "gives heads their KV heads in turn", Attention(kv_head=lambda head, _, count: head % count)


def is_power_of_two(step: Any) -> bool:
    if str(step.dtype) == "float8_e8m0fnu":
        return True
    return step.op == "constant" and not step.shape and abs(frexp(step.detail)[0]) == 0.5


def _of_scales(scale: Any, k_scale: Any, v_scale: Any) -> Iterator[tuple[str, Attention]]:
    if not is_power_of_two(scale):
        yield "holds the softmax scale in f16", Attention(scales=lambda s, k, v: (via_f16(s), k, v))
    if scale.op != "constant":
        yield "fixes the softmax scale at 1/√D", _with_logits(lambda q, k, s: q @ k.mT * q.shape[2] ** -0.5)
    if k_scale.op != "constant":
        yield "drops K's scale", Attention(scales=lambda s, k, v: (s, 1, v))
        yield "holds K's scale in bf16", Attention(scales=lambda s, k, v: (s, via_bf16(k), v))
    if v_scale.op != "constant":
        yield "drops V's scale", Attention(scales=lambda s, k, v: (s, k, 1))
        yield "holds V's scale in bf16", Attention(scales=lambda s, k, v: (s, k, via_bf16(v)))
    if k_scale.op != "constant" and k_scale is not v_scale:
        yield "swaps the scales of K and V", Attention(scales=lambda s, k, v: (s, v, k))


def _with_logits(logits: Step) -> Attention:
    return Attention(logits=lambda q, k, scale, dtype: logits(q, k, scale))


def _of_precision(step: Any, inputs: list[Any], longest: int) -> Iterator[tuple[str, Attention]]:
    freedoms = step.detail.freedoms
    half, cut_to_tf32 = freedoms.half, partial(truncated, dropped_bits=13)
    is_scaled = any(each.op != "constant" for each in inputs[4:6])
    if is_scaled and half != np.float16:
        yield "passes K or V through f16", Attention(dequantized=via_f16)
    if is_scaled and half is None:
        yield "rounds K or V to bf16 for an f32 q", Attention(dequantized=via_bf16)
    if half is None:
        yield "computes logits in TF32", _with_logits(lambda q, k, s: cut_to_tf32(q) @ cut_to_tf32(k).mT * s)
        yield "rounds the weights to f16 for an f32 q", Attention(mix=partial(online, weights=via_f16))
        yield "rounds the results of splits to bf16", Attention(mix=partial(_in_splits, part=via_bf16))
    if not is_power_of_two(inputs[3]) and not (
        freedoms.scaled_queries and half is not None and half != np.float16
    ):
        yield "rounds the scaled q to bf16", _with_logits(lambda q, k, s: via_bf16(q * s) @ k.mT)
    yield "rounds logits to bf16", _with_logits(lambda q, k, s: via_bf16(q @ k.mT * s))
    yield "rounds logits to f16", _with_logits(lambda q, k, s: via_f16(q @ k.mT * s))
    if not freedoms.cast_weights:
        yield (
            "rounds the weights to E4M3",
            Attention(mix=partial(online, weights=through(torch.float8_e4m3fn))),
        )
    if longest > 32:
        yield "accumulates in bf16", Attention(mix=partial(online, carry=via_bf16))
    if freedoms.truncated_weights and not freedoms.fp8 and longest > 64:
        yield "rounds its total to bf16", Attention(mix=partial(online, block=1 << 20, carry_total=via_bf16))
        yield "sums its total in bf16", Attention(mix=partial(online, block=64, carry_total=via_bf16))
    if step.dtype.name == "bfloat16" and not freedoms.truncated_result:
        cut = Attention(store=lambda y, dtype: truncated(y) if dtype == torch.bfloat16 else y)
        yield "truncates instead of rounding", cut


def _of_softmax(longest: int) -> Iterator[tuple[str, Attention]]:
    yield (
        "takes out no maximum",
        Attention(mix=lambda x, v, dtype: x.exp() @ v / x.exp().sum(-1, keepdim=True)),
    )
    yield "starts its running maximum at 0", Attention(mix=partial(online, start=0.0))
    yield "clamps logits to ±80", _with_logits(lambda q, k, s: (q @ k.mT * s).clamp(-80, 80))
    if longest > 32:
        yield "does not rescale its running total", Attention(mix=partial(online, rescales_total=False))
