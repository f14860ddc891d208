"""Probes of the RMS norms. Each takes ordinary operands and returns those to replace.

A norm may read the residual sum rounded or not, which widens its envelope. So these sums are exact.
"""

import math
from collections.abc import Callable

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles._envelope import ACCUMULATORS, UNIT
from kernelproof.oracles._formats import BF16, F32, F64
from kernelproof.oracles._quantizers import BLOCK

from ._operation import Arguments, Rng

Builder = Callable[[Arguments, Rng], Arguments]
_BALLAST = 4  # elements, each of which makes up all but a 64th of what a sum of squares still lacks


def _bf16(x: np.ndarray) -> np.ndarray:
    return x.astype(BF16).astype(F64)


def _summing_to(total: np.ndarray, operands: Arguments, rng: Rng) -> Arguments:
    """Gives x and any residual, whose sum is exactly `total` in bfloat16.

    The subtraction is exact, since its two numbers lie within a factor of two.
    """
    total = _bf16(total)
    if "residual" not in operands:
        return {"x": total}
    part = _bf16(total * values.choose(np.linspace(0.55, 1.9, 64), total.shape, rng))
    return dict(zip(("x", "residual"), (part, total - part)[:: rng.choice([1, -1])], strict=True))


def _weights(k: int, rng: Rng) -> np.ndarray:
    return values.log_uniform((k,), -2, 0, rng) * values.signs((k,), rng)


def heavy_ends(operands: Arguments, rng: Rng, eps: float | None = None) -> Arguments:
    """Gives rows of about the size of √eps and far above it. Most have their amax at one end.

    That element holds a good part of the sum of squares, so that no row is long enough to hide its loss.
    """
    (m, k), eps = operands["x"].shape, eps or 10 ** rng.uniform(-7, -3)
    total, weight = rng.uniform(-1, 1, (m, k)), _weights(k, rng)
    weight[[0, -1]] = rng.uniform(1.5, 2, 2)
    peaks = (2 + math.sqrt(k) / 4) * rng.uniform(1, 2, m) * values.signs((m,), rng)
    turns = np.arange(m) + rng.integers(15)
    for end, rows in ((-1, turns % 3 == 0), (0, turns % 3 == 1)):
        total[rows, end] = peaks[rows]
    total *= math.sqrt(eps) * np.ldexp(1.0, np.array([0, 2, -2, 9, 1])[turns % 5, None])
    return _summing_to(total, operands, rng) | {"weight": weight, "eps": eps}


def zeros_and_least_eps(operands: Arguments, rng: Rng) -> Arguments:
    """Makes every other row zero, by cancellation if there is a residual."""
    x = operands["x"].astype(F64)
    total = x * (np.arange(len(x))[:, None] % 2)
    return ({"residual": total - x} if "residual" in operands else {"x": total}) | {"eps": 2.0**-126}


def weights_of_any_size(operands: Arguments, rng: Rng) -> Arguments:
    """Gives weights past both ends of float16's range. Some are zero, as is a long row's first group."""
    k = len(operands["weight"])
    groups = np.repeat(rng.integers(-24, 20, -(-k // 32)), 32)[:k]
    below = rng.integers(0, rng.choice([13, 46], k))  # far enough for a quantizer's shift to wrap
    weight = np.ldexp(_weights(k, rng), groups - below) * (rng.random(k) < 0.9)
    weight[: BLOCK * (k > BLOCK)] = 0
    return _summing_to(operands["x"], operands, rng) | {"weight": weight}


def tiny_weights(operands: Arguments, rng: Rng) -> Arguments:
    """Gives weights so small that any floor under an amax shows, though the scale is still normal."""
    return {"weight": _weights(len(operands["weight"]), rng) * 2.0**-90}


def beside_ties(bits: int) -> Builder:
    """Gives a probe on which a norm's factor must be nearly exact, for results with so many significant bits.

    Every eighth result lies just beyond a sound factor's reach of a tie, on the side to which the tie itself
    rounds. A few elements of hardly any weight bring each row's sum of squares to what that takes.
    """

    def beside_ties(operands: Arguments, rng: Rng) -> Arguments:
        (m, k), eps = operands["x"].shape, float(F32.type(operands["eps"]))
        if k < 4 * _BALLAST:
            return {}
        lead, aimed = _bf16(rng.uniform(1, 2, m)), np.arange(0, k, 8)
        total, weight = _bf16(rng.uniform(-0.5, 0.5, (m, k)) * lead[:, None]), rng.uniform(0.25, 1, k)
        total[:, aimed] = lead[:, None] * np.ldexp(values.signs((m, len(aimed)), rng), -(aimed // 8 % 4))
        ballast = rng.choice(np.setdiff1d(np.arange(k), aimed), _BALLAST, replace=False)
        total[:, ballast], weight[ballast], weight[aimed] = 0, 2.0**-12, 1
        side = np.resize(values.signs((1,), rng) * [1, -1], m)
        reach = ACCUMULATORS["float32"].radius(k, np.ones(()), np.zeros(())) + 40 * UNIT
        wanted = (1 + (2 + side) * 2.0**-bits) * (1 + side * reach * 2 ** rng.uniform(0, 2, m))
        squares, root = (total**2).sum(axis=1), lead / wanted
        root *= 2 ** np.ceil(np.log2(np.sqrt(squares / k + eps) / root))
        lacking = k * (root**2 - eps) - squares
        for column in ballast:
            total[:, column] = _bf16(np.sqrt(lacking) * (1 - 2.0**-8))
            lacking -= total[:, column] ** 2
        return _summing_to(total, operands, rng) | {"weight": weight}

    return beside_ties
