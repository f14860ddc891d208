"""A ragged batch of requests for `attention`, and the operands that hold it."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from kernelproof.fixtures._values import DTYPES
from kernelproof.oracles._formats import F32

from ._operation import Arguments, Rng, Size
from ._requests import RequestsShape, starts


class AttentionShape(RequestsShape):
    """A batch of requests with its kind of mask."""

    kinds = ("queries", "value_size", "window", "causal", "sinks")
    value_size: Size | None = None
    window: Size | None = None
    causal: bool | None = None  # true, if left out
    sinks: bool | None = None
    dtype: Literal["bf16", "f16"]

    @model_validator(mode="after")
    def _window_is_causal(self) -> Self:
        if self.window and not self.is_causal:
            raise ValueError("a window needs a causal mask")
        return self

    @property
    def is_causal(self) -> bool:
        return self.causal is not False

    @property
    def channels(self) -> int:
        return self.value_size or self.head_size

    def elements(self) -> int:
        rows = max(sum(self.lengths) * self.kv_heads, sum(self.query_counts) * self.heads)
        return rows * max(self.head_size, self.channels)

    def seen_by(self, queries: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Gives the first and the last key that each query of a request sees."""
        last = np.arange(length - queries, length) if self.is_causal else np.full(queries, length - 1)
        return np.maximum(last + 1 - (self.window or length), 0), last


def operands(
    shape: AttentionShape, tensors: Sequence[np.ndarray], softmax_scale: float, sinks: np.ndarray | float
) -> Arguments:
    """Gives a kernel's arguments for q, k and v. The sinks are minus infinity unless the shape has some."""
    q, k, v = (each.astype(DTYPES[shape.dtype], copy=False) for each in tensors)
    return {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": starts(shape.query_counts),
        "cu_seqlens_k": starts(shape.lengths),
        "softmax_scale": float(F32.type(softmax_scale)),
        "causal": shape.is_causal,
        "window": shape.window or 0,
        "sinks": np.full(shape.heads, sinks if shape.sinks else -np.inf, F32),
    }


def significant_sinks(shape: AttentionShape, q: np.ndarray, k: np.ndarray, rng: Rng) -> np.ndarray:
    """Gives each head a sink that takes a fair share of some query's weight. `q` has the scale in it."""
    counts = list(zip(shape.query_counts, shape.lengths, strict=True))
    offsets = np.repeat(starts(shape.lengths)[:-1], shape.query_counts)
    first, last = np.hstack([shape.seen_by(*each) for each in counts]) + offsets
    sinks = rng.uniform(-2, 1, shape.heads)
    for head, token in enumerate(rng.integers(len(q), size=shape.heads)):
        keys = k[first[token] : last[token] + 1, head * shape.kv_heads // shape.heads]
        sinks[head] += np.logaddexp.reduce(keys.astype(float) @ q[token, head].astype(float))
    return sinks
