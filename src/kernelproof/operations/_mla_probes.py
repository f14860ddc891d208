"""Probes of MLA decoding. Most are the KV read's, with a draft's keys and values side by side in one row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelproof.oracles._formats import Format
from kernelproof.oracles._mla import ROPE

from . import _attention_drafts as drafts
from ._attention_drafts import AttentionDraft
from ._mla_batch import LatentRequest, MlaDecodeShape, Scales, Storage
from ._operation import Arguments, Numerics, Probe, Rng

# Takes the shape, the format and a generator.
_Fill = Callable[[MlaDecodeShape, Format, Rng], list[LatentRequest]]


def _side_by_side(change: Callable[[AttentionDraft], None]) -> _Fill:
    """Lays a draft's keys and values out in one row, with queries that are zero in the values' channels.

    The keys have the rotary channels, and others at random.
    """

    def fill(shape: MlaDecodeShape, fmt: Format, rng: Rng) -> list[LatentRequest]:
        half, latent = shape.head_size // 2, shape.head_size - ROPE
        of_v, others = np.split(rng.permutation(latent), [half])
        of_k = rng.permutation([*others, *range(latent, shape.head_size)])
        order, requests = np.argsort([*of_k, *of_v]), []
        for length, queries in zip(shape.lengths, shape.query_counts, strict=True):
            k, v = rng.standard_normal((2, length, 1, half), np.float32)
            draft = AttentionDraft(rng.standard_normal((queries, shape.heads, half)), k, v, fmt, rng)
            change(draft)
            q, rows = np.dstack([draft.q, 0 * draft.q]), np.dstack([draft.k, draft.v])[:, 0]
            requests.append(LatentRequest(q.take(order, 2), rows.take(order, 1)))
        return requests

    return fill


def _dense(deviation: float, keep: slice = slice(None)) -> _Fill:
    """Gives logits of this deviation, which come from all the channels in `keep`."""

    def fill(shape: MlaDecodeShape, fmt: Format, rng: Rng) -> list[LatentRequest]:
        size = np.zeros(shape.head_size)
        size[keep] = deviation / np.sqrt(len(size[keep]))
        return [
            LatentRequest(
                rng.standard_normal((queries, shape.heads, shape.head_size)) * size,
                rng.standard_normal((length, shape.head_size), np.float32),
            )
            for length, queries in zip(shape.lengths, shape.query_counts, strict=True)
        ]

    return fill


def _poisoned(channels: slice) -> _Fill:
    """Gives every other request one NaN in these channels, in a row that all of its queries see."""

    def fill(shape: MlaDecodeShape, fmt: Format, rng: Rng) -> list[LatentRequest]:
        requests = _dense(0.5)(shape, fmt, rng)
        for turn, each in enumerate(sorted(requests, key=lambda each: -len(each.rows))[::2]):
            last = len(each.rows) - len(each.q)
            row = each.rows[(rng.integers(last + 1), last, 0)[turn % 3], channels]
            row[rng.integers(len(row))] = np.nan
        return requests

    return fill


def _tiny_weights_in_thirds(draft: AttentionDraft) -> None:
    """Makes the first key exact in bfloat16 under a scale of 2/3, so that a rounded scale shows."""
    drafts.tiny_weights(draft)
    draft.k *= 1.5
    draft.q /= 1.5


def _two_terms(draft: AttentionDraft) -> None:
    """Gives logits near ±140 that differ in one product, so that a logit held in 16 bits shows.

    Even FP8 matrix units add two terms well.
    """
    drafts.uniform(draft)
    draft.k[..., 0] = 8
    draft.q[..., 0] = draft.rng.choice([-17.5, 17.5], draft.q.shape[:2])
    draft.q[..., 1] = draft.rng.uniform(0.5, 1, draft.q.shape[:2])


def _one_key(draft: AttentionDraft) -> None:
    """Gives one key a logit of exactly zero and all the weight, so that only the result is rounded."""
    queries, heads, size = draft.q.shape
    draft.q[...], draft.k[...] = 0, 8
    draft.q[:, np.arange(heads), np.arange(heads) % size] = -100
    draft.k[draft.rng.integers(len(draft.k) - queries + 1, size=size), :, np.arange(size)] = 0
    draft.any_values()


def _build(
    storage: Storage,
    fill: _Fill,
    scales: Scales | None,
    shape: MlaDecodeShape,
    numerics: Numerics,
    rng: Rng,
    unused: float | None = None,
    share_prefix: bool = False,
) -> Arguments:
    scales = scales or Scales(*rng.uniform([0.05, 0.3, 1.0], [0.2, 0.9, 2.0]))
    requests = fill(shape, numerics.fmt, rng)
    return storage.arguments(requests, scales, shape, numerics.fmt, rng, unused, share_prefix)


# A scale that is a power of two leaves nothing to round in the cache, which keeps the envelope narrow.
_TIGHT, _ODD = Scales(0.125, 0.5, 1.21), Scales(0.125, 1.37, 1.21)
# These lie nearly half a step above a value of bfloat16 and of float16.
_OFF_BF16, _OFF_F16 = 0.25094, 0.12506


def ordinary(storage: Storage) -> Probe:
    """Gives the first probe without its NaNs."""
    return Probe("ordinary", partial(_build, storage, _dense(2), None))


def probes(storage: Storage) -> tuple[Probe, ...]:
    def dense(name: str, fill: _Fill, scales: Scales, **keys: Any) -> Probe:
        return Probe(name, partial(_build, storage, fill, scales), **keys)

    def drafted(name: str, change: Callable[[AttentionDraft], None], scales: Scales, **keys: Any) -> Probe:
        return dense(name, _side_by_side(change), scales, **keys)

    raised = partial(_build, storage, _side_by_side(drafts.raised), _TIGHT, share_prefix=True)
    return (
        Probe("nan-in-unused-slots", partial(_build, storage, _dense(2), None, unused=np.nan)),
        drafted("one-position-each", drafts.spotlight, _ODD, everywhere=True),
        drafted("every-position-counts", drafts.every_position, _TIGHT, everywhere=True),
        Probe("shared-prefix-raised-logits", raised, everywhere=True),
        dense("sharp-logits", _dense(24), Scales(0.11, 0.5, 1.21), everywhere=True),
        dense("sharp-rotary-logits", _dense(24, slice(-ROPE, None)), Scales(0.11, 0.5, 1.21)),
        dense("nan-in-a-latent", _poisoned(slice(-ROPE)), _TIGHT, poisons=True),
        dense("nan-in-a-rotary-channel", _poisoned(slice(-ROPE, None)), _TIGHT, poisons=True),
        drafted("uniform-weights", drafts.uniform, _ODD),
        drafted("constant-values", drafts.constant, Scales(0.125, 1.0)),
        drafted("offset-logits", drafts.offset, _TIGHT),
        drafted("rising-logits", drafts.rising, _TIGHT),
        drafted("enormous-logits", drafts.enormous, Scales(1.0, 1.0)),
        drafted("subnormal-codes-huge-scales", drafts.subnormal, Scales(0.09, 1.1e9, 1.21, 2.0**14)),
        drafted("large-codes-tiny-scales", drafts.large, Scales(1.7, 1.1e-10, 1.21)),
        drafted("zero-tokens", drafts.zero_tokens, _TIGHT),
        drafted("tiny-weights", _tiny_weights_in_thirds, Scales(_OFF_F16, 2 / 3, 1.21)),
        drafted("logits-of-two-terms", _two_terms, _TIGHT),
        drafted("one-key", _one_key, Scales(0.125, _OFF_BF16, 1.21)),
    )
