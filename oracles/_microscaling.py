"""Block formats, in which a run of elements along the last axis shares a scale: MX and NVFP4.

Codes and scales are `uint8`, one to a byte. `_layouts` packs and swizzles them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import _arguments as check
from ._codec import encode_as
from ._formats import E2M1, E2M3, E3M2, E8M0, F32, F64, FORMATS, Format, PowersOfTwo


@dataclass(frozen=True)
class BlockFormat:
    name: str
    element: Format
    size: int  # the elements of a block
    scale: Format | PowersOfTwo


MXFP4 = BlockFormat("mxfp4", E2M1, 32, E8M0)
MX_FORMATS = (
    MXFP4,
    BlockFormat("mxfp6-e2m3", E2M3, 32, E8M0),
    BlockFormat("mxfp6-e3m2", E3M2, 32, E8M0),
    BlockFormat("mxfp8-e4m3", FORMATS["e4m3"], 32, E8M0),
    BlockFormat("mxfp8-e5m2", FORMATS["e5m2"], 32, E8M0),
)
NVFP4 = BlockFormat("nvfp4", E2M1, 16, FORMATS["e4m3"])


@dataclass(frozen=True)
class ScaleRule:
    """A rule for a block's shared exponent.

    With amax = m·2^e and 1 ≤ m < 2, the exponent is e - emax, plus one if m is past the rule's step.
    """

    name: str
    step: Callable[[Format], float]
    is_past: Callable[[np.ndarray, float], np.ndarray]


RULES = {
    rule.name: rule
    for rule in (
        ScaleRule("floor", lambda _: 2.0, np.greater_equal),
        ScaleRule("ceil", lambda _: 1.0, np.greater),
        ScaleRule("rceil", lambda element: element.max / 2.0**element.emax, np.greater),
        ScaleRule("even", lambda element: 2 - 2.0 ** -(element.mantissa_bits + 1), np.greater_equal),
        ScaleRule("even-fp4", lambda _: 1.75, np.greater_equal),
        ScaleRule("half", lambda _: 1.5, np.greater_equal),
    )
}


def shared_scale(amax: np.ndarray, element: Format, rule: ScaleRule) -> np.ndarray:
    """Gives E8M0 codes. An amax that is zero or tiny gets the least, and one that is not finite gets NaN."""
    half, exponent = np.frexp(amax)
    codes = exponent - 1 - element.emax + E8M0.bias + rule.is_past(2 * half, rule.step(element))
    codes = np.where(amax > 0, np.clip(codes, 0, E8M0.nan_code - 1), 0)
    return np.where(np.isfinite(amax), codes, E8M0.nan_code).astype(np.uint8)


def quantize_mx(x: np.ndarray, fmt: BlockFormat, rule: ScaleRule) -> tuple[np.ndarray, np.ndarray]:
    """Gives codes and scales. Elements saturate, and ties round to even."""
    blocks = _blocks(x.astype(F64), fmt)
    scales = shared_scale(np.abs(blocks).max(axis=-1), fmt.element, rule)
    return encode_as(blocks / E8M0.values[scales][..., None], fmt.element).reshape(x.shape), scales


def nvfp4_global_scale(x: np.ndarray) -> float:
    """Gives the float32 g under which the tensor's amax takes the largest code and the largest scale."""
    return float(F32.type(np.abs(x.astype(F64)).max() / (E2M1.max * FORMATS["e4m3"].max)))


def quantize_nvfp4(x: np.ndarray, g: float, least_scale: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Gives codes and scales. The codes are chosen for the rounded scale, and are zeros where that is 0."""
    g = check.scalar("g", g, least=2.0**-149)
    blocks = _blocks(x.astype(F64), NVFP4)
    wanted = np.maximum(np.abs(blocks).max(axis=-1) / (E2M1.max * g), least_scale)
    scales = encode_as(wanted, FORMATS["e4m3"])
    divisors = np.where(scales == 0, np.inf, NVFP4.scale.values[scales] * g)
    return encode_as(blocks / divisors[..., None], E2M1).reshape(x.shape), scales


def dequantize(codes: np.ndarray, scales: np.ndarray, fmt: BlockFormat) -> np.ndarray:
    """Gives each code times its block's scale, exactly, in float64. NVFP4's global scale is the caller's."""
    blocks = _blocks(fmt.element.values[codes], fmt)
    if scales.shape != blocks.shape[:-1]:
        raise ValueError(f"scales must have shape {list(blocks.shape[:-1])}, not {list(scales.shape)}")
    return (blocks * fmt.scale.values[scales][..., None]).reshape(codes.shape)


def _blocks(x: np.ndarray, fmt: BlockFormat) -> np.ndarray:
    return x.reshape(*x.shape[:-1], check.runs(x.shape[-1], fmt.size), fmt.size)
