"""A batch of requests for MLA decoding, and how it becomes a kernel's arguments."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from kernelproof.oracles import encode
from kernelproof.oracles._formats import BF16, Format
from kernelproof.oracles._mla import ROPE

from ._kv_batch import KvReadShape, in_pages
from ._operation import Arguments, Rng

# The size of a row of the cache. Probes give half of it to the keys, with every rotary channel among them.
HeadSize = Annotated[int, Field(ge=2 * ROPE, le=4096, multiple_of=32)]


class MlaDecodeShape(KvReadShape):
    """A batch of requests in which every head reads the one row that a token has in the cache."""

    kv_heads: Annotated[int, Field(ge=1, le=1, exclude=True)] = 1
    head_size: HeadSize = 512 + ROPE
    dtype: Literal["bf16"] = Field("bf16", exclude=True)


class Scales(NamedTuple):
    """The scales of a case. That of FP8 queries is fitted to the queries, from the last two fields."""

    softmax: float
    kv: float
    q: float = 1.0  # is multiplied by the power of two that brings the largest query to FP8's top binade
    q_room: float = 1.0  # a further factor, which moves the queries' codes down


@dataclass
class LatentRequest:
    q: np.ndarray  # [queries, heads, D], whose products with the rows are the logits
    rows: np.ndarray  # [length, D], before the cache's scale


@dataclass(frozen=True)
class Storage:
    """Which operands are FP8. A bfloat16 operand has no scale, so the scale is multiplied into it."""

    fp8_cache: bool = False
    fp8_q: bool = False

    def arguments(
        self,
        requests: list[LatentRequest],
        scales: Scales,
        shape: MlaDecodeShape,
        fmt: Format,
        rng: Rng,
        unused: float | None = None,
        share_prefix: bool = False,
    ) -> Arguments:
        """Gives the requests in scattered blocks. Other slots hold `unused`, or else FP8's largest value."""
        stored = [
            (each.q, _stored(each.rows, fmt) if self.fp8_cache else (each.rows * scales.kv).astype(BF16))
            for each in requests
        ]
        (cache,), q, integers = in_pages(
            stored, shape, rng, fmt.max if unused is None else unused, share_prefix
        )
        q = q / (scales.softmax * scales.kv)
        q_scale = math.ldexp(scales.q * scales.q_room, math.frexp(np.abs(q).max() / (fmt.max * scales.q))[1])
        return {
            "q": _stored(q / q_scale, fmt) if self.fp8_q else q.astype(BF16),
            "kv_cache": cache,
            **integers,
            "softmax_scale": float(scales.softmax),
            **({"kv_scale": float(scales.kv)} if self.fp8_cache else {}),
            **({"q_scale": float(q_scale)} if self.fp8_q else {}),
        }


def _stored(x: np.ndarray, fmt: Format) -> np.ndarray:
    return encode(x, fmt.name).view(fmt.dtype)
