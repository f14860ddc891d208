"""The operation `kv_store`, which quantizes keys and values into a paged FP8 cache."""

from functools import partial
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles._kv_store import APPROXIMATE, RECIPROCAL, formula

from . import _formula as kp
from ._formula.definition import placeholder
from ._formula.reference import OutputSpec
from ._kv_cache import CACHES, REFUSALS, SCALES, SLOTS, scales_from_amax
from ._operation import Arguments, Numerics, Operands, Probe, Rng, Shape, Size

_OPERANDS = {
    **dict.fromkeys("kv", kp.activations("tokens", "kv_heads", "head_size")),
    **CACHES,
    "slot_mapping": SLOTS,
    **SCALES,
}


class KvStoreShape(Shape):
    """Tokens and their cache. Without `blocks`, that has about twice as many slots as there are tokens."""

    tokens: Size
    kv_heads: Size
    head_size: Size
    block_size: Size
    blocks: Annotated[int, Field(ge=1)] | None = None
    dtype: Literal["f32", "bf16", "f16"]

    @model_validator(mode="after")
    def _tokens_fit(self) -> Self:
        if self.cache[0] * self.block_size < self.tokens:
            raise ValueError(f"{self.blocks} blocks of {self.block_size} cannot hold {self.tokens} tokens")
        return self

    @property
    def source(self) -> tuple[int, int, int]:
        return self.tokens, self.kv_heads, self.head_size

    @property
    def cache(self) -> tuple[int, int, int, int]:
        blocks = self.blocks or 2 * self.tokens // self.block_size + 3
        return blocks, self.block_size, self.kv_heads, self.head_size

    def elements(self) -> int:
        return int(np.prod(self.cache, dtype=object))


def _arguments(
    k: np.ndarray,
    v: np.ndarray,
    slots: np.ndarray,
    scales: tuple[float, float],
    shape: KvStoreShape,
    numerics: Numerics,
    rng: Rng,
) -> Arguments:
    # The caches hold no NaN, since any NaN counts as equal to any other.
    k_cache, v_cache = (
        values.choose(values.finite_codes(numerics.fmt), shape.cache, rng).view(numerics.fmt.dtype)
        for _ in "kv"
    )
    return {
        "k": k.reshape(shape.source),
        "v": v.reshape(shape.source),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "slot_mapping": slots.astype(np.int64),
        "k_scale": scales[0],
        "v_scale": scales[1],
    }


def _slots(shape: KvStoreShape, rng: Rng, padded: float) -> np.ndarray:
    """Draws scattered slots. The first and last stay free, as an unskipped padded token lands on one."""
    total = shape.cache[0] * shape.block_size
    margin = int(total >= shape.tokens + 2)
    slots = margin + rng.choice(total - 2 * margin, shape.tokens, replace=False)
    if margin and total - 2 not in slots:
        slots[shape.tokens // 2] = total - 2  # the highest offset
    padding = rng.random(shape.tokens) < padded
    padding[shape.tokens // 2] = False
    return np.where(padding, -1, slots)


def _from_bank(bank: Bank, draw: Draw, shape: KvStoreShape, numerics: Numerics) -> Operands:
    width, rng = shape.kv_heads * shape.head_size, draw.rng(2)
    projected, provenance = bank.attention(draw, shape.tokens, {"k": width, "v": width})
    k, v = (values.with_random_low_bits(x, values.DTYPES[shape.dtype], rng) for x in projected)
    scales = scales_from_amax(k, v, numerics.fmt)
    return Operands(_arguments(k, v, _slots(shape, rng, 0.1), scales, shape, numerics, rng), provenance)


def placeholders(shape: KvStoreShape, numerics: Numerics) -> Arguments:
    source, cache = (
        placeholder(shape.source, values.DTYPES[shape.dtype]),
        placeholder(shape.cache, numerics.fmt.dtype),
    )
    slots = _slots(shape, np.random.default_rng(0), 0.25)
    return dict(zip(_OPERANDS, (source, source, cache, cache, slots, 1.0, 1.0), strict=True))


def _values(
    kind: str, scales: tuple[float, float], shape: KvStoreShape, numerics: Numerics, rng: Rng
) -> Arguments:
    dtype = values.DTYPES[shape.dtype]
    pools = [values.pool(kind, numerics.fmt, dtype, float(np.float32(scale)), rng) for scale in scales]
    k, v = (values.fill(pool, shape.source, rng) for pool in pools)
    return _arguments(k, v, _slots(shape, rng, 0.0), scales, shape, numerics, rng)


def _mapping(kind: str, shape: KvStoreShape, numerics: Numerics, rng: Rng) -> Arguments:
    scales = float(rng.uniform(0.01, 0.02)), float(rng.uniform(0.03, 0.06))
    k, v = (rng.standard_normal(shape.source).astype(values.DTYPES[shape.dtype]) for _ in scales)
    total = shape.cache[0] * shape.block_size
    slots = _slots(shape, rng, 0.25)
    if kind == "padded-ends":
        slots[[0, -1]] = -1
    elif kind == "padded-but-the-last":
        slots = np.append(np.full(shape.tokens - 1, -1), slots.max())
    elif kind == "all-padded":
        slots[:] = -1
    elif kind.startswith("consecutive"):
        slots = (total - shape.tokens) // 2 + np.arange(shape.tokens)
        if kind.endswith("shuffled-inside"):  # every run of four keeps its ends
            inner = np.arange(1, shape.tokens - 2, 4)
            slots[inner], slots[inner + 1] = slots[inner + 1], slots[inner]
    elif kind == "whole-blocks-but-one-token":  # that token is in turn padded, in order, or swapped
        slots, size = np.arange(shape.tokens), shape.block_size
        inner = np.arange(0, shape.tokens - size + 1, size) + size // 2
        slots[inner[0::4]], slots[inner[2::4]] = -1, slots[inner[2::4]][::-1]
    elif kind == "zero-tokens":
        k[0::3], v[0::2], k[1::3, -1] = 0, 0, 0
    elif kind.endswith("first-and-last-slot"):
        slots = (np.arange(shape.tokens) - shape.tokens // 2) % total
        if kind.startswith("padded"):  # a padded token that writes old bytes back would undo a real write
            slots[[0, -1]] = -1
    return _arguments(k, v, slots, scales, shape, numerics, rng)


_MAPPINGS = (
    "scattered-slots",
    "consecutive-slots",
    "consecutive-slots-shuffled-inside",
    "whole-blocks-but-one-token",
    "first-and-last-slot",
    "padded-first-and-last-slot",
    "padded-ends",
    "padded-but-the-last",
    "all-padded",
    "zero-tokens",
)

_DEFINITION = kp.operation(
    _OPERANDS,
    in_place=list(CACHES),
    variants=(*RECIPROCAL, *APPROXIMATE),
    harmless=["`abs(quotient)` keeps the sign"],  # that step only decides what is judged
)(formula)

OPERATIONS = (
    _DEFINITION._built_in(
        (
            *(Probe(kind, partial(_mapping, kind)) for kind in _MAPPINGS),
            Probe("ties", partial(_values, "ties", (1.0, 0.25))),
            Probe("unit-scales", partial(_values, "specials-and-more", (1.0, 1.0))),
            Probe("ties-after-division", partial(_values, "ties", (0.015, 0.0234375))),
            Probe("nearly-equal-scales", partial(_values, "ties", (0.0234375, 0.02343751))),
            Probe("close-scales", partial(_values, "ties", (0.0234375, 0.023446))),
            Probe("scales-near-one", partial(_values, "ties", (0.9999999, 1.0000001))),
            Probe("extreme-scales", partial(_values, "ties", (1.3e-30, 7.7e29))),
            Probe("every-pattern", partial(_values, "every-pattern", (0.0146484375, 1.0))),
            Probe(
                "specials-and-more",
                partial(_values, "specials-and-more", (0.015, 0.0146484375)),
                everywhere=True,
            ),
        ),
        [OutputSpec(name, ("block", "slot", "head", "channel"), True, APPROXIMATE) for name in CACHES],
        placeholders,
        ieee=True,
        name="kv_store",
        shape=KvStoreShape,
        from_bank=_from_bank,
        faults="kv_store:stores",
        zeroable={"k": (0, 1, 2), "v": (0, 1, 2)},
        refusals=REFUSALS,
        swept="ties",  # it pads no token
    ),
)
