"""Quantizing bfloat16 to the block formats: MXFP4, MXFP8, NVFP4, and FP8 under power-of-two scales."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from . import _arguments as check
from ._formats import BF16, F32, get_format
from ._microscaling import MXFP4, NVFP4
from ._quantizers import BLOCK, Pair
from ._tape import values as kp
from ._tape.block_formats import to_bytes
from ._tape.oracle import results_of
from ._tape.values import Value

# NVFP4's scale rules, by the least scale that each gives a block which is not all zeros.
LEAST_SCALES = {"least-zero": 0.0, "least-subnormal": 2.0**-9, "least-normal": 2.0**-6}


def mxfp4(x: Value, *, scale_rule: str, ties: str) -> tuple[Value, Value]:
    return kp.quantize_mx(x, "fp4", scale_rule, ties=ties)


def mxfp8(x: Value, *, scale_rule: str, ties: str) -> tuple[Value, Value]:
    return kp.quantize_mx(x, "fp8", scale_rule, ties=ties)


def ue8m0(x: Value, *, scale_rule: str, ties: str) -> tuple[Value, Value]:
    """Gives FP8 codes, and a float32 power of two as the scale of each 128 columns."""
    return kp.quantize_mx(x, "fp8", scale_rule, block=BLOCK, ties=ties, scale_dtype="f32")


def nvfp4(
    x: Value, global_scale: Value, *, scale_rule: str, ties: str, variant: str | None
) -> tuple[Value, Value]:
    """Gives FP4 codes and FP8 scales. The codes are chosen for the scales after their rounding.

    A block of zeros may have any scale, and a block whose scale is 0 may have any codes.
    """
    if scale_rule not in LEAST_SCALES:
        raise ValueError(f"NVFP4's scale rules are {', '.join(LEAST_SCALES)}, not {scale_rule!r}")
    g = 1 / global_scale if variant == "inverse" else global_scale
    blocks, g = kp.in_blocks(x, NVFP4.size), kp.provided(g, g > 0)
    amax = kp.max(abs(blocks))
    finite = kp.provided(amax, amax < math.inf)
    wanted = finite / (6 * g)
    scale = kp.fp8(kp.free_unless(kp.maximum(wanted, LEAST_SCALES[scale_rule]), amax > 0, 0, 448))
    quotient = kp.free_unless(blocks / (scale * g)[..., None], scale[..., None] > 0, -6, 6)
    codes = kp.fp4(kp.provided(quotient, amax[..., None] < math.inf), ties=ties)
    return kp.from_blocks(codes, x.shape[-1]), scale


def quantize_mxfp4(x: np.ndarray, *, scale_rule: str = "floor", ties: str = "even") -> Pair:
    """Gives E2M1 codes [M, K / 2], with the even element in the low nibble, and E8M0 scales [M, K / 32]."""
    return _quantize(partial(mxfp4, scale_rule=scale_rule, ties=ties), x, MXFP4.size)


def quantize_mxfp8(
    x: np.ndarray, *, fmt: str = "e4m3", scale_rule: str = "floor", ties: str = "even"
) -> Pair:
    """Gives FP8 codes [M, K] and E8M0 scales [M, K / 32]."""
    return _quantize(partial(mxfp8, scale_rule=scale_rule, ties=ties), x, MXFP4.size, fmt)


def quantize_group128_ue8m0(x: np.ndarray, *, fmt: str = "e4m3") -> Pair:
    """Gives FP8 codes [M, K] and float32 scales [M, K / 128], which are rounded up to powers of two."""
    return _quantize(partial(ue8m0, scale_rule="rceil", ties="even"), x, BLOCK, fmt)


def quantize_nvfp4(
    x: np.ndarray, global_scale: np.ndarray, *, scale_rule: str = "least-zero", ties: str = "even"
) -> Pair:
    """Gives E2M1 codes [M, K / 2] and E4M3 scales [M, K / 16]. A value is code × scale × `global_scale`."""
    global_scale = check.array("global_scale", global_scale, (1,), F32)
    check.scalar("global_scale", global_scale[0], least=2.0**-149)
    formula = partial(nvfp4, scale_rule=scale_rule, ties=ties, variant=None)
    return _quantize(formula, x, NVFP4.size, global_scale=global_scale)


def _quantize(
    formula: Callable[..., tuple[Value, Value]],
    x: np.ndarray,
    size: int,
    fmt: str = "e4m3",
    **more: np.ndarray,
) -> Pair:
    x = check.array("x", x, ("M", "K"), BF16)
    check.runs(x.shape[1], size)
    codes, scale = results_of(formula, get_format(fmt), None, x=x, **more)
    return to_bytes(codes), scale if scale.dtype == F32 else to_bytes(scale)
