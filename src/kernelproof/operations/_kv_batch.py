"""A batch of requests for the KV read, and how it is laid out in pages."""

import operator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from kernelproof.fixtures._values import DTYPES
from kernelproof.oracles._formats import Format

from ._operation import Arguments, Numerics, Shape, Size

_Sizes = Annotated[list[Size], Field(min_length=1)]
_MOST_REQUESTS = 1 << 20


class KvReadShape(Shape):
    """`lengths` has each request's tokens, and `queries` how many of them are new (one, if left out).

    With `repeats`, both lists stand that many times over.
    """

    lengths: _Sizes
    queries: _Sizes | None = None
    heads: Size
    kv_heads: Size
    head_size: Size
    block_size: Size
    blocks: Annotated[int, Field(ge=1)] | None = None
    dtype: Literal["f32", "bf16", "f16"]

    @model_validator(mode="before")
    @classmethod
    def _repeated(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "repeats" not in fields:
            return fields
        fields = dict(fields)
        if type(times := fields.pop("repeats")) is not int or not 1 <= times <= 10_000:
            raise ValueError("repeats must be an integer from 1 to 10000")
        if any(isinstance(each, list) and len(each) * times > _MOST_REQUESTS for each in fields.values()):
            raise ValueError("repeats makes a batch past the limit of 2^20 requests")
        return {key: each * times if isinstance(each, list) else each for key, each in fields.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.query_counts) != len(self.lengths) or (np.array(self.query_counts) > self.lengths).any():
            raise ValueError("queries needs one count for each of lengths, and none above its length")
        if self.heads % self.kv_heads:
            raise ValueError("heads must be a multiple of kv_heads")
        if self.cache[0] <= sum(self.pages):
            raise ValueError(f"blocks must be more than the {sum(self.pages)} that the requests fill")
        return self

    @property
    def query_counts(self) -> list[int]:
        return self.queries or [1] * len(self.lengths)

    @property
    def pages(self) -> list[int]:
        return [-(-length // self.block_size) for length in self.lengths]

    @property
    def cache(self) -> tuple[int, int, int, int]:
        return self.blocks or sum(self.pages) + 3, self.block_size, self.kv_heads, self.head_size

    def elements(self) -> int:
        return max(
            int(np.prod(self.cache, dtype=object)), sum(self.query_counts) * self.heads * self.head_size
        )

    def terms(self) -> int:
        return sum(map(operator.mul, self.query_counts, self.lengths)) * self.heads * self.head_size


@dataclass
class KvRequest:
    q: np.ndarray  # [queries, heads, D]
    k: np.ndarray  # codes [length, kv_heads, D]
    v: np.ndarray


def unused_code(numerics: Numerics) -> int:
    """Gives what fills unused slots, but in the probe that is about them.

    A kernel with FP8 products multiplies whole tiles, so a NaN there would hide all else about its values.
    """
    return numerics.fmt.max_code if numerics.variant else numerics.fmt.nan_code


def paged(
    requests: list[KvRequest],
    scales: tuple[float, float, float],
    shape: KvReadShape,
    fmt: Format,
    rng: np.random.Generator,
    unused: int,
    share_prefix: bool = False,
) -> Arguments:
    """Lays the requests out in scattered blocks. Every other slot holds the code `unused`.

    Their order is random, but with `share_prefix` it is the shape's, which may have been chosen with care.
    """
    if not share_prefix:
        requests = [requests[i] for i in rng.permutation(len(requests))]
    lengths = np.array([len(request.k) for request in requests], np.int32)
    table = scattered_table(lengths, shape, rng)
    k_cache = cache_of([request.k for request in requests], table, shape, unused)
    v_cache = cache_of([request.v for request in requests], table, shape, unused)
    if share_prefix:
        share_blocks(table, lengths, shape)
    return {
        "q": np.concatenate([request.q for request in requests]).astype(DTYPES[shape.dtype]),
        "k_cache": k_cache.view(fmt.dtype),
        "v_cache": v_cache.view(fmt.dtype),
        "block_table": table,
        "seq_lens": lengths,
        "query_start": np.cumsum([0, *(len(request.q) for request in requests)]).astype(np.int32),
        **dict(zip(("softmax_scale", "k_scale", "v_scale"), map(float, scales), strict=True)),
    }


def scattered_table(lengths: np.ndarray, shape: KvReadShape, rng: np.random.Generator) -> np.ndarray:
    """Gives each request blocks of its own, with the last block among them for the highest offset.

    Block 0 is left unused and pads the table, as engines do.
    """
    blocks, pages = shape.cache[0], -(-lengths // shape.block_size)
    free = rng.permutation([blocks - 1, *(1 + rng.choice(blocks - 2, pages.sum() - 1, replace=False))])
    table = np.zeros((len(lengths), pages.max() + 1), np.int32)
    table[np.arange(table.shape[1]) < pages[:, None]] = free
    return table


def cache_of(requests: list[np.ndarray], table: np.ndarray, shape: KvReadShape, unused: float) -> np.ndarray:
    """Gives a cache with each request's tokens in its blocks, and `unused` in every other slot."""
    cache = np.full((*shape.cache[:2], *requests[0].shape[1:]), unused, requests[0].dtype)
    for blocks, tokens in zip(table, requests, strict=True):
        page, slot = np.divmod(np.arange(len(tokens)), shape.block_size)
        cache[blocks[page], slot] = tokens
    return cache


def share_blocks(table: np.ndarray, lengths: np.ndarray, shape: KvReadShape) -> None:
    """Makes the requests share a prefix, as far as it can go, so that a prefill's queries lie inside it."""
    whole = lengths // shape.block_size
    if whole.any():
        common = whole[whole > 0].min()
        table[whole > 0, :common] = table[lengths.argmax(), :common]


def placeholder_requests(shape: KvReadShape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives a block table, lengths and starts of the queries with which to trace a formula at this shape."""
    table = np.tile(np.arange(max(shape.pages) + 1, dtype=np.int32)[::-1], (len(shape.lengths), 1))
    return table, np.array(shape.lengths, np.int32), np.cumsum([0, *shape.query_counts], dtype=np.int32)
