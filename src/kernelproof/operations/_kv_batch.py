"""A batch of requests for the KV read, and how it is laid out in pages."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from kernelproof.fixtures._values import DTYPES
from kernelproof.oracles._formats import Format

from ._operation import Arguments, Numerics, Rng, Size
from ._requests import RequestsShape, starts

_MOST_REQUESTS = 1 << 20


class KvReadShape(RequestsShape):
    """A batch of requests in a paged cache. With `repeats`, both of its lists stand that many times over."""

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
    def _requests_fit(self) -> Self:
        if self.cache[0] <= sum(self.pages):
            raise ValueError(f"blocks must be more than the {sum(self.pages)} that the requests fill")
        return self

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


class KvRequest(NamedTuple):
    q: np.ndarray  # [queries, heads, D]
    k: np.ndarray  # codes [length, kv_heads, D]
    v: np.ndarray


def unused_code(numerics: Numerics) -> int:
    """Gives the code that fills unused slots, except in the probe that is about them.

    A kernel with FP8 products multiplies whole tiles, so a NaN there would hide all else about its values.
    """
    return numerics.fmt.max_code if numerics.variant else numerics.fmt.nan_code


def paged(
    requests: list[KvRequest],
    scales: tuple[float, float, float],
    shape: KvReadShape,
    fmt: Format,
    rng: Rng,
    unused: int,
    share_prefix: bool = False,
) -> Arguments:
    """Gives a kernel's arguments, with the requests in scattered blocks and the code `unused` elsewhere."""
    (k_cache, v_cache), q, integers = in_pages(requests, shape, rng, unused, share_prefix)
    return {
        "q": q.astype(DTYPES[shape.dtype]),
        "k_cache": k_cache.view(fmt.dtype),
        "v_cache": v_cache.view(fmt.dtype),
        **integers,
        **dict(zip(("softmax_scale", "k_scale", "v_scale"), map(float, scales), strict=True)),
    }


def in_pages(
    requests: Sequence[Sequence[np.ndarray]], shape: KvReadShape, rng: Rng, unused: float, share_prefix: bool
) -> tuple[list[np.ndarray], np.ndarray, Arguments]:
    """Gives the caches, the queries and the integer operands of a batch. Unused slots hold `unused`.

    A request has its queries, and then its tokens for each cache. The order of the requests is random, but
    with `share_prefix` it is the shape's, which may have been chosen with care.
    """
    if not share_prefix:
        requests = [requests[i] for i in rng.permutation(len(requests))]
    queries, *tokens = zip(*requests, strict=True)
    lengths = np.array([len(each) for each in tokens[0]], np.int32)
    table = _scattered_table(lengths, shape, rng)
    caches = [_cache_of(each, table, shape, unused) for each in tokens]
    if share_prefix:
        _share_blocks(table, lengths, shape)
    integers = {"block_table": table, "seq_lens": lengths, "query_start": starts(list(map(len, queries)))}
    return caches, np.concatenate(queries), integers


def _scattered_table(lengths: np.ndarray, shape: KvReadShape, rng: Rng) -> np.ndarray:
    """Gives each request blocks of its own, with the last block among them for the highest offset.

    Block 0 is left unused and pads the table, as engines do.
    """
    blocks, pages = shape.cache[0], -(-lengths // shape.block_size)
    free = rng.permutation([blocks - 1, *(1 + rng.choice(blocks - 2, pages.sum() - 1, replace=False))])
    table = np.zeros((len(lengths), pages.max() + 1), np.int32)
    table[np.arange(table.shape[1]) < pages[:, None]] = free
    return table


def _cache_of(
    requests: Sequence[np.ndarray], table: np.ndarray, shape: KvReadShape, unused: float
) -> np.ndarray:
    """Gives a cache with each request's tokens in its blocks, and `unused` in every other slot."""
    cache = np.full((*shape.cache[:2], *requests[0].shape[1:]), unused, requests[0].dtype)
    for blocks, tokens in zip(table, requests, strict=True):
        page, slot = np.divmod(np.arange(len(tokens)), shape.block_size)
        cache[blocks[page], slot] = tokens
    return cache


def _share_blocks(table: np.ndarray, lengths: np.ndarray, shape: KvReadShape) -> None:
    """Makes the requests share a prefix, as far as it can go, so that a prefill's queries lie inside it."""
    whole = lengths // shape.block_size
    if whole.any():
        common = whole[whole > 0].min()
        table[whole > 0, :common] = table[lengths.argmax(), :common]


def placeholder_requests(shape: KvReadShape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives a block table, lengths and starts of the queries with which to trace a formula at this shape."""
    table = np.tile(np.arange(max(shape.pages) + 1, dtype=np.int32)[::-1], (len(shape.lengths), 1))
    return table, np.array(shape.lengths, np.int32), starts(shape.query_counts)
