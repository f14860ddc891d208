"""The operations `mla_store` and `mla_store_fp8`. Their operands are the KV store's keys, cut in two."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles._formats import BF16, F64
from kernelproof.oracles._kv_store import APPROXIMATE, RECIPROCAL
from kernelproof.oracles._mla import ROPE, store_bf16, store_fp8
from kernelproof.oracles._rounding import bits

from . import _formula as kp
from . import _kv_store
from ._formula.definition import placeholder
from ._formula.reference import OutputSpec
from ._kv_cache import REFUSALS, SCALE, SLOTS
from ._mla_batch import HeadSize
from ._operation import Arguments, Numerics, Operands, Operation

(_KV_STORE,) = _kv_store.OPERATIONS


class MlaStoreShape(_kv_store.KvStoreShape):
    """Tokens that each have one row in the cache."""

    kv_heads: Annotated[int, Field(ge=1, le=1, exclude=True)] = 1
    head_size: HeadSize = 512 + ROPE
    dtype: Literal["bf16"] = "bf16"


def _in_fp8(arguments: Arguments) -> Arguments:
    """Turns the KV store's arguments into those of `mla_store_fp8`."""
    kv_c, k_pe = (each.copy() for each in np.split(arguments["k"][:, 0], [-ROPE], axis=1))
    cache, slots, scale = (arguments[name] for name in ("k_cache", "slot_mapping", "k_scale"))
    return {"kv_c": kv_c, "k_pe": k_pe, "kv_cache": cache[:, :, 0], "slot_mapping": slots, "scale": scale}


def _in_bf16(arguments: Arguments) -> Arguments:
    """Gives those of `mla_store`. The cache's old values get full mantissas, so that a rounded one shows."""
    operands = {name: x for name, x in _in_fp8(arguments).items() if name != "scale"}
    codes = operands["kv_cache"]
    if not any(codes.strides):  # it is a placeholder
        return operands | {"kv_cache": placeholder(codes.shape, BF16)}
    table = (np.arange(256, dtype=np.uint8).view(codes.dtype).astype(F64) * 1.37).astype(BF16)
    return operands | {"kv_cache": table[bits(codes)]}


def _operation(name: str, fp8: bool) -> Operation:
    convert = _in_fp8 if fp8 else _in_bf16

    def converted(build: Callable[..., Arguments]) -> Callable[..., Arguments]:
        return lambda *given: convert(build(*given))

    def from_bank(bank: Bank, draw: Draw, shape: MlaStoreShape, numerics: Numerics) -> Operands:
        operands = _KV_STORE.from_bank(bank, draw, shape, numerics)
        return replace(operands, arguments=convert(operands.arguments))

    operands = {
        "kv_c": kp.activations("tokens", "latent"),
        "k_pe": kp.activations("tokens", ROPE),
        "kv_cache": kp.activations("blocks", "block_size", "head_size", dtype="fp8" if fp8 else "bf16"),
        "slot_mapping": SLOTS,
        **({"scale": SCALE} if fp8 else {}),
    }
    formula: Any = store_fp8 if fp8 else store_bf16
    definition = kp.operation(
        operands,
        in_place=["kv_cache"],
        variants=(*RECIPROCAL, *APPROXIMATE) if fp8 else (),
        harmless=_KV_STORE.formula.harmless,
    )(formula)
    kept = (each for each in _KV_STORE.probes if fp8 or "scale" not in each.name)
    return definition._built_in(
        [replace(each, build=converted(each.build)) for each in kept],
        [OutputSpec("kv_cache", ("block", "slot", "channel"), True, APPROXIMATE)],
        converted(_kv_store.placeholders),
        ieee=True,
        name=name,
        shape=MlaStoreShape,
        from_bank=from_bank,
        faults=f"mla:{name}",
        zeroable={"kv_c": (0, 1), "k_pe": (0, 1)},
        refusals=REFUSALS if fp8 else {},
        swept=_KV_STORE.swept,
    )


OPERATIONS = (_operation("mla_store", False), _operation("mla_store_fp8", True))
