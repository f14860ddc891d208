"""Kimi-K3's MLA output gate."""

import numpy as np

from . import _arguments as check
from ._dot import Weights, dot, dot_interval
from ._envelope import FEW_ULPS, TINY, UNIT, Accumulator, Envelope, enclose, round_outward
from ._formats import BF16, F64
from ._rounding import round_to


def mla_gate(hidden: np.ndarray, gate_weight: np.ndarray, attention: np.ndarray) -> np.ndarray:
    """bf16(bf16(sigmoid(bf16(hidden · gate_weightᵀ))) × attention)."""
    hidden = check.array("hidden", hidden, ("M", "K"), BF16)
    weights = Weights.plain("gate_weight", gate_weight, hidden.shape[1])
    attention = check.array("attention", attention, (len(hidden), len(weights.data)), BF16)
    return _gated(dot(hidden, weights), attention)


def gate_envelope(
    hidden: np.ndarray, weights: Weights, attention: np.ndarray, accumulator: Accumulator
) -> Envelope:
    logit, *interval = dot_interval(hidden, weights, accumulator)
    low, high = (end.astype(F64) for end in round_outward(interval[0], interval[1], BF16))
    gates = round_outward(
        sigmoid(low) * (1 - sigmoid_error(low)), sigmoid(high) * (1 + sigmoid_error(high)), BF16
    )
    factor = attention.astype(F64)
    flushed = np.where(np.abs(factor) < TINY, 0.0, factor)
    ends = [gate.astype(F64) * each for gate in gates for each in (factor, flushed)]
    return enclose(_gated(logit, attention), np.min(ends, axis=0), np.max(ends, axis=0))


def _gated(logit: np.ndarray, attention: np.ndarray) -> np.ndarray:
    # No bfloat16 logit has a sigmoid near enough to a rounding boundary for float64, or the platform's
    # exp, to matter. The tests try them all.
    with np.errstate(invalid="ignore"):
        gate = round_to(sigmoid(logit.astype(F64)), BF16)
        return round_to(gate.astype(F64) * attention.astype(F64), BF16)


def sigmoid(logit: np.ndarray) -> np.ndarray:
    small = np.exp(-np.abs(logit))
    return np.where(logit < 0, small, 1.0) / (1 + small)


def sigmoid_error(logit: np.ndarray) -> np.ndarray:
    """The relative error of a float32 sigmoid: exp by way of exp2, a sum, a division and a product."""
    return 2 * FEW_ULPS + (2 + 2 * np.clip(-logit, 1, 128)) * UNIT
