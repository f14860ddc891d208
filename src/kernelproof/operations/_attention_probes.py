"""Probes of `attention`. Each drafts one request at a time, with the softmax scale folded into q."""

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from kernelproof.fixtures._values import DTYPES

from . import _attention_drafts as drafts
from ._attention_batch import AttentionShape, operands, significant_sinks
from ._attention_drafts import AttentionDraft
from ._operation import Arguments, Numerics, Probe, Rng

_OFF_F16 = 0.07004  # a softmax scale that lies nearly halfway between two values of float16
_Change = Callable[[AttentionDraft, AttentionShape], None]
_Sinks = Callable[[np.ndarray], np.ndarray]  # takes sinks that have a fair share of the weight


def _any_shape(change: Callable[[AttentionDraft], None]) -> _Change:
    return lambda draft, shape: change(draft)


def _spotlight(draft: AttentionDraft, shape: AttentionShape) -> None:
    """Makes each query read back one key, often at an edge, and match those just past the edges as well."""
    (queries, heads, _), length = draft.q.shape, len(draft.k)
    first, last = (each[:, None] for each in shape.seen_by(queries, length))
    anywhere = draft.rng.integers(first, last + 1, size=(queries, heads))
    places = [first, last, np.maximum(anywhere & ~15, first), np.minimum(anywhere | 15, last), anywhere]
    target = np.choose(draft.rng.integers(len(places), size=anywhere.shape), places)
    draft.k = np.sign(draft.k)
    padded = np.pad(draft.k, ((0, 1), (0, 0), (0, 0)))  # with a key of zeros, at -1 and past the end
    kv_head = np.arange(heads) // (heads // shape.kv_heads)
    decoys = padded[first - 1, kv_head] + padded[last + 1, kv_head]
    draft.q = (padded[target, kv_head] + decoys) * 32 / draft.size


def _two_keys(draft: AttentionDraft, shape: AttentionShape) -> None:
    """Gives two keys all the weight, so that only the result is rounded. Their mean is never on a tie."""
    steps = 2 ** ml_dtypes.finfo(DTYPES[shape.dtype]).nmant
    first = max(len(draft.k) - len(draft.q) - 1, 0)
    draft.q[...], draft.k[..., 0] = 0, 8
    draft.q[..., 0], draft.k[first : first + 2, :, 0] = -8, 0
    odd = 2 * draft.rng.integers(steps // 2, steps * 3 // 4, draft.v.shape) + 1
    draft.v = np.sign(draft.v[:1]) * odd / steps
    draft.v[first] /= 16


def _far_from_zero(draft: AttentionDraft, shape: AttentionShape) -> None:
    """Puts every other head's logits near -2^17, below the masks of -1e4 and -5e4, and the rest near 2^17."""
    draft.q[..., 2:] = 0
    draft.k[..., 0] = 512
    draft.q[..., 0] = np.resize([-256, 256], shape.heads)


def _far_with_no_zero(draft: AttentionDraft, shape: AttentionShape) -> None:
    """Gives such logits to positive values. With the sinks far below, no sound kernel gives a zero."""
    _far_from_zero(draft, shape)
    draft.v = 1 + np.abs(draft.v)


def _faint_values(draft: AttentionDraft, shape: AttentionShape) -> None:
    """Gives every 16th key nearly all the weight and no value, so that the result rests on tiny weights."""
    draft.q[..., 1:] *= 2 / np.sqrt(draft.size)
    draft.k[..., 0] = 0
    draft.k[::16, :, 0], draft.v[::16] = 8, 0
    least, most = (2.0, 8.0) if shape.dtype == "bf16" else (0.5, 1.0)
    draft.q[..., 0] = draft.rng.uniform(least, most, draft.q.shape[:2])


def _scaled(exponents: tuple[int, int], draft: AttentionDraft, shape: AttentionShape) -> None:
    """Scales k and v far from 1, and makes q undo that. The second exponent is for float16."""
    drafts.ordinary(draft)
    factor = 2.0 ** exponents[shape.dtype == "f16"]
    draft.q, draft.k, draft.v = draft.q / factor, draft.k * factor, draft.v * factor


def _of_any_size(sinks: np.ndarray) -> np.ndarray:
    """Gives sinks of 0, which is a sink like any other, and of 100, which overflows an unshifted exp."""
    own = np.arange(len(sinks)) % 4
    return np.choose(own, [0, sinks + 8, -100, 100])


def _build(
    change: _Change,
    shape: AttentionShape,
    numerics: Numerics,
    rng: Rng,
    scale: float | None = 0.125,
    sinks: _Sinks = lambda sinks: sinks,
) -> Arguments:
    requests = []
    for length, queries in zip(shape.lengths, shape.query_counts, strict=True):
        sizes = (queries, shape.heads, shape.head_size), (length, shape.kv_heads, shape.head_size)
        normal = (rng.standard_normal(size) for size in (*sizes, (length, shape.kv_heads, shape.channels)))
        draft = AttentionDraft(next(normal), next(normal), next(normal), numerics.fmt, rng)
        change(draft, shape)
        requests.append((draft.q, draft.k, draft.v))
    q, k, v = map(np.concatenate, zip(*requests, strict=True))
    scale = scale or rng.uniform(0.05, 0.2)
    return operands(shape, (q / scale, k, v), scale, sinks(significant_sinks(shape, q, k, rng)))


def _probe(name: str, change: _Change, everywhere: bool = False, **keywords: float | _Sinks | None) -> Probe:
    return Probe(name, partial(_build, change, **keywords), everywhere=everywhere)  # type: ignore[arg-type]


ORDINARY = _probe("ordinary", _any_shape(drafts.ordinary), scale=None)

PROBES = (
    _probe("every-position-counts", _any_shape(drafts.every_position)),
    _probe("raised-logits", _any_shape(drafts.raised), True, sinks=lambda sinks: sinks.clip(min=-48)),
    _probe("constant-values", _any_shape(drafts.constant), True, sinks=lambda sinks: sinks - 4),
    _probe("one-position-each", _spotlight),
    _probe("two-keys", _two_keys, True, sinks=lambda sinks: np.full_like(sinks, -60)),
    _probe("sinks-of-any-size", _any_shape(drafts.ordinary), sinks=_of_any_size),
    _probe("sharp-logits", _any_shape(drafts.sharp), scale=_OFF_F16),
    _probe("offset-logits", _any_shape(drafts.offset)),
    _probe("rising-logits", _any_shape(drafts.rising)),
    _probe("logits-far-from-zero", _far_from_zero),
    _probe("logits-far-from-zero-over-sinks", _far_with_no_zero, sinks=lambda sinks: sinks - 2**16),
    _probe("zero-tokens", _any_shape(drafts.zero_tokens)),
    _probe("faint-values", _faint_values, scale=_OFF_F16),
    _probe("large-keys-and-values", partial(_scaled, (40, 12))),
    _probe("tiny-keys-and-values", partial(_scaled, (-40, -9))),
)
