"""Kimi-K3's latent tail: RMS norm, up projection, and the sum with the shared experts' output."""

from fractions import Fraction
from functools import partial

import numpy as np

from . import _arguments as check
from ._dot import Weights, dot, dot_interval
from ._envelope import FEW_ULPS, TINY, UNIT, Accumulator, Envelope, enclose, round_outward
from ._exact_sum import sums_as_fractions
from ._formats import BF16, F64
from ._rounding import round_exactly, round_to, undecided

# What each element of h may err by on its own: a division by the root, and two products.
_OWN_ERROR = FEW_ULPS + 2 * UNIT


def latent_tail_bf16(
    routed: np.ndarray, shared: np.ndarray, rms_weight: np.ndarray, up_weight: np.ndarray, epsilon: float
) -> np.ndarray:
    """bf16(bf16(h · up_weightᵀ) + shared), where h = bf16(routed × rms_weight × rsqrt(mean(routed²) + ε))."""
    h = normalize(routed, rms_weight, epsilon)
    return _add(dot(h, Weights.plain("up_weight", up_weight, h.shape[1])), shared)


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
    h = normalize(routed, rms_weight, epsilon)
    return _add(dot(h, Weights.row_scaled("up_weight", up_weight, up_scale, h.shape[1], fmt)), shared)


def normalize(routed: np.ndarray, rms_weight: np.ndarray, epsilon: float) -> np.ndarray:
    """h, rounded once."""
    routed = check.array("routed", routed, ("M", "K"), BF16)
    rms_weight = check.array("rms_weight", rms_weight, (routed.shape[1],), BF16)
    epsilon = check.scalar("epsilon", epsilon, least=TINY)
    values, k = routed.astype(F64), routed.shape[1]
    with np.errstate(invalid="ignore"):
        products, squares = values * rms_weight.astype(F64), values**2  # both exact
        near = products / np.sqrt(squares.mean(axis=1, keepdims=True) + epsilon)
        h = round_to(near, BF16)
        # Twice the worst error of that, whatever the order of the sum.
        small, large = (round_to(near * (1 + sign * (k + 8) * 2.0**-53), BF16) for sign in (-1, 1))
        redo = undecided(small, large)
        for row in np.flatnonzero(redo.any(axis=1)):
            variance = sums_as_fractions(squares[row][None])[0] / k + Fraction(epsilon)
            for i in np.flatnonzero(redo[row]):
                compare = partial(_compare, Fraction(products[row, i]), variance)
                h[row, i] = round_exactly(compare, *sorted((small[row, i], large[row, i])))
    return h


def tail_envelope(
    routed: np.ndarray,
    shared: np.ndarray,
    rms_weight: np.ndarray,
    weights: Weights,
    epsilon: float,
    accumulator: Accumulator,
) -> Envelope:
    h = normalize(routed, rms_weight, epsilon)
    projected, low, high = dot_interval(h, weights, accumulator)
    for token, values in enumerate(routed.astype(F64)):
        down, up = _other_roundings(values, rms_weight.astype(F64), epsilon, h[token].astype(F64), weights)
        low[token] += down
        high[token] += up
    low, high = (end.astype(F64) for end in round_outward(low, high, BF16))
    addend = shared.astype(F64)
    flushed = np.where(np.abs(addend) < TINY, 0.0, addend)
    return enclose(
        _add(projected, shared), low + np.minimum(addend, flushed), high + np.maximum(addend, flushed)
    )


def _add(projected: np.ndarray, shared: np.ndarray) -> np.ndarray:
    shared = check.array("shared", shared, projected.shape, BF16)
    with np.errstate(invalid="ignore"):
        # Float64 rounds this sum only when the smaller term is too small to reach a bfloat16 tie.
        return round_to(projected.astype(F64) + shared.astype(F64), BF16)


def _compare(product: Fraction, variance: Fraction, boundary: Fraction) -> int:
    """The sign of product / √variance - boundary, by signed squares."""
    difference = product * abs(product) - boundary * abs(boundary) * variance
    return (difference > 0) - (difference < 0)


def _other_roundings(
    routed: np.ndarray, rms_weight: np.ndarray, epsilon: float, h: np.ndarray, weights: Weights
) -> tuple[np.ndarray, np.ndarray]:
    """How far down and up each output moves when elements of h round the other way.

    The error of the norm stretches all of h by one factor, so the elements near a boundary cannot flip
    independently: each factor flips those that it carries across. The result is the hull over the factors.
    """
    variance = np.mean(routed**2) + float(np.float32(epsilon))
    exact = routed * rms_weight / np.sqrt(variance)
    # The sum of squares, the mean and its sum with epsilon, all halved by the root; then the root itself.
    shared_error = (_sum_of_squares_error(routed) / len(routed) / variance + FEW_ULPS + UNIT) / 2 + FEW_ULPS
    reach = shared_error + _OWN_ERROR
    smaller, larger = (round_to(exact * (1 + sign * reach), BF16).astype(F64) for sign in (-1, 1))
    near = np.flatnonzero((smaller != larger) & np.isfinite(exact))
    moves = weights.columns(near) * (smaller + larger - 2 * h)[near]
    # The factor, less one, that puts each element on its boundary, and the side on which it is flipped.
    onset = (smaller + larger)[near] / (2 * exact[near]) - 1
    side = np.where(h[near] == smaller[near], 1.0, -1.0)
    edges = np.concatenate([onset - _OWN_ERROR, onset + _OWN_ERROR, [-shared_error, shared_error]])
    edges = np.unique(np.clip(edges, -shared_error, shared_error))
    past = ((edges[:-1] + edges[1:]) / 2 - onset[:, None]) * side[:, None]
    surely = moves @ (past > _OWN_ERROR)
    maybe = np.abs(past) <= _OWN_ERROR
    down = (surely + np.minimum(moves, 0) @ maybe).min(axis=1)
    up = (surely + np.maximum(moves, 0) @ maybe).max(axis=1)

    factors = [
        routed,
        rms_weight,
        routed * rms_weight,
        routed / np.sqrt(variance),
        rms_weight / np.sqrt(variance),
    ]
    flushable = np.flatnonzero((np.abs([*factors, exact]) < TINY).any(axis=0) & (h != 0))
    lost = -weights.columns(flushable) * h[flushable]
    return down + np.minimum(lost, 0).sum(axis=1), up + np.maximum(lost, 0).sum(axis=1)


def _sum_of_squares_error(routed: np.ndarray) -> float:
    """The absolute error of a float32 sum of squares.

    Terms of one sign can all lose their low bits the same way, as when they are equal or an outlier absorbs
    them. That drift is computed for each of the sum's top binades, and six deviations of chance are added.
    """
    squares = routed[routed != 0] ** 2
    if not len(squares):
        return 0.0
    ulps = np.ldexp(2 * UNIT, np.frexp(squares.sum())[1] - np.arange(1, 5))[:, None]
    drift = np.abs((squares - np.round(squares / ulps) * ulps).sum(axis=1)).sum()
    chance = 6 * ulps[0, 0] * np.sqrt(len(squares) / 12)
    return float(drift + chance + np.minimum(squares, 2 * TINY * len(routed)).sum())
