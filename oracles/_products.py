"""The operations around a matrix product: their formulas, and the oracles that call those on arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import _arguments as check
from ._envelope import TINY
from ._formats import BF16, F32, get_format
from ._quantizers import BLOCK, GROUP
from ._tape import values as kp
from ._tape.oracle import results_of
from ._tape.values import Block, Value

BY_ROW: Block = (1, None)
BY_GROUP: Block = (1, GROUP)


def gemm(x: Value, weight: Value, scale: Value) -> Value:
    weight = kp.dequantize(weight, scale)
    return kp.bf16(kp.dot(x, weight))


def padded_gemm(hidden: Value, weight: Value, scale: Value) -> Value:
    return kp.pad(gemm(hidden, weight, scale), -(-weight.shape[0] // 16) * 16)


def w8a8(x: Value, weight: Value, x_scale: Value, weight_scale: Value) -> Value:
    x, weight = kp.dequantize(x, x_scale), kp.dequantize(weight, weight_scale)
    return kp.bf16(kp.dot(x, weight))


def rms_norm(routed: Value, rms_weight: Value, epsilon: Value) -> Value:
    mean_square = kp.sum(routed * routed) / routed.shape[-1]
    root = kp.sqrt(mean_square + epsilon)
    h = routed * rms_weight / root[..., None]
    return kp.bf16(h)


def tail(routed: Value, shared: Value, rms_weight: Value, up_weight: Value, epsilon: Value) -> Value:
    h = rms_norm(routed, rms_weight, epsilon)
    projected = kp.bf16(kp.dot(h, up_weight))
    return kp.bf16(projected + shared)


def fp8_tail(
    routed: Value, shared: Value, rms_weight: Value, up_weight: Value, up_scale: Value, epsilon: Value
) -> Value:
    return tail(routed, shared, rms_weight, kp.dequantize(up_weight, up_scale), epsilon)


def gated(hidden: Value, gate_weight: Value, attention: Value) -> Value:
    logit = kp.bf16(kp.dot(hidden, gate_weight))
    # No bfloat16 logit has a sigmoid near enough to a rounding boundary for float64, or the platform's
    # exp, to matter. The tests try them all.
    gate = kp.bf16(kp.sigmoid(logit))
    return kp.bf16(gate * attention)


def gemm_row(x: np.ndarray, weight: np.ndarray, scale: np.ndarray, *, fmt: str = "e4m3") -> np.ndarray:
    """bf16(x · dequantᵀ) for a `prepack_row` pair."""
    x = check.array("x", x, ("M", "K"), BF16)
    return _result(gemm, fmt, {"scale": BY_ROW}, x=x, **_pair(x, fmt, BY_ROW, weight=weight, scale=scale))


def gemm_group64(x: np.ndarray, weight: np.ndarray, scale: np.ndarray, *, fmt: str = "e4m3") -> np.ndarray:
    """bf16(x · dequantᵀ) for a `prepack_group64` pair."""
    x = check.array("x", x, ("M", "K"), BF16)
    return _result(gemm, fmt, {"scale": BY_GROUP}, x=x, **_pair(x, fmt, BY_GROUP, weight=weight, scale=scale))


def kda_input(hidden: np.ndarray, weight: np.ndarray, scale: np.ndarray, *, fmt: str = "e4m3") -> np.ndarray:
    """`gemm_group64`, with N padded by zeros to a multiple of 16."""
    hidden = check.array("hidden", hidden, ("M", "K"), BF16)
    pair = _pair(hidden, fmt, BY_GROUP, weight=weight, scale=scale)
    return _result(padded_gemm, fmt, {"scale": BY_GROUP}, hidden=hidden, **pair)


def gemm_w8a8(
    x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray, *, fmt: str = "e4m3"
) -> np.ndarray:
    """bf16(dequant(x) · dequant(weight)ᵀ), with scales [M] for the tokens and [N] for the channels."""
    return _w8a8(x, weight, x_scale, weight_scale, fmt, {"x_scale": BY_ROW, "weight_scale": BY_ROW})


def gemm_w8a8_block(
    x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray, *, fmt: str = "e4m3"
) -> np.ndarray:
    """The same, with scales [M, K / 128] for the tokens and [⌈N / 128⌉, K / 128] for the weights."""
    return _w8a8(
        x, weight, x_scale, weight_scale, fmt, {"x_scale": (1, BLOCK), "weight_scale": (BLOCK, BLOCK)}
    )


def latent_tail_bf16(
    routed: np.ndarray, shared: np.ndarray, rms_weight: np.ndarray, up_weight: np.ndarray, epsilon: float
) -> np.ndarray:
    """bf16(bf16(h · up_weightᵀ) + shared), where h = bf16(routed × rms_weight × rsqrt(mean(routed²) + ε))."""
    routed, rms_weight, epsilon = _norm_operands(routed, rms_weight, epsilon)
    up_weight = check.array("up_weight", up_weight, ("N", routed.shape[1]), BF16)
    shared = check.array("shared", shared, (len(routed), len(up_weight)), BF16)
    return _result(
        tail, routed=routed, shared=shared, rms_weight=rms_weight, up_weight=up_weight, epsilon=epsilon
    )


def latent_tail_fp8(
    routed: np.ndarray,
    shared: np.ndarray,
    rms_weight: np.ndarray,
    up_weight: np.ndarray,
    up_scale: np.ndarray,
    epsilon: float,
    *,
    fmt: str = "e4m3",
) -> np.ndarray:
    """`latent_tail_bf16` for a `prepack_row` pair."""
    routed, rms_weight, epsilon = _norm_operands(routed, rms_weight, epsilon)
    pair = _pair(routed, fmt, BY_ROW, up_weight=up_weight, up_scale=up_scale)
    shared = check.array("shared", shared, (len(routed), len(up_weight)), BF16)
    first = {"routed": routed, "shared": shared, "rms_weight": rms_weight}
    return _result(fp8_tail, fmt, {"up_scale": BY_ROW}, **first, **pair, epsilon=epsilon)


def mla_gate(hidden: np.ndarray, gate_weight: np.ndarray, attention: np.ndarray) -> np.ndarray:
    """bf16(bf16(sigmoid(bf16(hidden · gate_weightᵀ))) × attention)."""
    hidden = check.array("hidden", hidden, ("M", "K"), BF16)
    gate_weight = check.array("gate_weight", gate_weight, ("N", hidden.shape[1]), BF16)
    attention = check.array("attention", attention, (len(hidden), len(gate_weight)), BF16)
    return _result(gated, hidden=hidden, gate_weight=gate_weight, attention=attention)


def normalize(routed: np.ndarray, rms_weight: np.ndarray, epsilon: float) -> np.ndarray:
    """Gives the tail's h, from which banks derive operands that are the same on every machine."""
    routed, rms_weight, epsilon = _norm_operands(routed, rms_weight, epsilon)
    return _result(rms_norm, routed=routed, rms_weight=rms_weight, epsilon=epsilon)


def project(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Gives bf16(x · weightᵀ), for the same use."""
    weight = check.array("weight", weight, ("N", x.shape[1]), BF16)
    return _result(lambda x, weight: kp.bf16(kp.dot(x, weight)), x=x, weight=weight)


def _result(
    formula: Callable[..., Value],
    fmt: str = "e4m3",
    blocks: Mapping[str, Block] | None = None,
    **operands: Any,
) -> np.ndarray:
    return results_of(formula, get_format(fmt), blocks, **operands)[0]


def _pair(x: np.ndarray, fmt: str, block: Block, /, **pair: np.ndarray) -> dict[str, np.ndarray]:
    """Checks the codes that are to meet x, and then their scales."""
    (name, codes), (scale_name, scale) = pair.items()
    row, (height, width) = get_format(fmt), block
    codes = check.codes(name, codes, row, ("N", x.shape[1])).view(row.dtype)
    shape = (-(-len(codes) // (height or 1)), *([check.runs(x.shape[1], width)] if width else []))
    return {name: codes, scale_name: check.array(scale_name, scale, shape, F32)}


def _w8a8(
    x: np.ndarray,
    weight: np.ndarray,
    x_scale: np.ndarray,
    weight_scale: np.ndarray,
    fmt: str,
    blocks: Mapping[str, Block],
) -> np.ndarray:
    x = check.codes("x", x, get_format(fmt), ("M", "K"))
    x, x_scale = _pair(x, fmt, blocks["x_scale"], x=x, x_scale=x_scale).values()
    weight, weight_scale = _pair(
        x, fmt, blocks["weight_scale"], weight=weight, weight_scale=weight_scale
    ).values()
    return _result(w8a8, fmt, blocks, x=x, weight=weight, x_scale=x_scale, weight_scale=weight_scale)


def _norm_operands(
    routed: np.ndarray, rms_weight: np.ndarray, epsilon: float
) -> tuple[np.ndarray, np.ndarray, float]:
    routed = check.array("routed", routed, ("M", "K"), BF16)
    rms_weight = check.array("rms_weight", rms_weight, (routed.shape[1],), BF16)
    return routed, rms_weight, check.scalar("epsilon", epsilon, least=TINY)
