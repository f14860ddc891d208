"""The values of one request in a probe of attention. Each function changes a draft of normal values."""

from dataclasses import dataclass

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles._formats import Format

from ._operation import Rng


@dataclass
class AttentionDraft:
    """Standard normal q, k and v, for a probe to change."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    fmt: Format
    rng: Rng

    @property
    def size(self) -> int:
        return self.q.shape[2]

    def any_values(self) -> None:
        """Fills v with every finite value of the FP8 format but zero."""
        pool = self.fmt.values[values.finite_codes(self.fmt)]
        self.v = values.fill(pool[pool != 0], self.v.shape, self.rng)


def ordinary(draft: AttentionDraft) -> None:
    """Gives logits a deviation of 2."""
    draft.q *= 2 / np.sqrt(draft.size)


def mild(draft: AttentionDraft) -> None:
    """Keeps every weight so large that no kernel could skip its position."""
    draft.q *= 0.5 / np.sqrt(draft.size)


def sharp(draft: AttentionDraft) -> None:
    """Gives logits a deviation of 24, at which a rounded q or logit shows."""
    draft.q *= 24 / np.sqrt(draft.size)


def spotlight(draft: AttentionDraft) -> None:
    """Makes each query read back one position, and prefer the first one that it must not see."""
    (queries, heads, _), (length, kv_heads, _) = draft.q.shape, draft.k.shape
    draft.k = np.sign(draft.k)
    last = length - queries + np.arange(queries)[:, None]
    anywhere = draft.rng.integers(last + 1, size=(queries, heads))
    target = np.choose(draft.rng.integers(6, size=anywhere.shape), [0, last, anywhere & ~15, *[anywhere] * 3])
    kv_head = np.arange(heads) // (heads // kv_heads)
    decoy = draft.k[np.minimum(last + 1, length - 1), kv_head] * (last + 1 < length)[..., None]
    draft.q = (draft.k[target, kv_head] + decoy) * 128 / draft.size
    draft.any_values()


def uniform(draft: AttentionDraft) -> None:
    """Gives equal weights, and each position a channel of its own, so that one lost position shows."""
    draft.q *= 0
    _spread_out(draft)


def _spread_out(draft: AttentionDraft) -> None:
    """Leaves each position one channel of the values."""
    length, _, width = draft.v.shape
    draft.v = (np.arange(length)[:, None, None] % width == np.arange(width)) * (1 + np.abs(draft.v))


def every_position(draft: AttentionDraft) -> None:
    """Gives similar weights and sparse values, so that a position which is lost or read twice shows.

    The two ends have large values. An unused slot, whose key is all positive, would take all the weight.
    """
    length, _, width = draft.v.shape
    draft.q *= np.where(draft.q.sum(axis=2, keepdims=True) < 0, -0.7, 0.7) / np.sqrt(draft.size)
    _spread_out(draft)
    draft.v[[0, -1]] *= min(1 + length / width, 64)


def constant(draft: AttentionDraft) -> None:
    """Makes the values equal, so that the weights do not matter unless a sum is too narrow."""
    mild(draft)
    draft.v = np.broadcast_to(draft.v[:1], draft.v.shape)


def offset(draft: AttentionDraft) -> None:
    """Puts logits around +200 or -200, where exp overflows or vanishes without the maximum."""
    ordinary(draft)
    draft.k[..., 0] = 8
    draft.q[..., 0] = 25 * np.sign(draft.q[..., 0])


def raised(draft: AttentionDraft) -> None:
    """Puts most logits around ±48, where a maximum or log-sum-exp in bfloat16 has steps of a quarter."""
    offset(draft)
    draft.q[..., 0] *= draft.rng.choice([0.24, 0.24, 1], draft.q.shape[:2])
    _weigh_edges(draft)


def _weigh_edges(draft: AttentionDraft) -> None:
    """Gives half the weight to the ends of splits, since one lost position hardly shows among many."""
    length = len(draft.k)
    if length <= 256 or draft.size < 3:
        return
    cuts = np.append(256 * draft.rng.integers(1, (length + 255) // 256, 2), length // 2)
    edges = np.unique([0, length - 1, *cuts, *(cuts - 1)])
    draft.k[..., 1], draft.k[edges, :, 2:] = 0, 0
    draft.k[edges, :, 1] = 4
    draft.q[..., 1] = (np.log(length / len(edges)) + 2) / 4


def rising(draft: AttentionDraft) -> None:
    """Makes logits rise or fall along the request, so that the running maximum changes often or never."""
    ordinary(draft)
    draft.k[..., 0] = np.linspace(0, 16, len(draft.k))[:, None]
    draft.q[..., 0] = np.ldexp(np.sign(draft.q[..., 0]), draft.rng.integers(-1, 5, draft.q.shape[:2]))


def enormous(draft: AttentionDraft) -> None:
    """Gives logits of ±2^110, past any finite mask. They are powers of two, so scaling them is exact."""
    draft.q[..., 1:] = 0
    draft.q[..., 0] = np.sign(draft.q[..., 0]) * 2.0**110
    draft.k[..., 0] = 2
    draft.k[0, :, 0], draft.k[1:2, :, 0] = 1, 4
    draft.any_values()


def zero_tokens(draft: AttentionDraft) -> None:
    """Zeroes some keys and values, which are tokens like any other and not padding."""
    ordinary(draft)
    draft.k[::3], draft.v[1::4] = 0, 0


def tiny_weights(draft: AttentionDraft) -> None:
    """Gives the first key nearly all the weight and no value, as an attention sink has."""
    ordinary(draft)
    draft.k[..., 0] = 0
    draft.k[0, :, 0], draft.v[0] = 8, 0
    draft.q[..., 0] = draft.rng.integers(2, 8, draft.q.shape[:2])


def subnormal(draft: AttentionDraft) -> None:
    """Makes k and v so small that most FP8 codes are subnormal. The logits stay ordinary."""
    draft.q *= 512 / np.sqrt(draft.size)
    draft.k /= 256
    draft.v /= 256


def large(draft: AttentionDraft) -> None:
    """Makes k and v reach FP8's largest codes. The logits stay ordinary."""
    draft.q *= 2 / np.sqrt(draft.size) / 128
    draft.k *= 128
    draft.v *= 128
