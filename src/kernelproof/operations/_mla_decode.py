"""The operations `mla_decode`, `mla_decode_fp8` and `mla_decode_fp8_q`."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles import _mla as formulas
from kernelproof.oracles._formats import BF16, F64

from . import _formula as kp
from ._formula.definition import placeholder
from ._kv_batch import placeholder_requests
from ._kv_cache import REFUSALS, REQUESTS, SCALE, scales_from_amax
from ._mla_batch import LatentRequest, MlaDecodeShape, Scales, Storage
from ._mla_probes import ordinary, probes
from ._operation import Arguments, Numerics, Operands, Operation
from ._requests import LOGIT_RMS, RESULTS, logit_rms

_SOFTMAX_SCALE = 1 / math.sqrt(128 + formulas.ROPE)  # 128 is a head's size before its weights are absorbed
# These mutants are no faults: FP8 weights and the sums of FP8 matrix units may move a result as far.
_BELOW_FP8 = (
    "`softmax_scale * q_scale` is rounded to bf16",
    "`attention` holds K's scale in bf16",
    "`attention` rounds the scaled q to bf16",
    "`attention` accumulates in bf16",
    "the rotary product is rounded to bf16",
)


def _from_bank(
    storage: Storage, bank: Bank, draw: Draw, shape: MlaDecodeShape, numerics: Numerics
) -> Operands:
    (rows,), provenance = bank.attention(draw, sum(shape.lengths), {"k": shape.head_size})
    (q,), _ = bank.attention(draw, sum(shape.query_counts) * shape.heads, {"q": shape.head_size})
    scale = scales_from_amax(rows, rows, numerics.fmt)[0]
    q = q.astype(F64).reshape(-1, shape.heads, shape.head_size) * (scale * LOGIT_RMS / logit_rms(q, rows))
    parts = (
        np.split(q, np.cumsum(shape.query_counts)[:-1]),
        np.split(rows.astype(F64) / scale, np.cumsum(shape.lengths)[:-1]),
    )
    scales = Scales(_SOFTMAX_SCALE, scale, draw.rng(3).uniform(1, 2))
    arguments = storage.arguments(list(map(LatentRequest, *parts)), scales, shape, numerics.fmt, draw.rng(2))
    return Operands(arguments, provenance)


def _operation(name: str, formula: Callable[..., kp.Value], storage: Storage) -> Operation:
    scales = ["softmax_scale", *["kv_scale"] * storage.fp8_cache, *["q_scale"] * storage.fp8_q]
    operands = {
        "q": kp.activations("tokens", "heads", "head_size", dtype="fp8" if storage.fp8_q else "bf16"),
        "kv_cache": kp.activations(
            "blocks", "block_size", "head_size", dtype="fp8" if storage.fp8_cache else "bf16"
        ),
        **REQUESTS,
        **dict.fromkeys(scales, SCALE),
    }

    def placeholders(shape: MlaDecodeShape, numerics: Numerics) -> Arguments:
        fp8, size = numerics.fmt.dtype, shape.head_size
        q = placeholder((sum(shape.query_counts), shape.heads, size), fp8 if storage.fp8_q else BF16)
        cache = placeholder((*shape.cache[:2], size), fp8 if storage.fp8_cache else BF16)
        return dict(
            zip(operands, (q, cache, *placeholder_requests(shape), *[1.0] * len(scales)), strict=True)
        )

    return kp.operation(operands, harmless=_BELOW_FP8 * storage.fp8_q)(formula)._built_in(
        probes(storage),
        RESULTS,
        placeholders,
        ieee=True,
        name=name,
        shape=MlaDecodeShape,
        from_bank=partial(_from_bank, storage),
        faults="mla:decodes",
        zeroable={"q": (0, 1)},
        refusals=REFUSALS if storage.fp8_cache else {},
        for_behaviour=ordinary(storage),
        swept="every-position-counts",
    )


OPERATIONS = (
    _operation("mla_decode", formulas.decode_bf16, Storage()),
    _operation("mla_decode_fp8", formulas.decode_fp8, Storage(fp8_cache=True)),
    _operation("mla_decode_fp8_q", formulas.decode_fp8_q, Storage(fp8_cache=True, fp8_q=True)),
)
