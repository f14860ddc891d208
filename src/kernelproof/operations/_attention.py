"""The operation `attention`, on ragged batches with no paged cache."""

import math

from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.fixtures._values import DTYPES, with_random_low_bits
from kernelproof.oracles._attention import formula
from kernelproof.oracles._formats import F64

from . import _formula as kp
from ._attention_batch import AttentionShape, operands, significant_sinks
from ._attention_probes import ORDINARY, PROBES
from ._formula.definition import placeholder
from ._formula.operands import size
from ._operation import Arguments, Numerics, Operands
from ._requests import RESULTS, query_gains

_OPERANDS = {
    "q": kp.activations("tokens", "heads", "head_size"),
    "k": kp.activations("keys", "kv_heads", "head_size"),
    "v": kp.activations("keys", "kv_heads", "value_size"),
    "cu_seqlens_q": kp.indices("starts", below="tokens"),
    "cu_seqlens_k": kp.indices("starts", below="keys"),
    "softmax_scale": kp.number(2.0**-126, 2.0**126),
    "causal": size("causal"),
    "window": size("window"),
    "sinks": kp.weights("heads", dtype="f32"),
}


def _sizes(shape: AttentionShape) -> list[tuple[int, int, int]]:
    """Gives the shapes of q, k and v."""
    keys = sum(shape.lengths), shape.kv_heads
    return [
        (sum(shape.query_counts), shape.heads, shape.head_size),
        (*keys, shape.head_size),
        (*keys, shape.channels),
    ]


def _from_bank(bank: Bank, draw: Draw, shape: AttentionShape, numerics: Numerics) -> Operands:
    sizes, rng = _sizes(shape), draw.rng(2)
    tensors, origins = [], []
    for letters, own in (("q", sizes[:1]), ("kv", sizes[1:])):
        widths = {letter: heads * width for letter, (_, heads, width) in zip(letters, own, strict=True)}
        projected, provenance = bank.attention(draw, own[0][0], widths)
        tensors += [x.reshape(each) for x, each in zip(projected, own, strict=True)]
        origins.append(provenance)
    q, k, v = (each.astype(F64) for each in tensors)
    scale = 1 / math.sqrt(shape.head_size)
    q *= query_gains(tensors[0], tensors[1], scale)
    sinks = significant_sinks(shape, q * scale, k, rng)
    stored = [with_random_low_bits(x, DTYPES[shape.dtype], rng) for x in (q, k, v)]
    return Operands(operands(shape, stored, scale, sinks), origins[-1])


def _placeholders(shape: AttentionShape, numerics: Numerics) -> Arguments:
    return operands(shape, [placeholder(each, DTYPES[shape.dtype]) for each in _sizes(shape)], 1.0, 0.0)


OPERATIONS = (
    kp.operation(_OPERANDS, variants=["truncated-result"])(formula)._built_in(
        PROBES,
        RESULTS,
        _placeholders,
        name="attention",
        shape=AttentionShape,
        from_bank=_from_bank,
        faults="attention:attention",
        zeroable={"v": (0, 1, 2)},
        for_behaviour=ORDINARY,
        drafts=True,
    ),
)
