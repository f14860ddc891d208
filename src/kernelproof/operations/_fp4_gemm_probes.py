"""Probes of the FP4 GEMMs. Each takes ordinary operands and returns those to replace."""

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles._formats import E2M1, E8M0, FORMATS
from kernelproof.oracles._fp4_products import K_TILE

from ._operation import Arguments, Rng

_CODES = E2M1.values[:16]
_SIDES = {"x": "x_scale", "weight": "weight_scale"}
_MOST_PAIRS = 512  # of blocks that cancel, so that no partial sum passes 23 bits


def _is_mx(operands: Arguments) -> bool:
    return operands["x_scale"].dtype == E8M0.dtype


def _block(operands: Arguments) -> int:
    return operands["x"].shape[1] // operands["x_scale"].shape[1]


def _with_exact_alpha(operands: Arguments, new: Arguments, rng: Rng) -> Arguments:
    return new if _is_mx(operands) else new | {"alpha": 2.0 ** int(rng.integers(-30, 4))}


def _unequal_scales(shape: tuple[int, ...], rng: Rng) -> np.ndarray:
    """Gives powers of two around 1 that differ between rows, and from each block to the next."""
    along = rng.integers(1, 3, shape).cumsum(axis=1) % 3
    return np.ldexp(1.0, along + rng.integers(-5, 4, (shape[0], 1)))


def every_code(operands: Arguments, rng: Rng) -> Arguments:
    """Gives every code under unequal powers of two. The sums are exact, so one wrong term shows."""
    new = {name: values.choose(_CODES, operands[name].shape, rng) for name in _SIDES}
    new |= {name: _unequal_scales(operands[name].shape, rng) for name in _SIDES.values()}
    return _with_exact_alpha(operands, new, rng)


def large_partial_sums(operands: Arguments, rng: Rng) -> Arguments:
    """Makes the second half of the blocks cancel the first, but for one small term in each block.

    A block's sum takes up to 13 bits, and the outermost two blocks carry the running sum past 20.
    """
    (m, blocks), n, size = operands["x_scale"].shape, len(operands["weight"]), _block(operands)
    x, weight = np.zeros((m, blocks, size)), values.choose(np.array([4.0, 6.0]), (n, blocks, size), rng)
    weight[::2] = 6
    up = np.arange(min(blocks // 2, _MOST_PAIRS))
    down = blocks - 1 - up
    x[:, up], x[:, down], weight[:, down] = 6, -6, weight[:, up]
    small = rng.integers(size)
    x[..., small] = 0.5
    weight[..., small] = values.choose(np.array([-1.5, -1, -0.5, 0.5, 1, 1.5]), (n, blocks), rng)
    x_scale, weight_scale = (np.ldexp(np.ones(blocks), rng.integers(-6, 0, (rows, 1))) for rows in (m, n))
    if blocks > 2:
        x[:, [0, -1], small] = 0
        x_scale[:, [0, -1]] *= 2**9
    x = x.reshape(m, -1) * values.signs((m, 1), rng)
    new = {"x": x, "weight": weight.reshape(n, -1), "x_scale": x_scale, "weight_scale": weight_scale}
    return _with_exact_alpha(operands, new, rng)


def _read_back(reader: str, read: str, operands: Arguments, rng: Rng) -> Arguments:
    """Makes each row of `reader` take one column of the operand `read`, which has every code and scale."""
    (rows, k), scales = operands[reader].shape, operands[_SIDES[read]].shape
    hot = np.zeros((rows, k))
    hot[np.arange(rows), np.append(k - 1, rng.integers(k, size=rows - 1))] = rng.choice([-2, 0.5, 1, 4], rows)
    pool = np.exp2(np.arange(-60.0, 61)) if _is_mx(operands) else FORMATS["e4m3"].magnitudes[:-1]
    return {
        reader: hot,
        read: values.choose(_CODES, operands[read].shape, rng),
        _SIDES[reader]: _unequal_scales(operands[_SIDES[reader]].shape, rng),
        _SIDES[read]: values.fill(pool, scales, rng),
    }


def one_hot(operands: Arguments, rng: Rng) -> Arguments:
    """Makes the tokens read back the weights. Alpha puts a power of two just past a bfloat16 tie."""
    alpha = {} if _is_mx(operands) else {"alpha": np.ldexp(1 + 2.0**-8 + 2.0**-19, rng.integers(-46, 9))}
    return _read_back("x", "weight", operands, rng) | alpha


def one_hot_weights(operands: Arguments, rng: Rng) -> Arguments:
    return _read_back("weight", "x", operands, rng)


def one_tile(operands: Arguments, rng: Rng) -> Arguments:
    """Gives each token codes in one tile of K alone, so that no split of K rounds its sums twice."""
    new, (m, k) = every_code(operands, rng), operands["x"].shape
    new["x"] *= np.arange(k) // K_TILE == rng.integers(k, size=(m, 1)) // K_TILE
    return new


def least_scales(operands: Arguments, rng: Rng) -> Arguments:
    """Gives a quarter of the blocks the scale byte 0. Half of those hold zeros, as do some whole rows."""
    new = every_code(operands, rng)
    for codes, scale in _SIDES.items():
        kinds = rng.integers(8, size=new[scale].shape)
        kinds[2::5] = 0
        new[scale] = np.where(kinds < 2, 0, new[scale])
        new[codes] *= (kinds != 0).repeat(_block(operands), axis=1)
    return new


def nan_scales(operands: Arguments, rng: Rng) -> Arguments:
    """Gives every third row a NaN scale in its first block, its last or another. It may spoil no other row.

    The other scales are small, so a kernel that reads E8M0's 255 as 2^128 gives a number.
    """
    new: Arguments = {} if _is_mx(operands) else {"alpha": 1.0}
    for codes, scale in _SIDES.items():
        rows, blocks = operands[scale].shape
        new[codes] = values.choose(_CODES[2:8], operands[codes].shape, rng)
        new[scale] = np.ldexp(1.0, rng.integers(2, size=(rows, blocks)) - 16 * _is_mx(operands))
        poisoned = np.arange(1, rows, 3)
        new[scale][poisoned, np.resize([0, -1, 0, rng.integers(blocks)], len(poisoned))] = np.nan
    return new


def _extreme_scales(own: str, other: str, operands: Arguments, rng: Rng) -> Arguments:
    """Gives each row one term, under a scale byte from 1 to 254. Its product is normal in any order."""
    rows, k = operands[own].shape
    ends = rng.permutation([127, -126, 126, -125, 125, -124, 113, -113][: max(rows, 2)])
    exponents = np.append(ends, rng.permutation(np.arange(-123, 125)))[np.arange(rows) % 256]
    is_tiny = exponents < 0
    hot = np.zeros((rows, k))
    hot[np.arange(rows), 2 * rng.integers(k // 2, size=rows) + is_tiny] = np.where(is_tiny, 4, 0.5)
    return {
        own: hot,
        other: np.resize([0.5, 4], k) * values.signs(operands[other].shape, rng),
        _SIDES[own]: np.ldexp(1.0, exponents)[:, None],
        _SIDES[other]: 1.0,
    }


def extreme_x_scales(operands: Arguments, rng: Rng) -> Arguments:
    return _extreme_scales("x", "weight", operands, rng)


def extreme_weight_scales(operands: Arguments, rng: Rng) -> Arguments:
    return _extreme_scales("weight", "x", operands, rng)


def far_apart_scales(operands: Arguments, rng: Rng) -> Arguments:
    """Puts each block's two scales near 2^100 and 2^-100, and swaps them from one block to the next."""
    new = every_code(operands, rng)
    factors = np.resize([2.0**100, 2.0**-100], new["x_scale"].shape[1])
    return new | {"x_scale": new["x_scale"] * factors, "weight_scale": new["weight_scale"] / factors}
