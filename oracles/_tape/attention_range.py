"""The range of attention under the freedoms of an online softmax, and of FP8 matrix units."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._envelope import BF16_UNIT, FEW_ULPS, TINY, UNIT, Accumulator
from .._formats import F16, F32, F64, Format
from .._rounding import round_to
from .attention_value import QueryBlock, finite, scaled, softmax_with_change
from .bounds import LARGEST
from .dtypes import narrow, widen
from .softmax import rounding_together

_LEAST_AMAX = 1e-6  # the floor under an amax by which queries or weights are quantized


@dataclass(frozen=True)
class AttentionFreedoms:
    """What a kernel may round for its matrix units."""

    half: np.dtype | None = None  # K, V and the weights may be rounded to this 16-bit type
    fp8: Format | None = None  # each query may be quantized by its own amax, and the weights cut to bfloat16
    fp8_weights: bool = False  # or the weights may be quantized too
    truncated_weights: bool = False  # the weights may be cut toward zero in `half`, under any maximum
    scaled_queries: bool = False  # q may be rounded to `half` after the scale, or the scale times log2(e)
    truncated_result: bool = False  # the result may be cut toward zero
    cast_weights: Format | None = None  # weights under a running maximum may be cast to FP8, scaled up or not
    rounded_splits: bool = False  # the results of splits may be rounded to `half` before they are merged

    @classmethod
    def named(cls, names: Sequence[str], half: np.dtype | None, fmt: Format) -> "AttentionFreedoms":
        """Gives the freedoms that a formula's `allows` names."""
        known: dict[str, dict[str, Any]] = {
            "fp8-queries": {"fp8": fmt},
            "fp8-queries-and-weights": {"fp8": fmt, "fp8_weights": True},
            "truncated-weights": {"truncated_weights": True},
            "scaled-queries": {"scaled_queries": True},
            "truncated-result": {"truncated_result": True},
            "fp8-weights": {"cast_weights": fmt},
            "rounded-splits": {"rounded_splits": True},
        }
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"attention allows {', '.join(known)}, not {unknown[0]!r}")
        return cls(half, **{key: each for name in names for key, each in known[name].items()})


class _Values(NamedTuple):
    """V as a kernel holds it, with the magnitudes and squares that each bound needs."""

    signed: np.ndarray
    sizes: np.ndarray
    squares: np.ndarray


def sound_range(
    block: QueryBlock, freedoms: AttentionFreedoms, accumulator: Accumulator
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the least and greatest result over all the ways in which a kernel may hold Q, K and V."""
    low, high = np.array(np.inf), np.array(-np.inf)
    all_keys = _dequantizations(block.keys, block.k_slack, block.k_scale, freedoms.half)
    all_values = [
        (_Values(each, np.abs(each), each**2), slack)
        for each, slack in _dequantizations(finite(block.values), block.v_slack, block.v_scale, freedoms.half)
    ]
    for held in _ways_to_hold_queries(block, freedoms):
        for keys, k_slack in all_keys:
            weights, change, error = _weights(held, keys, k_slack, accumulator)
            rounding = _weight_rounding(held, weights, change, error, freedoms)
            for values, v_slack in all_values:
                mean, magnitude = weights @ values.signed, weights @ values.sizes
                radius = _radius(held, weights, change, values, mean, magnitude, accumulator)
                cut_mean = mean
                if rounding is not None and freedoms.truncated_weights and not freedoms.fp8:
                    radius += _rounded_at_random(weights, rounding, values, mean, freedoms)
                    cut_mean = mean - rounding @ values.signed
                elif rounding is not None:
                    radius += _rounded_weights(rounding, values, mean)
                if v_slack is not None:
                    radius += (weights + change + (0 if rounding is None else 2 * rounding)) @ v_slack
                if freedoms.rounded_splits and freedoms.half is not None:
                    radius += _rounded_splits(
                        weights, values, magnitude, radius + np.abs(mean - cut_mean), freedoms.half
                    )
                low = np.minimum(low, np.minimum(mean, cut_mean) - radius)
                high = np.maximum(high, np.maximum(mean, cut_mean) + radius)
    return low, high


def _ways_to_hold_queries(block: QueryBlock, freedoms: AttentionFreedoms) -> Iterator[QueryBlock]:
    """Yields the block with its queries as they are, and as each freedom lets a kernel round them."""
    yield block
    if freedoms.fp8:
        yield _with_fp8_queries(block, freedoms.fp8)
    if freedoms.scaled_queries and freedoms.half is not None and block.softmax_scale:
        for factor in (block.softmax_scale, block.softmax_scale / math.log(2)):
            reach = 4 * UNIT * np.abs(block.queries) + (0.0 if block.q_slack is None else block.q_slack)
            low, high = (
                round_to((block.queries + s * reach) * factor, freedoms.half).astype(F64) / factor
                for s in (-1, 1)
            )
            if not np.array_equal(low, block.queries) or not np.array_equal(high, block.queries):
                yield replace(block, queries=(low + high) / 2, q_slack=(high - low) / 2)


def _dequantizations(
    unscaled: np.ndarray, slack: np.ndarray | None, scale: float, half: np.dtype | None
) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """Gives each way to hold K or V, with its slack. A kernel rounds all of a tensor to 16 bits, or none."""
    exact, slack = scaled(unscaled, scale), None if slack is None else slack * abs(scale)
    found = [(exact, slack)]
    if half is None or (slack is None and np.array_equal(exact.astype(F32).astype(half).astype(F32), exact)):
        return found
    for source in (exact, exact.astype(F32).astype(F64)):
        rounded, own = round_to(source, half).astype(F64), None
        if slack is not None:
            ends = (round_to(source + sign * slack, half).astype(F64) for sign in (-1, 1))
            own = np.maximum(*(np.abs(end - rounded) for end in ends))
        if not np.array_equal(rounded, found[-1][0], equal_nan=True) or (own is not None and own.any()):
            found.append((rounded, own))
    return found


def _with_fp8_queries(block: QueryBlock, fmt: Format) -> QueryBlock:
    """Quantizes each query by its own amax. A tie may go either way, which the slack allows for."""
    doubt = 0.0 if block.q_slack is None else block.q_slack
    amax = np.maximum(np.abs(block.queries).max(axis=1, keepdims=True), _LEAST_AMAX)
    drift = np.max(doubt + np.zeros_like(amax), axis=1, keepdims=True) / amax  # of the amax itself
    reach, scale = doubt + np.abs(block.queries) * (FEW_ULPS + 4 * UNIT + 2 * drift), amax / fmt.max
    low, high = (widen(narrow((block.queries + s * reach) / scale, fmt.dtype)) * scale for s in (-1, 1))
    # The scale goes through two approximate reciprocals before it multiplies the logits.
    slack = (high - low) / 2 + (2 * FEW_ULPS + drift) * np.maximum(np.abs(low), np.abs(high))
    return replace(block, queries=(low + high) / 2, q_slack=slack)


def _weights(
    block: QueryBlock, keys: np.ndarray, k_slack: np.ndarray | None, accumulator: Accumulator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gives the softmax weights, what float32 can change each by, and the error of each logit."""
    logits = block.softmax_scale * (block.queries @ keys.T)
    norms = abs(block.softmax_scale) * np.sqrt(block.queries**2 @ (keys**2).T)
    terms, sizes = np.count_nonzero(block.queries, axis=1)[:, None], np.abs(logits) + norms
    # Besides the sum: the scales, log2(e) and the running maximum each round something of the logit's size.
    error = accumulator.radius(terms, logits, norms) + 4 * UNIT * sizes
    q_slack = 0.0 if block.q_slack is None else block.q_slack
    if block.q_slack is not None:
        error += abs(block.softmax_scale) * (q_slack @ np.abs(keys).T)
    if k_slack is not None:
        error += abs(block.softmax_scale) * ((np.abs(block.queries) + q_slack) @ k_slack.T)
    if block.sinks is not None:  # a kernel may divide it by the scale, and hold it as it does any other logit
        logits[:, -1], sizes[:, -1] = block.sinks, np.abs(block.sinks)
        error[:, -1] = 2 * FEW_ULPS * sizes[:, -1] + block.sink_slack
    # One exp for the weight, and one for each time that the running maximum rescales it.
    exps = 3 + _new_maxima(np.where(block.visible, logits, -np.inf))
    weights, change = softmax_with_change(logits, error + FEW_ULPS * exps, block.visible)
    change[(sizes > LARGEST) & block.visible] = np.nan  # a logit may overflow, so the query is not judged
    return weights, change + TINY * block.visible, error


def _weight_rounding(
    block: QueryBlock, weights: np.ndarray, change: np.ndarray, error: np.ndarray, freedoms: AttentionFreedoms
) -> np.ndarray | None:
    """Gives the most that a rounding can change each weight by, or None if they may not be rounded."""
    if fmt := freedoms.fp8:
        most = weights + change
        if not freedoms.fp8_weights:
            # In float16 they underflow, also once they have taken up the scale of V.
            least = 2.0**-24 / min(abs(block.v_scale) or 1.0, 1.0) * (freedoms.half == np.float16)
            return np.maximum(most * 2 * BF16_UNIT, np.minimum(most, least))
        # They are scaled by the largest of some tile. They may take up the scale of V first, and their amax
        # then has the same floor as a query's.
        amax = most.max(axis=1, keepdims=True) * max(1.0, _LEAST_AMAX / (abs(block.v_scale) or 1.0))
        subnormal = fmt.magnitudes[1] / 2 / fmt.max * amax
        return np.maximum(most * 2.0 ** -(fmt.mantissa_bits + 1), np.minimum(most, subnormal))
    if freedoms.half is None:
        return None
    limits = ml_dtypes.finfo(freedoms.half)
    if freedoms.truncated_weights:
        # Two logits of exactly zero that share all the weight have nothing to round, and nor has a sink.
        is_exact = (error == 0) & (np.abs(weights - 0.5) < 2.0**-30)
        is_exact[:, -1] |= block.sinks is not None
        return np.where(is_exact, 0.0, (weights + change) * float(limits.eps) / 2)
    # A weight that is 1 both before and after it is normalized has nothing to round.
    below_one = 1 - weights + np.where(block.visible, error, 0.0)
    if fmt := freedoms.cast_weights:
        most = weights + change
        subnormal = fmt.magnitudes[1] / 2 * most.max(axis=1, keepdims=True)
        share = np.minimum(2.0 ** -(fmt.mantissa_bits + 1), below_one)
        return np.maximum(most * share, np.minimum(most * np.minimum(below_one * 2, 1), subnormal))
    share = np.minimum(float(limits.eps) / 2, below_one)
    return np.maximum(weights * share, np.minimum(weights, float(limits.smallest_subnormal) / 2))


def _radius(
    block: QueryBlock,
    weights: np.ndarray,
    change: np.ndarray,
    values: _Values,
    mean: np.ndarray,
    magnitude: np.ndarray,
    accumulator: Accumulator,
) -> np.ndarray:
    """Gives how far float32 arithmetic can move each output. `magnitude` is the mean of |v|."""
    terms = np.count_nonzero(weights, axis=1)[:, None]
    # An online softmax rounds its sums once more for each block.
    numerator = 2 * accumulator.radius(terms, mean, np.sqrt(weights**2 @ values.squares))
    # The total's terms have one sign and may be equal, so it takes the worst case.
    denominator = terms * UNIT * np.abs(mean)
    scalings = (2 * FEW_ULPS + 4 * UNIT) * magnitude
    flushed = terms * TINY * max(block.v_scale, 1.0) * (magnitude > 0)
    return _worst_moves(change, values, mean)[1] + numerator + denominator + scalings + flushed


def _rounded_weights(rounding: np.ndarray, values: _Values, mean: np.ndarray) -> np.ndarray:
    """Gives how far rounding the weights can move each output, whether or not their total is rounded too."""
    # It takes the worst case, because equal logits round together.
    return np.maximum(*_worst_moves(rounding, values, mean)) * (1 + 2 * BF16_UNIT)


def _rounded_at_random(
    weights: np.ndarray,
    rounding: np.ndarray,
    values: _Values,
    mean: np.ndarray,
    freedoms: AttentionFreedoms,
) -> np.ndarray:
    """Gives how far rounded weights move each output, beside the pull toward zero of truncated ones.

    The errors of unequal weights cancel as a random walk does, so the range is narrow enough to expose a
    total that is kept in 16 bits.
    """
    variances = rounding_together(weights, rounding)
    own, followed = _worst_moves(rounding, values, mean)
    own = np.minimum(own, np.sqrt(variances @ values.squares))
    followed = np.minimum(followed, np.sqrt(_squares_about(variances, values, mean)))
    radius = np.maximum(own, followed) * (1 + 4 * BF16_UNIT)
    if freedoms.half != F16:
        return radius
    underflow = np.minimum(weights, 2.0**-24) * (rounding > 0)
    return radius + underflow @ values.sizes + underflow.sum(axis=1, keepdims=True) * np.abs(mean)


def _rounded_splits(
    weights: np.ndarray, values: _Values, magnitude: np.ndarray, radius: np.ndarray, half: np.dtype
) -> np.ndarray:
    """Gives how far each output moves if the results of splits, which are off by `radius`, are rounded.

    No rounding moves a result further than to the rounded value of the heaviest key. That bound still
    exposes a kernel that truncates.
    """
    limits, top = ml_dtypes.finfo(half), weights.argmax(axis=1)
    heaviest, weight = values.signed[top], weights.max(axis=1, keepdims=True)
    rounded = round_to(heaviest, half).astype(F64)
    others = np.abs(magnitude - weight * np.abs(heaviest)) + (1 - weight) * np.abs(rounded)
    underflow = float(limits.smallest_subnormal) * (magnitude > 0)
    by_size = (magnitude + radius) * float(limits.eps) / 2 + underflow
    return np.fmin(by_size, np.abs(heaviest - rounded) + others + radius)


def _new_maxima(logits: np.ndarray) -> np.ndarray:
    """Gives how often the running maximum rises, from the first position on and from the last one back."""
    peaks = (np.maximum.accumulate(each, axis=1) for each in (logits, logits[:, ::-1]))
    return np.maximum(*((np.diff(each) > 0).sum(axis=1, keepdims=True) for each in peaks))


def _worst_moves(change: np.ndarray, values: _Values, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives how far changed weights can move each output: if their total stays, and if it follows them.

    Those are Σ change × |v| and Σ change × |v - mean|, which is bounded by the lesser of Cauchy-Schwarz and
    the triangle inequality.
    """
    total = change.sum(axis=1, keepdims=True)
    own, centred = change @ values.sizes, _squares_about(change, values, mean)
    return own, np.minimum(np.sqrt(total * centred), own + total * np.abs(mean))


def _squares_about(weights: np.ndarray, values: _Values, mean: np.ndarray) -> np.ndarray:
    """Gives a bound on Σ weight × (v - mean)²."""
    squares, total = weights @ values.squares, weights.sum(axis=1, keepdims=True)
    return np.abs(squares - 2 * mean * (weights @ values.signed) + mean**2 * total) + 2.0**-48 * squares
