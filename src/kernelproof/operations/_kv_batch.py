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


class Read(Shape):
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
    dtype: Literal["f32", "bf16"]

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
        if len(self.new) != len(self.lengths) or (np.array(self.new) > self.lengths).any():
            raise ValueError("queries needs one count for each of lengths, and none above its length")
        if self.heads % self.kv_heads:
            raise ValueError("heads must be a multiple of kv_heads")
        if self.cache[0] <= sum(self.pages):
            raise ValueError(f"blocks must be more than the {sum(self.pages)} that the requests fill")
        return self

    @property
    def new(self) -> list[int]:
        return self.queries or [1] * len(self.lengths)

    @property
    def pages(self) -> list[int]:
        return [-(-length // self.block_size) for length in self.lengths]

    @property
    def cache(self) -> tuple[int, int, int, int]:
        return self.blocks or sum(self.pages) + 3, self.block_size, self.kv_heads, self.head_size

    def elements(self) -> int:
        return max(int(np.prod(self.cache, dtype=object)), sum(self.new) * self.heads * self.head_size)

    def terms(self) -> int:
        return sum(map(operator.mul, self.new, self.lengths)) * self.heads * self.head_size


@dataclass
class Request:
    q: np.ndarray  # [queries, heads, D]
    k: np.ndarray  # codes [length, kv_heads, D]
    v: np.ndarray


def unused_code(numerics: Numerics) -> int:
    """What fills unused slots, but in the probe that is about them.

    A kernel with FP8 products multiplies whole tiles, so a NaN there would hide all else about its values.
    """
    return numerics.fmt.max_code if numerics.variant else numerics.fmt.nan_code


def paged(
    requests: list[Request],
    scales: tuple[float, float, float],
    shape: Read,
    fmt: Format,
    rng: np.random.Generator,
    unused: int,
    share_prefix: bool = False,
) -> Arguments:
    """The requests in scattered blocks. Every other slot holds the code `unused`.

    Their order is random, but with `share_prefix` it is the shape's, which may have been chosen with care.
    """
    if not share_prefix:
        requests = [requests[i] for i in rng.permutation(len(requests))]
    caches = [np.full(shape.cache, unused, np.uint8) for _ in "kv"]
    blocks = shape.cache[0]
    # Block 0 is left unused and pads the table, as engines do. The last block is used: the highest offset.
    free = rng.permutation([blocks - 1, *(1 + rng.choice(blocks - 2, sum(shape.pages) - 1, replace=False))])
    table = np.zeros((len(requests), max(shape.pages) + 1), np.int32)
    for row, request in zip(table, requests, strict=True):
        page, slot = np.divmod(np.arange(len(request.k)), shape.block_size)
        row[: page[-1] + 1], free = free[: page[-1] + 1], free[page[-1] + 1 :]
        for cache, codes in zip(caches, (request.k, request.v), strict=True):
            cache[row[page], slot] = codes
    lengths = np.array([len(request.k) for request in requests], np.int32)
    whole = lengths // shape.block_size
    if share_prefix and whole.any():  # as far as it can go, so that a prefill's queries lie inside it
        common = whole[whole > 0].min()
        table[whole > 0, :common] = table[lengths.argmax(), :common]
    return {
        "q": np.concatenate([request.q for request in requests]).astype(DTYPES[shape.dtype]),
        "k_cache": caches[0].view(fmt.dtype),
        "v_cache": caches[1].view(fmt.dtype),
        "block_table": table,
        "seq_lens": lengths,
        "query_start": np.cumsum([0, *(len(request.q) for request in requests)]).astype(np.int32),
        **dict(zip(("softmax_scale", "k_scale", "v_scale"), map(float, scales), strict=True)),
    }
