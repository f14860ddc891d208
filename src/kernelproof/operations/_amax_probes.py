"""Values for the probes of quantizers that take an FP8 scale from an amax.

Each function fills [runs, length], where a run is the row or group that shares a scale.
"""

from collections.abc import Callable

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles import encode
from kernelproof.oracles._formats import BF16, F32, Format

from ._operation import Rng

RunFiller = Callable[[int, int, Format, Rng], np.ndarray]


def _amax_positions(runs: int, length: int, fmt: Format, rng: Rng) -> np.ndarray:
    """Puts each run's amax elsewhere, from both ends inwards, with either sign and any mantissa."""
    weight = rng.uniform(-1, 1, (runs, length)) * np.ldexp(1.0, -rng.integers(4, size=(runs, length)))
    run = np.arange(runs)
    columns = np.where(run % 2, run // 2, ~(run // 2)) % length
    weight[run, columns] = values.signs((runs,), rng) * rng.uniform(1, 2, runs)
    return weight * np.ldexp(1.0, rng.integers(-8, 4, (runs, 1)))


def _ties(runs: int, length: int, fmt: Format, rng: Rng) -> np.ndarray:
    """Gives scales that are powers of two, so that the quotients are the ties, subnormal ones included."""
    pool = values.around_ties(fmt, BF16).astype(F32)
    weight = values.fill(
        pool[((np.abs(pool) > 2.0**-30) | (pool == 0)) & (np.abs(pool) <= fmt.max)], (runs, length), rng
    )
    weight[np.arange(runs), rng.integers(length, size=runs)] = fmt.max
    return weight * np.ldexp(1.0, rng.integers(-12, 4, (runs, 1)))


def _near_ties(runs: int, length: int, fmt: Format, rng: Rng) -> np.ndarray:
    """Gives ties times any scale. Where one is a bfloat16, only a true division gives the right code."""
    amax = values.log_uniform((runs, 1), -6, 2, rng).astype(BF16).astype(F32)
    ties = values.ties(fmt)[:-1]
    # Few mantissas of amax tell both kinds of reciprocal from a division. Every other run has one of them.
    tried = values.BF16_MANTISSAS.astype(F32)[:, None]
    near, scale = (ties * tried / fmt.max).astype(BF16).astype(F32), tried / F32.type(fmt.max)
    codes, factors = encode(near / scale, fmt.name), (1 / scale, F32.type(fmt.max) / tried)
    exposed = sum((codes != encode(near * factor, fmt.name)).any(axis=1) for factor in factors)
    best = tried[exposed == np.max(exposed), 0]
    amax[::2] = np.ldexp(rng.choice(best, amax[::2].shape), np.frexp(amax[::2])[1])
    weight = rng.choice(ties, (runs, length)) * values.signs((runs, length), rng) * amax / fmt.max
    weight[np.arange(runs), rng.integers(length, size=runs)] = amax[:, 0]
    return weight


def _range(runs: int, length: int, fmt: Format, rng: Rng) -> np.ndarray:
    """Gives an amax from the least whose scale is normal up to the top binade."""
    weight = rng.uniform(-1.99, 1.99, (runs, length))
    weight[np.arange(runs), rng.integers(length, size=runs)] = rng.uniform(1, 1.99, runs)
    exponents = np.concatenate([[-117, 127], rng.integers(-117, 128, runs)])[:runs, None]
    weight = np.ldexp(weight, exponents)
    return np.where(np.abs(weight) < 2.0**-126, 0.0, weight)


def _tiny(runs: int, length: int, fmt: Format, rng: Rng) -> np.ndarray:
    """Gives an amax in each binade whose scale is subnormal, and some zeros in every run."""
    weight = rng.uniform(-1, 1, (runs, length)) * (np.arange(length) % 4 != 1)
    weight[np.arange(runs), rng.integers(length, size=runs) & ~1] = rng.uniform(1, 1.49, runs) * values.signs(
        (runs,), rng
    )
    return np.ldexp(weight, -118 - (5 + 11 * np.arange(runs)[:, None]) % 16)


def _zeros(runs: int, length: int, fmt: Format, rng: Rng) -> np.ndarray:
    """Gives runs of zeros of either sign, and runs with one value, no positive value, or a sum of zero."""
    weight = _amax_positions(runs, length, fmt, rng)
    single = weight * (np.abs(weight) == np.abs(weight).max(axis=1, keepdims=True))
    kinds = rng.permutation(np.arange(runs) % 6)[:, None]
    cancelling = single - np.roll(single, 1, axis=1)
    weight = np.choose(kinds, [0.0, weight * 0.0, single, -np.abs(weight), cancelling, weight])
    weight[runs // 2 : runs // 2 + runs // 8] = 0.0  # whole rows of groups, too
    return weight


def _mixed(runs: int, length: int, fmt: Format, rng: Rng) -> np.ndarray:
    """Gives runs of every kind, for a path that only some shapes take. Even a single run has near ties."""
    weight = _near_ties(runs, length, fmt, rng)
    for start, fill in ((1, _ties), (2, _tiny), (3, _zeros), (5, _range)):
        if count := len(weight[start::6]):
            weight[start::6] = fill(count, length, fmt, rng)
    return weight


FILLERS: dict[str, RunFiller] = {
    "amax-positions": _amax_positions,
    "ties": _ties,
    "near-ties": _near_ties,
    "range": _range,
    "tiny-amax": _tiny,
    "zero-rows": _zeros,
    "zero-rows-ties-and-range": _mixed,
}
UNDERFLOWING = ("tiny-amax", "zero-rows-ties-and-range")  # the fillers that give a subnormal scale
