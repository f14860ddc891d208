"""The envelope of the KV read."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from ._envelope import FEW_ULPS, TINY, UNIT, Accumulator, Envelope, enclose
from ._formats import BF16, F32, F64
from ._kv_narrow import NarrowProducts
from ._kv_read import Attention, softmax
from ._rounding import round_to

_BF16_UNIT = 2.0**-8


def kv_read_envelope(
    value: np.ndarray,
    parts: Iterable[Attention],
    accumulator: Accumulator,
    products: NarrowProducts | None = None,
) -> Envelope:
    """The hull over each way in which a sound kernel may hold Q, K and V."""
    narrow = value.dtype == BF16
    low, high = np.full(value.shape, np.inf), np.full(value.shape, -np.inf)
    with np.errstate(invalid="ignore", over="ignore"):
        for part, slack in _with_quantized_queries(parts, products):
            for keys in _dequantizations(part.keys * part.k_scale, narrow):
                weights, change, rounding = _weights(part, keys, accumulator, slack)
                rounding = products.weight_rounding(weights + change, part.v_scale) if products else rounding
                for values in _dequantizations(np.nan_to_num(part.values) * part.v_scale, narrow):
                    mean = weights @ values
                    radius = _radius(part, weights, change, values, mean, accumulator)
                    if narrow or products:
                        radius += _rounded_weights(rounding, values, mean)
                    low[part.where] = np.minimum(low[part.where], mean - radius)
                    high[part.where] = np.maximum(high[part.where], mean + radius)
    return enclose(value, low, high)


def _with_quantized_queries(
    parts: Iterable[Attention], products: NarrowProducts | None
) -> Iterator[tuple[Attention, np.ndarray | None]]:
    """Each part as it is, and then with its queries quantized and their slack, where that is allowed."""
    for part in parts:
        yield part, None
        if products:
            queries, slack = products.queries(part.queries)
            yield replace(part, queries=queries), slack


def _dequantizations(exact: np.ndarray, narrow: bool) -> list[np.ndarray]:
    """Rounding K or V to bfloat16 is one choice for the whole tensor, so it is tried, not bounded."""
    found = [exact]
    if narrow:
        for source in (exact, exact.astype(F32).astype(F64)):
            rounded = round_to(source, BF16).astype(F64)
            if not np.array_equal(rounded, found[-1], equal_nan=True):
                found.append(rounded)
    return found


def _weights(
    part: Attention, keys: np.ndarray, accumulator: Accumulator, slack: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The softmax weights, what float32 can change each by, and what a rounding to bfloat16 can."""
    logits = part.softmax_scale * (part.queries @ keys.T)
    norms = abs(part.softmax_scale) * np.sqrt(part.queries**2 @ (keys**2).T)
    terms = np.count_nonzero(part.queries, axis=1)[:, None]
    # Besides the sum: the scales, log2(e) and the running maximum each round something of the logit's size.
    error = accumulator.radius(terms, logits, norms) + 4 * UNIT * (np.abs(logits) + norms)
    if slack is not None:
        error += abs(part.softmax_scale) * (slack @ np.abs(keys).T)
    # One exp for the weight, and one for each time that the running maximum rescales it.
    exps = 3 + _new_maxima(np.where(part.visible, logits, -np.inf))
    weights, change = softmax(logits, error + FEW_ULPS * exps, part.visible)
    # A weight that is 1 both before and after it is normalized has nothing to round.
    rounding = weights * np.minimum(_BF16_UNIT, 1 - weights + np.where(part.visible, error, 0.0))
    return weights, change + TINY * part.visible, rounding


def _radius(
    part: Attention,
    weights: np.ndarray,
    change: np.ndarray,
    values: np.ndarray,
    mean: np.ndarray,
    accumulator: Accumulator,
) -> np.ndarray:
    """What float32 arithmetic can move each output by."""
    terms = np.count_nonzero(weights, axis=1)[:, None]
    magnitude = weights @ np.abs(values)
    # An online softmax rounds its sums once more for each block.
    numerator = 2 * accumulator.radius(terms, mean, np.sqrt(weights**2 @ values**2))
    # The total's terms have one sign and may be equal, so it takes the worst case.
    denominator = terms * UNIT * np.abs(mean)
    scalings = (2 * FEW_ULPS + 4 * UNIT) * magnitude
    flushed = terms * TINY * max(part.v_scale, 1.0) * (magnitude > 0)
    return _scatter(change, values, mean) + numerator + denominator + scalings + flushed


def _rounded_weights(rounding: np.ndarray, values: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """What rounding the weights to bfloat16 can move each output by, with or without the total following."""
    # The worst case, because equal logits round together.
    return np.maximum(rounding @ np.abs(values), _scatter(rounding, values, mean)) * (1 + 2 * _BF16_UNIT)


def _new_maxima(logits: np.ndarray) -> np.ndarray:
    """How often the running maximum rises, from the first position on and from the last one back."""
    peaks = (np.maximum.accumulate(each, axis=1) for each in (logits, logits[:, ::-1]))
    return np.maximum(*((np.diff(each) > 0).sum(axis=1, keepdims=True) for each in peaks))


def _scatter(change: np.ndarray, values: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """A bound on Σ change × |v - mean|: the lesser of Cauchy-Schwarz's and the triangle inequality's."""
    total = change.sum(axis=1, keepdims=True)
    squares = change @ values**2
    centred = np.abs(squares - 2 * mean * (change @ values) + mean**2 * total) + 2.0**-48 * squares
    return np.minimum(np.sqrt(total * centred), change @ np.abs(values) + total * np.abs(mean))
