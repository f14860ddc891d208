"""The exact value of attention."""

from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from .._formats import F64
from .._rounding import round_exactly, round_to, undecided
from .exact_softmax import ExactSoftmax

_RUN = 256  # keys that are summed at once


@dataclass(frozen=True)
class QueryBlock:
    """Some queries against one KV head, in float64. Keys and values are not yet scaled."""

    queries: np.ndarray  # [Q, D]
    keys: np.ndarray  # [L, D]
    values: np.ndarray  # [L, E]
    visible: np.ndarray  # [Q, L]
    softmax_scale: float
    k_scale: float
    v_scale: float
    # How far from each of those elements a sound kernel's own may be, if at all.
    q_slack: np.ndarray | None = None
    k_slack: np.ndarray | None = None
    v_slack: np.ndarray | None = None
    sinks: np.ndarray | None = None  # [Q]: the logits of the last key, which is all zeros, as its value is
    sink_slack: np.ndarray | float = 0.0


def softmax_with_change(
    logits: np.ndarray, error: np.ndarray, visible: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the weights, and by how much each can change when every logit is off by up to its error.

    Changes are taken relative to the largest weight, so a mean o of values v moves by at most
    Σ change × |v - o|.
    """
    logits = np.where(visible, logits, -np.inf)
    top = np.arange(len(logits)), logits.argmax(axis=1)
    gaps = logits - logits[top][:, None]
    error = np.where(visible, error + error[top][:, None], 0.0)
    error[top] = 0.0
    weights = np.exp(gaps)
    change = np.exp(np.minimum(gaps + error, 50.0)) * -np.expm1(-error)
    least_total = np.exp(gaps - error).sum(axis=1, keepdims=True)
    return weights / weights.sum(axis=1, keepdims=True), change / least_total


def finite(values: np.ndarray) -> np.ndarray:
    """Gives the values with zeros for NaN and infinities."""
    return values if (is_finite := np.isfinite(values)).all() else np.where(is_finite, values, 0.0)


def scaled(values: np.ndarray, scale: float) -> np.ndarray:
    return values if scale == 1 else values * scale


def _weighted_mean(weights: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, int]:
    """Gives the mean, and the most additions that a term meets. Summing in runs keeps those few."""
    runs = [slice(start, start + _RUN) for start in range(0, len(values), _RUN)]
    sums = np.sum([weights[:, run] @ values[run] for run in runs], axis=0)
    totals = np.sum([weights[:, run].sum(axis=1, keepdims=True) for run in runs], axis=0)
    return sums / totals, min(len(values), _RUN) + len(runs)


def attend(block: QueryBlock, dtype: np.dtype) -> np.ndarray:
    """Gives the exact result, rounded once."""
    size = block.keys.shape[1]
    scale = block.softmax_scale * block.k_scale  # exact, as both are float32
    # 2^-51 is four times float64's unit roundoff, which leaves room for any platform's exp.
    error = 2.0**-51 * ((size + 4) * abs(scale) * (np.abs(block.queries) @ np.abs(block.keys).T) + 4)
    logits = scale * (block.queries @ block.keys.T)
    if block.sinks is not None:
        logits[:, -1], error[:, -1] = block.sinks, 2.0**-51 * (np.abs(block.sinks) + 4)
    weights, change = softmax_with_change(logits, error, block.visible)
    # A NaN must reach the queries that see it and no others, but 0 × NaN is NaN.
    values = scaled(finite(block.values), block.v_scale)
    mean, depth = _weighted_mean(weights, values)
    if (unusable := ~np.isfinite(block.values)).any():
        mean[(block.visible @ unusable.astype(F64)) > 0] = np.nan
    spread = change + (depth + 4) * 2.0**-51 * weights + 2.0**-900 * block.visible
    radius = spread @ np.abs(values) + spread.sum(axis=1, keepdims=True) * np.abs(mean)
    low, high = round_to(mean - radius, dtype), round_to(mean + radius, dtype)
    result = round_to(mean + 0.0, dtype)
    redo = undecided(low, high) & (radius > 0)
    for query in np.flatnonzero(redo.any(axis=1)):
        seen = block.visible[query]
        sink = Fraction(block.sinks[query]) if block.sinks is not None and seen[-1] else Fraction(0)
        exact = ExactSoftmax(block.queries[query], block.keys[seen], Fraction(scale), sink)
        for d in np.flatnonzero(redo[query]):
            compare = partial(exact.compare, block.values[seen, d], Fraction(block.v_scale))
            result[query, d] = round_exactly(compare, low[query, d], high[query, d])
    return result
