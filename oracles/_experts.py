"""A mixture of experts with MXFP4 weights: its formula, and the oracles that call that on arrays."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Self

import numpy as np

from . import _arguments as check
from ._formats import BF16, E2M1, E8M0, F16, F32, FORMATS
from ._microscaling import MXFP4
from ._tape import values as kp
from ._tape.block_formats import from_bytes
from ._tape.oracle import results_of
from ._tape.values import Value

_SPLIT = 128  # hidden channels in a split of the down product, which a kernel may add to the result alone
DEFAULT_RULES = ("rceil", "rceil")  # the scale rules for x and for the hidden values
_ELEMENTS = {8: "fp8", 4: "fp4"}  # of quantized activations, by their bits


def _silu(gate: Value, up: Value) -> tuple[Value, Value]:
    return gate * kp.sigmoid(gate), up


def _gelu(gate: Value, up: Value) -> tuple[Value, Value]:
    """Gives GELU's tanh approximation, written with a sigmoid as kernels compute it."""
    return gate * kp.sigmoid(math.sqrt(8 / math.pi) * gate * (1 + 0.044715 * gate * gate)), up


def _situ(gate: Value, up: Value) -> tuple[Value, Value]:
    """Gives SiLU's gating with both factors capped softly by a tanh."""
    return 4 * kp.tanh(gate / 4) * kp.sigmoid(gate), 25 * kp.tanh(up / 25)


def _clamped_swiglu(gate: Value, up: Value) -> tuple[Value, Value]:
    """Gives gpt-oss's SwiGLU, which clamps both factors and adds 1 to the linear one."""
    gate, up = kp.minimum(gate, 7), kp.maximum(kp.minimum(up, 7), -7)
    return gate * kp.sigmoid(1.702 * gate), up + 1


# Each gives the two factors of a hidden value.
_ACTIVATIONS = {"silu": _silu, "situ": _situ, "gelu": _gelu, "gpt-oss": _clamped_swiglu}


def activated(activation: str, gate: Value, up: Value) -> Value:
    """Gives the hidden values. They are rounded to float32, since pending errors would blur a later tie."""
    gated, linear = _ACTIVATIONS[activation](gate, up)
    return kp.f32(gated * linear)


@dataclass(frozen=True)
class MoeVariant:
    """What a contract's `variant` says, in words such as `situ-a8`."""

    activation: str = "silu"
    bits: int = 16  # of the activations that meet the weights
    dtype: np.dtype = BF16  # of x and of the result
    ties: str = "even"  # where activations are quantized

    @classmethod
    def of(cls, variant: str | None, ties: str = "even") -> Self:
        words = (variant or "").split("-")
        bits = next((each for each in _ELEMENTS if f"a{each}" in words), 16)
        activation = words[0] if words[0] in _ACTIVATIONS else "silu"
        return cls(activation, bits, F16 if "f16" in words else BF16, ties)


def variant_names(*activations: str) -> list[str]:
    """Gives the name of every variant with these activations or with SiLU, which has no word in a name."""
    words = product(("", *activations), ("", "a8", "a4"), ("", "f16"))
    return ["-".join(filter(None, each)) for each in words if any(each)]


def experts(
    x: Value,
    w1: Value,
    w2: Value,
    w1_scale: Value,
    w2_scale: Value,
    topk_weights: Value,
    topk_ids: np.ndarray,
    *,
    variant: str | None,
    ties: str = "even",
    rules: Any = DEFAULT_RULES,
) -> Value:
    """Gives the weighted sum of each token's experts, whose gate rows come before their up rows.

    `rules` is one pair of scale rules, or a pair for each token.
    """
    mode, n = MoeVariant.of(variant, ties), w2.shape[2]
    gate_up = _may_round(_gate_up(x, w1, w1_scale, topk_ids, mode, rules), mode)
    hidden = activated(mode.activation, gate_up[:, :n], gate_up[:, n:])
    return _combined(_down(hidden, w2, w2_scale, topk_ids, mode, rules), topk_weights, mode)


def gpt_oss_experts(
    x: Value,
    w1: Value,
    w2: Value,
    w1_scale: Value,
    w2_scale: Value,
    w1_bias: Value,
    w2_bias: Value,
    topk_weights: Value,
    topk_ids: np.ndarray,
    *,
    variant: str | None,
    ties: str = "even",
    rules: Any = DEFAULT_RULES,
) -> Value:
    """Does as `experts` does, with biases, and with gate and up rows that alternate."""
    mode, chosen = MoeVariant.of(variant, ties), topk_ids.ravel()
    gate_up = _may_round(_gate_up(x, w1, w1_scale, topk_ids, mode, rules) + w1_bias[chosen], mode)
    hidden = activated("gpt-oss", gate_up[:, ::2], gate_up[:, 1::2])
    first, *others = _down(hidden, w2, w2_scale, topk_ids, mode, rules)
    return _combined([first + w2_bias[chosen], *others], topk_weights, mode)


def _gate_up(x: Value, w1: Value, w1_scale: Value, ids: np.ndarray, mode: MoeVariant, rules: Any) -> Value:
    """Gives the gate and up projections, in one row for each token and each of its experts."""

    def projected(tokens: Value, expert: int) -> Value:
        return kp.dot(tokens, kp.dequantize(w1[expert], w1_scale[expert], (1, MXFP4.size)))

    if mode.bits in _ELEMENTS:
        by_token = np.broadcast_to(rules, (len(ids), 2))[:, 0]
        element, ties = _ELEMENTS[mode.bits], mode.ties
        x = _by_key(x, by_token, lambda x, rule: kp.through_mx(x, element, rule, ties=ties))
    return _by_key(x[np.arange(ids.size) // ids.shape[1]], ids.ravel(), projected)


def _down(
    hidden: Value, w2: Value, w2_scale: Value, ids: np.ndarray, mode: MoeVariant, rules: Any
) -> list[Value]:
    """Gives the down projection as one partial product for each split of the hidden channels."""

    def projected(start: int, hidden: Value, expert: int) -> Value:
        run, blocks = slice(start, start + _SPLIT), slice(start // MXFP4.size, (start + _SPLIT) // MXFP4.size)
        down = kp.dequantize(w2[expert, :, run], w2_scale[expert, :, blocks], (1, MXFP4.size))
        return kp.dot(hidden, down)

    hidden = _may_round(hidden, mode)
    if mode.bits in _ELEMENTS:
        by_row = np.broadcast_to(rules, (len(ids), 2))[:, 1].repeat(ids.shape[1])
        element, ties = _ELEMENTS[mode.bits], mode.ties
        hidden = _by_key(hidden, by_row, lambda hidden, rule: kp.through_mx(hidden, element, rule, ties=ties))
    starts = range(0, hidden.shape[1], _SPLIT)
    return [
        _by_key(hidden[:, each : each + _SPLIT], ids.ravel(), partial(projected, each)) for each in starts
    ]


def _combined(runs: list[Value], topk_weights: Value, mode: MoeVariant) -> Value:
    """Weights the partial products of each token's experts, and sums them as atomic adds may."""
    shares = kp.concatenate([each.reshape(*topk_weights.shape, 1, -1) for each in runs], axis=2)
    weighted = _may_round(_may_round(shares, mode) * topk_weights[:, :, None, None], mode)
    terms = weighted.reshape(shares.shape[0], -1, shares.shape[3]).transpose(1, 2)
    total = kp.atomic_sum(terms, mode.dtype)
    return kp.f16(total) if mode.dtype == F16 else kp.bf16(total)


def _may_round(x: Value, mode: MoeVariant) -> Value:
    """Lets a kernel round a value to the dtype of its result."""
    return kp.f16(x, optional=True) if mode.dtype == F16 else kp.bf16(x, optional=True)


def _by_key(rows: Value, keys: np.ndarray, function: Callable[[Value, Any], Value]) -> Value:
    """Applies the function to all rows that share a key, and puts its results in the order of the rows."""
    distinct = np.unique(keys).tolist()
    if len(distinct) == 1:
        return function(rows, distinct[0])
    sorted_rows = kp.concatenate([function(rows[np.flatnonzero(keys == key)], key) for key in distinct], 0)
    return sorted_rows[keys.argsort(kind="stable").argsort()]


def unpacked(operands: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Gives the operands with FP4 and E8M0 in their own dtypes. Raises ValueError if they do not fit."""
    m, k = check.array("x", operands["x"], ("M", "K"), BF16, F16).shape
    count, _, half = check.array("w2", operands["w2"], ("E", k, "N/2"), np.dtype(np.uint8)).shape
    ids, n = check.integers("topk_ids", operands["topk_ids"], (m, "top_k")), 2 * half
    if ids.min() < 0 or ids.max() >= count:
        raise ValueError(f"topk_ids must lie from 0 to {count - 1}, not from {ids.min()} to {ids.max()}")
    blocks = [check.runs(size, MXFP4.size) for size in (k, n)]
    coded = {
        "w1": ((count, 2 * n, k // 2), E2M1.dtype),
        "w2": ((count, k, half), E2M1.dtype),
        "w1_scale": ((count, 2 * n, blocks[0]), E8M0.dtype),
        "w2_scale": ((count, k, blocks[1]), E8M0.dtype),
    }
    checked = dict(operands, topk_ids=ids)
    for name, (shape, dtype) in coded.items():
        checked[name] = from_bytes(check.array(name, operands[name], shape, np.dtype(np.uint8)), dtype)
    for name, sides in (("topk_weights", ids.shape), ("w1_bias", (count, 2 * n)), ("w2_bias", (count, k))):
        if name in operands:
            check.array(name, operands[name], sides, F32)
    return checked


def moe_mxfp4(
    x: np.ndarray,
    w1: np.ndarray,
    w2: np.ndarray,
    w1_scale: np.ndarray,
    w2_scale: np.ndarray,
    topk_weights: np.ndarray,
    topk_ids: np.ndarray,
    *,
    variant: str | None = None,
    rules: tuple[str, str] = DEFAULT_RULES,
) -> np.ndarray:
    """Gives the weighted sum of each token's experts.

    `rules` has the scale rules by which x and the hidden values are quantized, if the variant does that.
    """
    weights = {"w1": w1, "w2": w2, "w1_scale": w1_scale, "w2_scale": w2_scale}
    operands = {"x": x, **weights, "topk_weights": topk_weights, "topk_ids": topk_ids}
    return _result(experts, operands, variant, variant_names("situ", "gelu"), rules)


def moe_mxfp4_gpt_oss(
    x: np.ndarray,
    w1: np.ndarray,
    w2: np.ndarray,
    w1_scale: np.ndarray,
    w2_scale: np.ndarray,
    w1_bias: np.ndarray,
    w2_bias: np.ndarray,
    topk_weights: np.ndarray,
    topk_ids: np.ndarray,
    *,
    variant: str | None = None,
    rules: tuple[str, str] = DEFAULT_RULES,
) -> np.ndarray:
    """Gives `moe_mxfp4` for gpt-oss's experts, with biases, alternating gate and up rows and a clamp."""
    weights = {"w1": w1, "w2": w2, "w1_scale": w1_scale, "w2_scale": w2_scale}
    biases = {"w1_bias": w1_bias, "w2_bias": w2_bias}
    operands = {"x": x, **weights, **biases, "topk_weights": topk_weights, "topk_ids": topk_ids}
    return _result(gpt_oss_experts, operands, variant, variant_names(), rules)


def _result(
    formula: Callable[..., Value],
    operands: Mapping[str, np.ndarray],
    variant: str | None,
    variants: list[str],
    rules: tuple[str, str],
) -> np.ndarray:
    if variant not in (None, *variants):
        raise ValueError(f"variant must be one of {', '.join(variants)}, not {variant!r}")
    check.array("x", operands["x"], ("M", "K"), MoeVariant.of(variant).dtype)
    bound = partial(formula, variant=variant, rules=rules)
    return results_of(bound, FORMATS["e4m3"], None, **unpacked(operands))[0]
