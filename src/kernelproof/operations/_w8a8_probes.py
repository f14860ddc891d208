"""Probes of the W8A8 GEMMs and the quantizers. Each takes ordinary operands and returns those to replace."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles._formats import F32, get_format
from kernelproof.oracles._quantizers import BLOCK

from ._amax_probes import FILLERS
from ._operation import Arguments, Rng


def _scale_shapes(operands: Arguments) -> list[tuple[int, int]]:
    """Gives the shapes of the scales with an axis along K, which row scales lack."""
    return [(len(each), each.size // len(each)) for each in (operands["x_scale"], operands["weight_scale"])]


def _with_scales(operands: Arguments, x_scale: np.ndarray, weight_scale: np.ndarray) -> Arguments:
    new = {"x_scale": x_scale, "weight_scale": weight_scale}
    return {name: scale.reshape(operands[name].shape) for name, scale in new.items()}


def large_partial_sums(operands: Arguments, rng: Rng) -> Arguments:
    """Gives integers that climb for half of K and cancel in the rest. Any 256 in a row fit in 13 bits.

    A long sum also carries 19 bits from its first run to its last, which only float32 can add the rest to.
    Every fourth row of the weights is sparse instead, so that all of its terms fit. Another
    fourth has only three terms, whose sum takes all 13 bits and lies one unit from a bfloat16 tie.
    """
    (m, k), n = operands["x"].shape, len(operands["weight"])
    x, weight = np.zeros((m, k)), values.choose(np.arange(1.0, 11), (n, k), rng)
    last = (k - 1) // BLOCK * BLOCK
    start, end = (2 * BLOCK, last - BLOCK) if last >= 4 * BLOCK else (0, k)
    foot = start + 3 if k > 3 else start
    half = (end - foot) // 2
    up, down = foot + np.arange(half), end - 1 - rng.permutation(half)
    x[:, start:end] = values.choose(np.arange(1.0, 9), (m, end - start), rng)
    weight[3::4, up[200:]] = 0
    x[:, down], weight[:, down] = -x[:, up], weight[:, up]
    weight[:, foot] = rng.integers(1, 16, n)
    if start:
        width = min(k - last, 8)
        x[:, :width], x[:, -width:], weight[:, :start], weight[:, end:] = 224, -224, 224, 224
        weight[3::4, :start] = weight[3::4, end:] = 0
    if foot > start:
        x[:, start:foot], weight[:, start:foot], weight[1::4] = (32, 16, 1), 0, 0
        # One unit to the side of the odd neighbour, which a sum that is rounded onto the tie misses.
        large, odd = rng.integers(8, 15, (n + 2) // 4), 2 * rng.integers(8, size=(n + 2) // 4) + 1
        weight[1::4, start:foot] = np.stack([16 * large, odd, 2 - odd % 4], axis=1)
    scales = (np.ldexp(np.ones(each), rng.integers(-8, 0, (each[0], 1))) for each in _scale_shapes(operands))
    return {"x": x * values.signs((m, 1), rng), "weight": weight} | _with_scales(operands, *scales)


def one_hot(operands: Arguments, rng: Rng, *, fmt: str) -> Arguments:
    """Makes each token read back a column of every code. Scales put products 2^-20 from bfloat16 ties."""
    (m, k), n, row = operands["x"].shape, len(operands["weight"]), get_format(fmt)
    codes = row.values[np.abs(row.values) > 0]
    columns, hot = np.append(k - 1, rng.integers(k, size=m - 1)), rng.choice(codes, m)
    x, weight = np.zeros((m, k)), values.fill(codes, (k, n), rng).T
    x[np.arange(m), columns] = hot
    x_scale, weight_scale = (
        values.log_uniform(each, -40, 30, rng).astype(F32) for each in _scale_shapes(operands)
    )
    groups, height = columns // (k // x_scale.shape[1]), BLOCK if operands["x_scale"].ndim == 2 else 1

    def aim(tokens: np.ndarray, rows: np.ndarray) -> np.ndarray:
        size = hot[tokens] * weight[rows * height, columns[tokens]]
        size = size * x_scale[tokens, groups[tokens]] * weight_scale[rows, groups[tokens]]
        return values.factors_to_near_ties(size, rng)

    tokens, rows = np.arange(m), np.arange(1, len(weight_scale))
    x_scale[tokens, groups] *= aim(tokens, 0 * tokens)
    weight_scale[rows, groups[rows % m]] *= aim(rows % m, rows)
    return {"x": x, "weight": weight} | _with_scales(operands, x_scale, weight_scale)


def two_hot(operands: Arguments, rng: Rng) -> Arguments:
    """Gives sums of two adjacent terms, which have too many bits for a narrow type and a tight envelope."""
    m, k = operands["x"].shape
    first = rng.integers(k, size=(m, 1)) // 2
    return {"x": values.log_uniform((m, k), 0, 2, rng) * (np.arange(k) // 2 == first)}


def every_activation_code(operands: Arguments, rng: Rng, *, fmt: str) -> Arguments:
    """Makes each row of the weights read back one column of x."""
    (n, k), row = operands["weight"].shape, get_format(fmt)
    weight = np.zeros((n, k))
    weight[np.arange(n), np.resize(rng.permutation(k), n)] = rng.choice(row.magnitudes[1:-1], n)
    return {
        "x": values.fill(row.values[values.finite_codes(row)], operands["x"].shape, rng),
        "weight": weight,
    }


def far_apart_scales(operands: Arguments, rng: Rng) -> Arguments:
    """Gives neighbouring scales whose ratio is past float32's range or, beside a 0, is no number."""
    x_shape, weight_shape = _scale_shapes(operands)
    x_scale = rng.uniform(1, 2, x_shape) * (np.arange(np.prod(x_shape)).reshape(x_shape) % 5 != 1)
    exponents = np.where(np.indices(weight_shape).sum(axis=0) % 2, -72, 64)
    return _with_scales(operands, x_scale, np.ldexp(rng.uniform(1, 2, weight_shape), exponents))


def in_runs(kind: str, run: int | None) -> Callable[..., Arguments]:
    """Gives a probe that fills the runs which share a scale. A run of None is a row, and 0 is all of x."""

    def probe(operands: Arguments, rng: Rng, *, fmt: str, largest: float) -> Arguments:
        x, row = operands["x"], get_format(fmt)
        length = x.shape[1] if run is None else run or x.size
        up_to_largest = replace(row, max_code=int(np.searchsorted(row.magnitudes, largest)))
        return {"x": FILLERS[kind](x.size // length, length, up_to_largest, rng).reshape(x.shape)}

    probe.__name__ = kind
    return probe


def amax_first(operands: Arguments, rng: Rng) -> Arguments:
    """Puts the amax in the first element, and in the top binade."""
    x = rng.uniform(-1, 1, operands["x"].shape)
    x[0, 0] = -rng.uniform(1.1, 1.99)
    return {"x": x * 2.0**127}


def all_zeros(operands: Arguments, rng: Rng) -> Arguments:
    return {"x": 0 * values.signs(operands["x"].shape, rng)}
