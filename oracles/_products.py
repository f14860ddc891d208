"""The operations around a matrix product: their formulas, and the oracles that call those on arrays."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _arguments as check
from ._envelope import TINY
from ._formats import BF16, F32, get_format
from ._quantizers import BLOCK, GROUP
from ._tape import values as kp
from ._tape.oracle import results_of
from ._tape.values import Block, Value


class _Codes(NamedTuple):
    """Describes an operand of FP8 codes by the letters of its dimensions."""

    dims: str


class _Scales(NamedTuple):
    """Describes the scales of an FP8 matrix by the letter of its rows and by their block."""

    rows: str
    block: Block


_CODES, _BY_ROW, _BY_GROUP = _Codes("NK"), _Scales("N", (1, None)), _Scales("N", (1, GROUP))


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
    """Gives the up projection of the RMS norm of `routed`, plus `shared`."""
    h = rms_norm(routed, rms_weight, epsilon)
    projected = kp.bf16(kp.dot(h, up_weight))
    return kp.bf16(projected + shared)


def fp8_tail(
    routed: Value, shared: Value, rms_weight: Value, up_weight: Value, up_scale: Value, epsilon: Value
) -> Value:
    return tail(routed, shared, rms_weight, kp.dequantize(up_weight, up_scale), epsilon)


def gated(hidden: Value, gate_weight: Value, attention: Value) -> Value:
    """Gives the attention times the sigmoid of a projection of the hidden state."""
    logit = kp.bf16(kp.dot(hidden, gate_weight))
    # No bfloat16 logit has a sigmoid near enough to a rounding boundary for float64, or the platform's
    # exp, to matter. The tests try them all.
    gate = kp.bf16(kp.sigmoid(logit))
    return kp.bf16(gate * attention)


def gemm_row(x: np.ndarray, weight: np.ndarray, scale: np.ndarray, *, fmt: str = "e4m3") -> np.ndarray:
    """Gives bf16(x · dequantᵀ) for a `prepack_row` pair."""
    return _result(gemm, (x, weight, scale), ("MK", _CODES, _BY_ROW), fmt)


def gemm_group64(x: np.ndarray, weight: np.ndarray, scale: np.ndarray, *, fmt: str = "e4m3") -> np.ndarray:
    """Gives bf16(x · dequantᵀ) for a `prepack_group64` pair."""
    return _result(gemm, (x, weight, scale), ("MK", _CODES, _BY_GROUP), fmt)


def kda_input(hidden: np.ndarray, weight: np.ndarray, scale: np.ndarray, *, fmt: str = "e4m3") -> np.ndarray:
    """Gives `gemm_group64`, with N padded by zeros to a multiple of 16."""
    return _result(padded_gemm, (hidden, weight, scale), ("MK", _CODES, _BY_GROUP), fmt)


def gemm_w8a8(
    x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray, *, fmt: str = "e4m3"
) -> np.ndarray:
    """Gives bf16(dequant(x) · dequant(weight)ᵀ), with scales [M] for the tokens and [N] for the channels."""
    layouts = _Codes("MK"), _CODES, _Scales("M", (1, None)), _BY_ROW
    return _result(w8a8, (x, weight, x_scale, weight_scale), layouts, fmt)


def gemm_w8a8_block(
    x: np.ndarray, weight: np.ndarray, x_scale: np.ndarray, weight_scale: np.ndarray, *, fmt: str = "e4m3"
) -> np.ndarray:
    """Gives `gemm_w8a8` with scales [M, K / 128] for x and [⌈N / 128⌉, K / 128] for the weights."""
    layouts = _Codes("MK"), _CODES, _Scales("M", (1, BLOCK)), _Scales("N", (BLOCK, BLOCK))
    return _result(w8a8, (x, weight, x_scale, weight_scale), layouts, fmt)


def latent_tail_bf16(
    routed: np.ndarray, shared: np.ndarray, rms_weight: np.ndarray, up_weight: np.ndarray, epsilon: float
) -> np.ndarray:
    """Gives bf16(bf16(h · up_weightᵀ) + shared), for h = bf16(routed × rms_weight / √(mean(routed²) + ε))."""
    return _result(tail, (routed, shared, rms_weight, up_weight, epsilon), ("MK", "MN", "K", "NK", ""))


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
    """Gives `latent_tail_bf16` for a `prepack_row` pair."""
    operands = routed, shared, rms_weight, up_weight, up_scale, epsilon
    return _result(fp8_tail, operands, ("MK", "MN", "K", _CODES, _BY_ROW, ""), fmt)


def mla_gate(hidden: np.ndarray, gate_weight: np.ndarray, attention: np.ndarray) -> np.ndarray:
    """Gives bf16(bf16(sigmoid(bf16(hidden · gate_weightᵀ))) × attention)."""
    return _result(gated, (hidden, gate_weight, attention), ("MK", "NK", "MN"))


def normalize(routed: np.ndarray, rms_weight: np.ndarray, epsilon: float) -> np.ndarray:
    """Gives the tail's h, from which banks derive operands that are the same on every machine."""
    return _result(rms_norm, (routed, rms_weight, epsilon), ("MK", "K", ""))


def project(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Gives bf16(x · weightᵀ), from which banks derive operands too."""
    return _result(lambda x, weight: kp.bf16(kp.dot(x, weight)), (x, weight), ("MK", "NK"))


def _result(
    formula: Callable[..., Value],
    given: Sequence[Any],
    layouts: Sequence[str | _Codes | _Scales],
    fmt: str = "e4m3",
) -> np.ndarray:
    """Checks each operand against its layout, and evaluates the formula.

    A string has the letters of a bfloat16 tensor's dimensions, and the empty string stands for a number.
    """
    fp8, names = get_format(fmt), inspect.signature(formula).parameters
    operands, sizes, blocks = dict(zip(names, given, strict=True)), dict[str, int](), {}
    # The matrices that are multiplied come first, so that they tell the sizes which the others must have.
    for name, layout in sorted(zip(names, layouts, strict=True), key=lambda each: each[1] == "MN"):
        if isinstance(layout, _Scales):
            (height, width), blocks[name] = layout.block, layout.block
            shape = (
                -(-sizes[layout.rows] // (height or 1)),
                *([check.runs(sizes["K"], width)] if width else []),
            )
            operands[name] = check.array(name, operands[name], shape, F32)
        elif not (dims := layout.dims if isinstance(layout, _Codes) else layout):
            operands[name] = check.scalar(name, operands[name], least=TINY)
        else:
            wanted = tuple(sizes.get(dim, dim) for dim in dims)
            if isinstance(layout, _Codes):
                operands[name] = check.codes(name, operands[name], fp8, wanted).view(fp8.dtype)
            else:
                operands[name] = check.array(name, operands[name], wanted, BF16)
            sizes.update(zip(dims, operands[name].shape, strict=True))
    return results_of(formula, fp8, blocks, **operands)[0]
