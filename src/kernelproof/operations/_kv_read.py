"""The operation `kv_read`, which is attention over a paged FP8 cache."""

import math
from dataclasses import replace

import numpy as np

from kernelproof import oracles
from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles._formats import F32, F64
from kernelproof.oracles._kv_read import formula

from . import _formula as kp
from ._formula.definition import placeholder
from ._kv_batch import KvReadShape, KvRequest, paged, placeholder_requests, unused_code
from ._kv_cache import CACHES, REFUSALS, REQUESTS, SCALE, SCALES, scales_from_amax
from ._kv_read_probes import ORDINARY, PROBES
from ._operation import Arguments, Expected, Numerics, Operands, Reference
from ._requests import RESULTS, query_gains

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
    softmax_scale = 1 / math.sqrt(size)
    gains = query_gains(q, k, softmax_scale)
    requests = []
    for end, length, queries in zip(np.cumsum(shape.lengths), shape.lengths, shape.query_counts, strict=True):
        new = values.with_random_low_bits(
            q[end - queries : end].astype(F64) * gains, values.DTYPES[shape.dtype], rng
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
    RESULTS,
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
