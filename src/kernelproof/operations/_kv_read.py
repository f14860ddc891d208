"""kv_read."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from kernelproof import oracles
from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw, project, rms
from kernelproof.oracles._formats import F32, F64
from kernelproof.oracles._kv_envelope import kv_read_envelope
from kernelproof.oracles._kv_narrow import NarrowProducts
from kernelproof.oracles._kv_read import split

from ._kv_batch import Read, Request, paged, unused_code
from ._kv_cache import REFUSALS, scales_from_amax
from ._kv_read_probes import ORDINARY, PROBES
from ._operation import Arguments, Expected, Numerics, Operands, Operation, Reference

_LOGIT_RMS = 1.5
_FP8_WEIGHTS = {"fp8-queries": False, "fp8-queries-and-weights": True}  # by variant


def _from_bank(bank: Bank, draw: Draw, shape: Read, numerics: Numerics) -> Operands:
    size, fmt, rng = shape.head_size, numerics.fmt, draw.rng(2)
    widths = {"q": shape.heads * size, "k": shape.kv_heads * size, "v": shape.kv_heads * size}
    projected, provenance = bank.attention(draw, sum(shape.lengths), widths)
    q, k, v = (x.reshape(len(x), -1, size) for x in projected)
    k_scale, v_scale = scales_from_amax(k, v, fmt)
    k_codes, v_codes = (
        oracles.encode(x.astype(F32) / F32.type(scale), fmt.name) for x, scale in ((k, k_scale), (v, v_scale))
    )
    softmax_scale, group = 1 / math.sqrt(size), shape.heads // shape.kv_heads
    some = slice(None, None, len(q) // 32 + 1)
    logit_rms = [rms(project(q[some, head], k[some, head // group])) for head in range(shape.heads)]
    stretch = np.array([_LOGIT_RMS / softmax_scale / (each or 1.0) for each in logit_rms])[:, None]
    requests = []
    for end, length, queries in zip(np.cumsum(shape.lengths), shape.lengths, shape.new, strict=True):
        new = values.widen(q[end - queries : end].astype(F64) * stretch, values.DTYPES[shape.dtype], rng)
        requests.append(Request(new, k_codes[end - length : end], v_codes[end - length : end]))
    scales = softmax_scale, k_scale, v_scale
    return Operands(paged(requests, scales, shape, fmt, rng, unused_code(numerics)), provenance)


def _expect(arguments: Arguments, numerics: Numerics) -> Reference:
    value = oracles.kv_read(**arguments, fmt=numerics.fmt.name)
    products = NarrowProducts(numerics.fmt, _FP8_WEIGHTS[numerics.variant]) if numerics.variant else None
    parts = split(**arguments, fmt=numerics.fmt.name)
    envelope = kv_read_envelope(value, parts, numerics.accumulator, products)
    result = Expected.within("result", ("token", "head", "channel"), envelope)
    return Reference((result,), partial(_with_spread_nans, result) if products else None)


def _with_spread_nans(result: Expected, returned: list[np.ndarray]) -> tuple[Expected, ...]:
    """Lets a NaN that must reach one channel of a head reach its others too.

    A kernel that packs two halves of the channels into one matrix product multiplies each by zeros.
    """
    spread = np.isnan(returned[0]) & np.isnan(result.value).any(axis=2, keepdims=True)
    return (replace(result, value=np.where(spread, returned[0], result.value)),)


OPERATIONS = (
    Operation(
        "kv_read",
        Read,
        _from_bank,
        _expect,
        PROBES,
        sums=True,
        variants=tuple(_FP8_WEIGHTS),
        zeroable={"q": (0, 1), "v_cache": (2, 3)},
        refusals=REFUSALS,
        for_behaviour=ORDINARY,
        swept="every-position-counts",
    ),
)
