"""Probes of the KV read. Each fills one request, as values before their scales."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles import encode
from kernelproof.oracles._formats import Format

from ._kv_batch import Read, Request, paged, unused_code
from ._operation import Arguments, Numerics, Probe


@dataclass
class _Draft:
    """Standard normal q, k and v, for a probe to change."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    fmt: Format
    rng: np.random.Generator

    @property
    def size(self) -> int:
        return self.q.shape[2]

    def any_values(self) -> None:
        pool = self.fmt.values[values.finite_codes(self.fmt)]
        self.v = values.fill(pool[pool != 0], self.v.shape, self.rng)


def _ordinary(draft: _Draft) -> None:
    draft.q *= 2 / np.sqrt(draft.size)


def _mild(draft: _Draft) -> None:
    """No weight is so small that a kernel could skip its position."""
    draft.q *= 0.5 / np.sqrt(draft.size)


def _sharp(draft: _Draft) -> None:
    """Logits of deviation 24 show a rounded q or logit."""
    draft.q *= 24 / np.sqrt(draft.size)


def _spotlight(draft: _Draft) -> None:
    """Each query reads back one position, and would rather have the first one that it must not see."""
    (queries, heads, _), (length, kv_heads, _) = draft.q.shape, draft.k.shape
    draft.k = np.sign(draft.k)
    last = length - queries + np.arange(queries)[:, None]
    anywhere = draft.rng.integers(last + 1, size=(queries, heads))
    target = np.choose(draft.rng.integers(6, size=anywhere.shape), [0, last, anywhere & ~15, *[anywhere] * 3])
    kv_head = np.arange(heads) // (heads // kv_heads)
    lure = draft.k[np.minimum(last + 1, length - 1), kv_head] * (last + 1 < length)[..., None]
    draft.q = (draft.k[target, kv_head] + lure) * 128 / draft.size
    draft.any_values()


def _uniform(draft: _Draft) -> None:
    """Equal weights, and each position in a channel of its own, so that one lost position shows."""
    draft.q *= 0
    position = np.arange(len(draft.v))[:, None, None]
    draft.v = (position % draft.size == np.arange(draft.size)) * (1 + np.abs(draft.v))


def _every_position(draft: _Draft) -> None:
    """Weights differ little and values are sparse, so a position that is lost or read twice shows.

    The two ends have large values. An unused slot, whose key is all positive, would take all the weight.
    """
    length = len(draft.v)
    draft.q *= np.where(draft.q.sum(axis=2, keepdims=True) < 0, -0.7, 0.7) / np.sqrt(draft.size)
    draft.v = (np.arange(length)[:, None, None] % draft.size == np.arange(draft.size)) * (1 + np.abs(draft.v))
    draft.v[[0, -1]] *= min(1 + length / draft.size, 64)


def _constant(draft: _Draft) -> None:
    """Equal values make the result independent of the weights, unless a sum is too narrow."""
    _mild(draft)
    draft.v = np.broadcast_to(draft.v[:1], draft.v.shape)


def _offset(draft: _Draft) -> None:
    """Ordinary logits around +200 or -200, where exp overflows or vanishes without the maximum."""
    _ordinary(draft)
    draft.k[..., 0] = 8
    draft.q[..., 0] = 25 * np.sign(draft.q[..., 0])


def _raised(draft: _Draft) -> None:
    """Most lie around ±48 instead, where a maximum or a log-sum-exp in bfloat16 has steps of a quarter."""
    _offset(draft)
    draft.q[..., 0] *= draft.rng.choice([0.24, 0.24, 1], draft.q.shape[:2])
    _weigh_edges(draft)


def _weigh_edges(draft: _Draft) -> None:
    """One lost position hardly shows in a long request, so those at a split's end get half the weight."""
    length = len(draft.k)
    if length <= 256 or draft.size < 3:
        return
    cuts = np.append(256 * draft.rng.integers(1, (length + 255) // 256, 2), length // 2)
    edges = np.unique([0, length - 1, *cuts, *(cuts - 1)])
    draft.k[..., 1], draft.k[edges, :, 2:] = 0, 0
    draft.k[edges, :, 1] = 4
    draft.q[..., 1] = (np.log(length / len(edges)) + 2) / 4


def _rising(draft: _Draft) -> None:
    """Logits that rise or fall along the request, so that the running maximum changes often or never."""
    _ordinary(draft)
    draft.k[..., 0] = np.linspace(0, 16, len(draft.k))[:, None]
    draft.q[..., 0] = np.ldexp(np.sign(draft.q[..., 0]), draft.rng.integers(-1, 5, draft.q.shape[:2]))


def _enormous(draft: _Draft) -> None:
    """Logits of ±2^110, past any finite mask. They are powers of two, so that scaling them is exact."""
    draft.q[..., 1:] = 0
    draft.q[..., 0] = np.sign(draft.q[..., 0]) * 2.0**110
    draft.k[..., 0] = 2
    draft.k[0, :, 0], draft.k[1:2, :, 0] = 1, 4
    draft.any_values()


def _zero_tokens(draft: _Draft) -> None:
    """A key or a value of zeros is a token like any other, and not padding."""
    _ordinary(draft)
    draft.k[::3], draft.v[1::4] = 0, 0


def _tiny_weights(draft: _Draft) -> None:
    """The first key takes nearly all the weight and has no value, as an attention sink does."""
    _ordinary(draft)
    draft.k[..., 0] = 0
    draft.k[0, :, 0], draft.v[0] = 8, 0
    draft.q[..., 0] = draft.rng.integers(2, 8, draft.q.shape[:2])


def _subnormal(draft: _Draft) -> None:
    draft.q *= 512 / np.sqrt(draft.size)
    draft.k /= 256
    draft.v /= 256


def _large(draft: _Draft) -> None:
    draft.q *= 2 / np.sqrt(draft.size) / 128
    draft.k *= 128
    draft.v *= 128


def _build(
    change: Callable[[_Draft], None],
    scales: tuple[float, float, float] | None,
    shape: Read,
    numerics: Numerics,
    rng: np.random.Generator,
    nan: bool | None = None,
    share_prefix: bool = False,
) -> Arguments:
    softmax_scale, k_scale, _ = scales = scales or tuple(rng.uniform([0.05, 0.3, 1.1], [0.2, 0.9, 3.0]))
    fmt, requests = numerics.fmt, []
    for length, queries in zip(shape.lengths, shape.new, strict=True):
        k, v = rng.standard_normal((2, length, shape.kv_heads, shape.head_size))
        draft = _Draft(rng.standard_normal((queries, shape.heads, shape.head_size)), k, v, fmt, rng)
        change(draft)
        q = draft.q / (softmax_scale * k_scale)
        requests.append(Request(q, encode(draft.k, fmt.name), encode(draft.v, fmt.name)))
    unused = unused_code(numerics) if nan is None else fmt.nan_code if nan else fmt.max_code
    return paged(requests, scales, shape, fmt, rng, unused, share_prefix)


def _poisoned(
    caches: tuple[str, ...], shape: Read, numerics: Numerics, rng: np.random.Generator
) -> Arguments:
    """In turn, each KV head of each request gets a NaN in one of these caches, or none for "".

    Every query of the request sees it, since a sound kernel may let a masked one through as 0 × NaN.
    """
    arguments = _build(_mild, _TIGHT, shape, numerics, rng, nan=False)
    codes = np.flatnonzero(np.isnan(numerics.fmt.values))
    shared = arguments["seq_lens"] - np.diff(arguments["query_start"]) + 1
    heads = product(zip(arguments["block_table"], shared, strict=True), range(shape.kv_heads))
    for turn, ((blocks, length), head) in enumerate(heads):
        count, cache = divmod(turn, len(caches))
        position = (length - 1, rng.integers(length), 0)[count // len(codes) % 3]
        page, slot = divmod(position, shape.block_size)
        if caches[cache]:
            where = blocks[page], slot, head, rng.integers(shape.head_size)
            arguments[caches[cache]].view(np.uint8)[where] = codes[count % len(codes)]
    return arguments


# A K scale that is a power of two leaves nothing to round in K, which keeps the bfloat16 envelope narrow.
_TIGHT = (0.125, 0.5, 1.37)

# Unlike the first probe, it leaves NaN out of the unused slots where a variant does.
ORDINARY = Probe("ordinary", partial(_build, _ordinary, None))

PROBES = (
    Probe("nan-in-unused-slots", partial(_build, _ordinary, None, nan=True)),
    Probe("one-position-each", partial(_build, _spotlight, _TIGHT, nan=False)),
    Probe("uniform-weights", partial(_build, _uniform, _TIGHT, nan=False)),
    Probe("every-position-counts", partial(_build, _every_position, _TIGHT, nan=False)),
    Probe("nan-in-a-key", partial(_poisoned, ("k_cache",)), poisons=True),
    Probe("nan-in-a-value", partial(_poisoned, ("v_cache",)), poisons=True),
    Probe(
        "nan-in-a-key-or-value", partial(_poisoned, ("v_cache", "k_cache", "")), everywhere=True, poisons=True
    ),
    Probe("constant-values", partial(_build, _constant, (0.125, 1.0, 1.0))),
    Probe("sharp-logits", partial(_build, _sharp, (0.11, 0.5, 1.0))),
    Probe("offset-logits", partial(_build, _offset, _TIGHT)),
    Probe("rising-logits", partial(_build, _rising, _TIGHT)),
    Probe("enormous-logits", partial(_build, _enormous, (1.0, 1.0, 1.37))),
    Probe("subnormal-codes-huge-scales", partial(_build, _subnormal, (0.09, 1.1e9, 3.3e12))),
    Probe("large-codes-tiny-scales", partial(_build, _large, (1.7, 1.1e-10, 3.3e-13))),
    Probe("zero-tokens-nearly-equal-scales", partial(_build, _zero_tokens, (0.125, 0.5, 0.5003))),
    Probe("tiny-weights", partial(_build, _tiny_weights, _TIGHT)),
    Probe(
        "shared-prefix-raised-logits",
        partial(_build, _raised, _TIGHT, nan=False, share_prefix=True),
        everywhere=True,
    ),
)
