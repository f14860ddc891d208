"""What `attention`, the KV read and MLA decoding share: a batch of requests, and the size of its logits."""

import operator
from collections.abc import Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from kernelproof.fixtures._bank import project, rms

from ._formula.reference import OutputSpec
from ._operation import Shape, Size

RESULTS = (OutputSpec("result", ("token", "head", "channel")),)
LOGIT_RMS = 1.5  # Queries from a bank are scaled so that their logits have this RMS.
_Counts = Annotated[list[Size], Field(min_length=1)]


class RequestsShape(Shape):
    """A batch in which `lengths` has each request's keys, and `queries` its queries (one, if left out)."""

    lengths: _Counts
    queries: _Counts | None = None
    heads: Size
    kv_heads: Size
    head_size: Size

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if len(self.query_counts) != len(self.lengths):
            raise ValueError("queries needs one count for each of lengths")
        if self.is_causal and any(map(operator.gt, self.query_counts, self.lengths)):
            raise ValueError("under a causal mask, no count of queries may be above its length")
        if self.heads % self.kv_heads:
            raise ValueError("heads must be a multiple of kv_heads")
        return self

    @property
    def query_counts(self) -> list[int]:
        return self.queries or [1] * len(self.lengths)

    @property
    def is_causal(self) -> bool:
        return True

    def terms(self) -> int:
        return sum(map(operator.mul, self.query_counts, self.lengths)) * self.heads * self.head_size


def starts(counts: Sequence[int]) -> np.ndarray:
    """Gives the first row of each request, and then the number of rows in all."""
    return np.cumsum([0, *counts], dtype=np.int32)


def logit_rms(q: np.ndarray, k: np.ndarray) -> float:
    """Gives the RMS of q · kᵀ over a sample of the rows of each, or 1 if that is zero."""
    return rms(project(q[:: len(q) // 32 + 1], k[:: len(k) // 32 + 1])) or 1.0


def query_gains(q: np.ndarray, k: np.ndarray, softmax_scale: float) -> np.ndarray:
    """Gives the factors [heads, 1] of q that bring each head's logits to `LOGIT_RMS`."""
    heads, group = q.shape[1], q.shape[1] // k.shape[1]
    sizes = np.array([logit_rms(q[:, head], k[:, head // group]) for head in range(heads)])
    return (LOGIT_RMS / softmax_scale / sizes)[:, None]
