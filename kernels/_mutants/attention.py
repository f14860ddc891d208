"""The faults and sound ways of `attention` that are not derived: those of sinks, windows and tiles."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from kernelproof.kernels._mutants.floats import via_f16
from kernelproof.kernels._mutants.formula_attention import Attention, online
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Mutant, Step
from kernelproof.kernels._mutants.needs import Needs

_LOG2_E = 1 / math.log(2)


def _has_sinks(shape: dict[str, Any]) -> bool:
    return bool(shape.get("sinks"))


def _slides(shape: dict[str, Any]) -> bool:
    """Says whether the window moves by a whole tile within some request."""
    counts = zip(shape.get("queries", []), shape["lengths"], strict=False)
    return any(min(queries, length - shape.get("window", length)) > 64 for queries, length in counts)


def _masks(shape: dict[str, Any]) -> bool:
    return shape.get("causal", True) and max(shape.get("queries", [1])) > 1


def _sinks_last(total: Step) -> Attention:
    """Adds the sink after all keys. `total` takes the total of the keys, their maximum and the sink."""

    def mix(logits: torch.Tensor, v: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        peak = logits[..., :-1].amax(-1, keepdim=True)
        weights = (logits[..., :-1] - peak).exp()
        return weights @ v[:, :-1] / total(weights.sum(-1, keepdim=True), peak, logits[..., -1:])

    return Attention(mix=mix)


def _unguarded(logits: torch.Tensor, v: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Gives NaN, from -∞ minus -∞, where the first tile is all masked."""
    return online(logits, v, dtype).where(logits[..., :64].amax(-1, keepdim=True) > -torch.inf, torch.nan)


def _zero_for_masked(logits: torch.Tensor, v: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Starts the running maximum at 0 where the first tile is all masked."""
    is_masked = logits[..., :64].amax(-1, keepdim=True) == -torch.inf
    return online(logits, v, dtype, start=0.0).where(is_masked, online(logits, v, dtype))


def _with_padding(logits: torch.Tensor, v: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Counts the zeros that fill a last tile as one more key."""
    return torch.nn.functional.pad(logits, (0, 1)).softmax(-1)[..., :-1] @ v


_OF_SINKS = {
    "the sinks are ignored": Attention(sinks=lambda x, scale: x - torch.inf),
    "a sink is multiplied by the softmax scale": Attention(sinks=lambda x, scale: x * scale),
    "a sink is taken as a power of 2": Attention(sinks=lambda x, scale: x / _LOG2_E),
    "a sink is multiplied by log2(e) under exp": Attention(sinks=lambda x, scale: x * _LOG2_E),
    "a head takes its neighbour's sink": Attention(sinks=lambda x, scale: x.roll(1)),
    "a sink is counted in each of two splits": Attention(sinks=lambda x, scale: x + math.log(2)),
    "a sink of zero is taken for none": Attention(sinks=lambda x, scale: x.where(x != 0, -torch.inf)),
    "the sinks are held in f16": Attention(sinks=via_f16),
    "a sink is added without the maximum": _sinks_last(lambda total, peak, sink: total + sink.exp()),
    "a sink's exponential overflows before the maximum is taken out": _sinks_last(
        lambda total, peak, sink: total + sink.exp() * (-peak).exp()
    ),
    "the maximum starts at -5e4, and a query with no weight gives zeros": Attention(
        mix=lambda logits, v, dtype: online(logits, v, dtype, start=-5e4).nan_to_num(0)
    ),
}
_OF_WINDOWS = {
    "the window starts at the edge of a tile": Attention(in_window=lambda at, first: at >= first & -16),
    "a window that starts on a tile's last key loses it": Attention(
        in_window=lambda at, first: at >= first + (first % 64 == 63)
    ),
    "a window that starts on a tile's second key has one more": Attention(
        in_window=lambda at, first: at >= first - (first % 64 == 1).long()
    ),
    "a first tile that is all masked gives NaN": Attention(mix=_unguarded),
    "a first tile that is all masked raises the maximum to 0": Attention(mix=_zero_for_masked),
}
_OF_MASKS = {
    "a query on a tile's first key does not see itself": Attention(
        visible=lambda at, last: at <= last - ((last % 64 == 0) & (last > 0)).long()
    ),
    "the mask is -5e4": Attention(masked=-5e4),
}


def _spilling(attention: Attention, step: Any, *inputs: torch.Tensor) -> torch.Tensor:
    """Lets the last query of the first request see the next key, which is the second request's."""
    first, stop = step.detail.first, step.detail.stop.copy()
    stop[np.flatnonzero(first[1:] >= stop[:-1])[:1]] += 1
    return attention(replace(step, detail=replace(step.detail, stop=stop)), *inputs)


def attention(request: CatalogueRequest, device: str) -> Iterator[Mutant]:
    def kernel(changed: Step) -> Any:
        return request.plain.changing({"attention": changed})

    families: list[tuple[Any, dict[str, Attention], Needs]] = [
        ("nonlinear", _OF_SINKS, _has_sinks),
        ("indexing", _OF_WINDOWS, _slides),
        ("indexing", _OF_MASKS, _masks),
    ]
    for kind, family, needs in families:
        yield from (Mutant(kind, name, kernel(each), needs) for name, each in family.items())
    yield Mutant("indexing", "the padding of a tile is not masked", kernel(Attention(mix=_with_padding)))
    yield Mutant(
        "indexing",
        "a query sees a key of the next request",
        kernel(partial(_spilling, Attention())),
        lambda shape: len(shape["lengths"]) > 1,
    )
    yield Mutant("sound", "the mask is -1e30", kernel(Attention(masked=-1e30)))
    last = _sinks_last(lambda total, peak, sink: total + (sink - peak).exp())
    yield Mutant("sound", "adds the sinks last, outside the maximum", kernel(last), _has_sinks)
