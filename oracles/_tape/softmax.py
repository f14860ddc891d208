"""A softmax with the freedoms of flash attention: a running maximum, and weights that are rounded."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from .._envelope import ACCUMULATORS, BF16_UNIT, FEW_ULPS, UNIT, Accumulator
from .._formats import F64
from .._rounding import bits, round_to
from .bounds import Bounds, in_float32, settle
from .dot import dot
from .packed import Packed

_EQUAL_LOGITS_ERROR = 2.0**-13  # the most by which float32 errors set the weights of equal logits apart
_MASKED_GAP = 3e4  # a logit this far below both zero and its row's largest is masked


def softmax(logits: Bounds, mask: float | None) -> Bounds:
    """Gives the range of a softmax along the last axis.

    `mask` is a finite number that stands for minus infinity. A kernel may have its own, so a row whose logits
    are large enough to tell the two apart is not judged.
    """
    x, count = settle(logits), logits.value.shape[-1]
    top = x.value.max(axis=-1, keepdims=True)
    # A mask of the dtype's least value may overflow, to the same effect.
    hidden = x.value < np.minimum(top, 0) - _MASKED_GAP
    x = Bounds(
        x.value,
        np.where(hidden, np.fmin(x.low, x.value), x.low),
        np.where(hidden, np.fmax(x.high, x.value), x.high),
    )
    # A scale, log2(e) and the maximum each round something of a logit's size. Each rise of the running
    # maximum costs one more exponential.
    rounding = 2 * UNIT * (np.nan_to_num(x.magnitude, nan=np.nan, posinf=0) + np.abs(top))
    error = rounding + FEW_ULPS * (4 + np.sqrt(count) / 4)
    least, most = x.low - error, x.high + error
    low, high = _share(least, most), _share(most, least)
    # The largest weight need not be 1 before it is rounded, while the total has it unrounded.
    slack = np.minimum(rounding, BF16_UNIT) + 2 * FEW_ULPS
    slack = slack + 2 * ACCUMULATORS["float32"].relative_error(count)
    weights = np.exp(x.value - top)
    result = in_float32(weights / weights.sum(axis=-1, keepdims=True), low * (1 - slack), high * (1 + slack))
    return result.unjudged(np.abs(top) > abs(mask) / 4) if mask else result


def _share(own: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Gives each element's weight if its logit is `own`, and the rest of its row has those of `others`.

    Each sum is taken beside its own largest term, as the two ends of a logit may be far apart.
    """
    is_top = np.arange(own.shape[-1]) == others.argmax(axis=-1, keepdims=True)
    rest = np.where(is_top, -np.inf, others)
    top, second = (each.max(axis=-1, keepdims=True).clip(np.finfo(float).min) for each in (others, rest))
    terms = np.exp(others - top)
    totals = np.where(
        is_top, np.exp(rest - second).sum(-1, keepdims=True), terms.sum(-1, keepdims=True) - terms
    )
    odds = np.exp(np.where(is_top, second, top) - own + np.log(totals))
    return np.where(own == -np.inf, 0.0, 1 / (1 + odds))


def weighted_sum(
    weights: Bounds, values: Bounds | Packed, accumulator: Accumulator, dtype: np.dtype
) -> Bounds:
    """Gives weights · valuesᵀ, where a kernel may round the weights to `dtype` before or after normalizing.

    The errors add up as a random walk does, except that nearly equal weights round together. In a row whose
    weights are all equal, they are one factor of the result.
    """
    p, limits = settle(weights), ml_dtypes.finfo(dtype)
    values = values.columns() if isinstance(values, Packed) else values
    total = p.magnitude.sum(axis=-1, keepdims=True)
    # A weight that is 1 has nothing to round.
    share = np.minimum(float(limits.eps) / 2, np.maximum(np.abs(1 - p.low), np.abs(1 - p.high)))
    underflow = np.minimum(p.magnitude, float(limits.smallest_subnormal) / 2 * np.maximum(total, 1))
    rounding, centre, width = (
        np.maximum(p.magnitude * share, underflow),
        (p.low + p.high) / 2,
        (p.high - p.low) / 2,
    )
    sums = dot(Bounds(p.value, centre, centre), values, accumulator)
    worst = (rounding + width) @ values.magnitude.mT
    variances = _alike(p.magnitude, dtype) * ((4 * rounding) ** 2 + (6 * width) ** 2)  # six deviations each
    apart = np.minimum(worst, np.sqrt(variances @ (values.magnitude**2).mT))
    is_flat = _is_flat(p.value) & _is_flat(p.low) & _is_flat(p.high)
    apart = np.where(
        is_flat, np.minimum(width, _EQUAL_LOGITS_ERROR * p.magnitude) @ values.magnitude.mT, apart
    )
    # What all weights share, as when the total is that of the rounded ones, is a factor of the result.
    size = sums.magnitude / np.where(total > 0, total, 1)
    slack = apart + (rounding + width).sum(-1, keepdims=True) * size
    # Only truncation moves unequal weights alike, and that is toward zero. So the range is narrower away
    # from zero, which exposes a total that is kept in 16 bits.
    mean = sums.value / np.where(total > 0, total, 1)
    squares = variances @ (values.magnitude**2).mT + mean**2 * variances.sum(-1, keepdims=True)
    followed = np.sqrt(np.abs(squares - 2 * mean * (variances @ values.value.mT)))
    at_random = np.maximum(apart, followed) + (width + underflow).sum(-1, keepdims=True) * size
    outward = np.where(is_flat, slack, np.minimum(slack, at_random))
    low = sums.low - np.where(sums.high < -slack, outward, slack)
    return replace(sums, low=low, high=sums.high + np.where(sums.low > slack, outward, slack))


def rounding_together(weights: np.ndarray, rounding: np.ndarray) -> np.ndarray:
    """Gives each weight's part of the variance of its row's summed rounding errors, times 6².

    Weights whose mantissas begin alike are taken to round alike, and the others at random.
    """
    rows = np.arange(weights.size // weights.shape[-1]).reshape(*weights.shape[:-1], 1)
    groups = rows << 7 | np.ascontiguousarray(weights, F64).view(np.int64) >> 45 & 127
    return 16 * rounding * np.bincount(groups.ravel(), rounding.ravel())[groups]


def _is_flat(weights: np.ndarray) -> np.ndarray:
    """Says for each row whether all its weights that are not zero are equal."""
    return ((weights == weights.max(axis=-1, keepdims=True)) | (weights == 0)).all(axis=-1, keepdims=True)


def _alike(weights: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Gives for each weight how many of its row round to the same value."""
    rows = np.arange(weights.size).reshape(weights.shape) // weights.shape[-1]
    _, groups, counts = np.unique(
        rows << 16 | bits(round_to(weights, dtype)), return_inverse=True, return_counts=True
    )
    return counts[groups].reshape(weights.shape)
