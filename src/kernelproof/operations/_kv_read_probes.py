"""Probes of the KV read. Each fills its requests with drafts, as values before their scales."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from kernelproof.oracles import encode

from . import _attention_drafts as drafts
from ._attention_drafts import AttentionDraft
from ._kv_batch import KvReadShape, KvRequest, paged, unused_code
from ._operation import Arguments, Numerics, Probe, Rng


def _build(
    change: Callable[[AttentionDraft], None],
    scales: tuple[float, float, float] | None,
    shape: KvReadShape,
    numerics: Numerics,
    rng: Rng,
    nan: bool | None = None,
    share_prefix: bool = False,
) -> Arguments:
    scales, most = scales or tuple(rng.uniform([0.05, 0.3, 1.1], [0.2, 0.9, 3.0])), np.inf
    if shape.dtype == "f16":  # float16 must hold the queries, and the codes times their scales
        scales, most = tuple(np.clip(scales, 0.011, 110)), 2.0**15
    softmax_scale, k_scale, _ = scales
    fmt, requests = numerics.fmt, []
    for length, queries in zip(shape.lengths, shape.query_counts, strict=True):
        k, v = rng.standard_normal((2, length, shape.kv_heads, shape.head_size))
        draft = AttentionDraft(rng.standard_normal((queries, shape.heads, shape.head_size)), k, v, fmt, rng)
        change(draft)
        q = np.clip(draft.q / (softmax_scale * k_scale), -most, most)
        requests.append(KvRequest(q, encode(draft.k, fmt.name), encode(draft.v, fmt.name)))
    unused = unused_code(numerics) if nan is None else fmt.nan_code if nan else fmt.max_code
    return paged(requests, scales, shape, fmt, rng, unused, share_prefix)


def _poisoned(caches: tuple[str, ...], shape: KvReadShape, numerics: Numerics, rng: Rng) -> Arguments:
    """Gives each KV head of each request in turn a NaN in one of these caches, or none for "".

    Every query of the request sees it, since a sound kernel may let a masked one through as 0 × NaN.
    """
    arguments = _build(drafts.mild, _TIGHT, shape, numerics, rng, nan=False)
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

# This is the first probe, except that a variant with FP8 products gets no NaN in its unused slots.
ORDINARY = Probe("ordinary", partial(_build, drafts.ordinary, None))

PROBES = (
    Probe("nan-in-unused-slots", partial(_build, drafts.ordinary, None, nan=True)),
    Probe("one-position-each", partial(_build, drafts.spotlight, _TIGHT, nan=False)),
    Probe("uniform-weights", partial(_build, drafts.uniform, _TIGHT, nan=False)),
    Probe("every-position-counts", partial(_build, drafts.every_position, _TIGHT, nan=False)),
    Probe("nan-in-a-key", partial(_poisoned, ("k_cache",)), poisons=True),
    Probe("nan-in-a-value", partial(_poisoned, ("v_cache",)), poisons=True),
    Probe(
        "nan-in-a-key-or-value", partial(_poisoned, ("v_cache", "k_cache", "")), everywhere=True, poisons=True
    ),
    Probe("constant-values", partial(_build, drafts.constant, (0.125, 1.0, 1.0))),
    Probe("sharp-logits", partial(_build, drafts.sharp, (0.11, 0.5, 1.0))),
    Probe("offset-logits", partial(_build, drafts.offset, _TIGHT)),
    Probe("rising-logits", partial(_build, drafts.rising, _TIGHT)),
    Probe("enormous-logits", partial(_build, drafts.enormous, (1.0, 1.0, 1.37))),
    Probe("subnormal-codes-huge-scales", partial(_build, drafts.subnormal, (0.09, 1.1e9, 3.3e12))),
    Probe("large-codes-tiny-scales", partial(_build, drafts.large, (1.7, 1.1e-10, 3.3e-13))),
    Probe("zero-tokens-nearly-equal-scales", partial(_build, drafts.zero_tokens, (0.125, 0.5, 0.5003))),
    Probe("tiny-weights", partial(_build, drafts.tiny_weights, _TIGHT)),
    Probe(
        "shared-prefix-raised-logits",
        partial(_build, drafts.raised, _TIGHT, nan=False, share_prefix=True),
        everywhere=True,
    ),
)
