"""kv_read."""

import math
from dataclasses import replace

import numpy as np

from kernelproof import oracles
from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw, project, rms
from kernelproof.oracles._formats import F32, F64
from kernelproof.oracles._kv_read import formula

from . import _formula as kp
from ._formula.definition import placeholder
from ._formula.reference import OutputSpec
from ._kv_batch import KvReadShape, KvRequest, paged, placeholder_requests, unused_code
from ._kv_cache import CACHES, REFUSALS, REQUESTS, SCALE, SCALES, scales_from_amax
from ._kv_read_probes import ORDINARY, PROBES
from ._operation import Arguments, Expected, Numerics, Operands, Reference

_LOGIT_RMS = 1.5
_OPERANDS = {
    "q": kp.activations("tokens", "heads", "head_size"),
    **CACHES,
    **REQUESTS,
    "softmax_scale": SCALE,
    **SCALES,
}


def _from_bank(bank: Bank, draw: Draw, shape: KvReadShape, numerics: Numerics) -> Operands:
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
    for end, length, queries in zip(np.cumsum(shape.lengths), shape.lengths, shape.query_counts, strict=True):
        new = values.with_random_low_bits(
            q[end - queries : end].astype(F64) * stretch, values.DTYPES[shape.dtype], rng
        )
        requests.append(KvRequest(new, k_codes[end - length : end], v_codes[end - length : end]))
    scales = softmax_scale, k_scale, v_scale
    return Operands(paged(requests, scales, shape, fmt, rng, unused_code(numerics)), provenance)


def _placeholders(shape: KvReadShape, numerics: Numerics) -> Arguments:
    q = placeholder((sum(shape.query_counts), shape.heads, shape.head_size), values.DTYPES[shape.dtype])
    cache, integers = placeholder(shape.cache, numerics.fmt.dtype), placeholder_requests(shape)
    return dict(zip(_OPERANDS, (q, cache, cache, *integers, 1.0, 1.0, 1.0), strict=True))


def _with_spreading_nans(arguments: Arguments, numerics: Numerics) -> Reference:
    """Gives the reference. With FP8 products, a NaN in one channel of a head may reach its others too.

    A kernel that packs two halves of the channels into one matrix product multiplies each by zeros.
    """
    reference = _READ.expect(arguments, numerics)
    (result,) = reference.outputs

    def given(returned: list[np.ndarray]) -> tuple[Expected, ...]:
        spread = np.isnan(returned[0]) & np.isnan(result.value).any(axis=2, keepdims=True)
        return (replace(result, value=np.where(spread, returned[0], result.value)),)

    return replace(reference, given=given) if numerics.variant else reference


_READ = kp.operation(_OPERANDS, variants=["fp8-queries", "fp8-queries-and-weights"])(formula)._built_in(
    PROBES,
    [OutputSpec("result", ("token", "head", "channel"))],
    _placeholders,
    ieee=True,
    name="kv_read",
    shape=KvReadShape,
    from_bank=_from_bank,
    faults="kv_read:reads",
    zeroable={"q": (0, 1), "v_cache": (2, 3)},
    refusals=REFUSALS,
    for_behaviour=ORDINARY,
    swept="every-position-counts",
)
OPERATIONS = (replace(_READ, expect=_with_spreading_nans),)
