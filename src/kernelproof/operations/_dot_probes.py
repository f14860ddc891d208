"""Probes of the dot product inside the GEMMs, the latent tail and the MLA gate."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.fixtures._exact_dot import bf16_ties, exact_dot
from kernelproof.oracles._formats import BF16, F32, F64
from kernelproof.oracles._tape.dtypes import widen
from kernelproof.oracles._tape.packed import Packed

from ._operation import Arguments, Numerics, Probe, Rng
from ._packing import Packing, Product

# Makes an operation's arguments of a float64 x, whose tokens differ only in sign, and of weights.
Embed = Callable[[np.ndarray, Packed, Rng], Arguments]


@dataclass(frozen=True)
class _Exact:
    """The settings of a probe whose sums are exact."""

    ties: bool = False  # sums on and beside bfloat16 ties, or else small enough to show any one wrong term
    bits: tuple[int, int] = (9, 18)  # the least and most bits of the sums on ties
    ramp: bool = False
    weight_unit: float = 1.0
    x_unit: float = 1.0
    zeros: bool = False
    outliers: bool = False


_EXACT = {
    "integers": _Exact(),
    "rounding-ties": _Exact(ties=True),
    "large-partial-sums": _Exact(ramp=True),
    # The squares of these two inputs are past float32's range, though no term or sum is.
    "subnormal-codes-tiny-input": _Exact(weight_unit=2.0**-9, x_unit=2.0**-90),
    "large-codes-huge-input": _Exact(weight_unit=16.0, x_unit=2.0**80),
    "outliers": _Exact(outliers=True),
    "zero-weights": _Exact(zeros=True),
}


def exact_probes(packing: Packing, embed: Embed, *, logits: bool = False) -> tuple[Probe, ...]:
    """Gives probes whose sums are exact. `logits` puts them from -16 to 0, where a sigmoid shows each bit."""
    return tuple(
        Probe(
            name if packing.prepack else name.split("codes-")[-1],
            partial(_exact, kind, packing, embed, logits),
            exact=True,
        )
        for name, kind in _EXACT.items()
    )


def long_ties(packing: Packing, embed: Embed) -> Callable[..., Arguments]:
    """Gives sums that need all but two bits of float32 to be told from a tie."""
    return partial(_exact, _Exact(ties=True, bits=(22, 22)), packing, embed, False)


def _exact(
    kind: _Exact,
    packing: Packing,
    embed: Embed,
    logits: bool,
    shape: Product,
    numerics: Numerics,
    rng: Rng,
) -> Arguments:
    m, n, k, fmt = shape.m, shape.n, shape.k, packing.fmt(numerics)
    targets = (
        bf16_ties(n, *((15, 18) if logits else kind.bits), rng) if kind.ties else rng.integers(1, 128, n)
    )
    targets *= -1 if logits else values.signs((n,), rng).astype(int)
    sum_unit = (2.0**-14 if kind.ties else 2.0**-3) if logits else 1.0
    # Plain weights undo the size of the input; FP8 weights leave that to their scales.
    weight_unit = kind.weight_unit if fmt else sum_unit / kind.x_unit
    x, weights = exact_dot(
        (m, n, k), packing.groups(k), fmt, targets, rng, weight_unit=weight_unit, ramp=kind.ramp
    )
    if weights.scale is not None:
        rows = np.ldexp(sum_unit / kind.x_unit / kind.weight_unit, rng.integers(-3, 4, (n, 1)))
        weights = replace(weights, scale=(weights.scale * rows).astype(F32))
    if kind.zeros:
        weights.data[::3] = 0
        weights.data[1::3, k // 3 : 2 * k // 3] = 0
    if kind.outliers:
        _spread_exponents(x, weights, rng)
    return embed(x * kind.x_unit, weights, rng)


def _spread_exponents(x: np.ndarray, weights: Packed, rng: Rng) -> None:
    """Keeps each term, but makes its factors differ hugely in size from one run of 64 columns to the next.

    Within a run, and under row scales, nothing can make up for a huge input, so a few meet zero weights.
    """
    k = x.shape[1]
    by_row = weights.scale is not None and weights.scale.shape[1] == 1
    columns = np.minimum(rng.integers(k, size=2) | (0 if by_row else 64), k - 1)
    weights.data[:, columns] = 0
    x[:, columns] *= 2.0**40 if by_row or (columns & 64).all() else 1
    if by_row:
        return
    factors = np.ldexp(F32.type(1), np.where(np.arange(-(-k // 64)) % 2, 60, -60))
    x /= factors.repeat(64)[:k]
    if weights.scale is not None:
        weights.scale[...] *= factors
    else:
        weights.data[...] *= factors.repeat(64)[:k].astype(BF16)


def any_weights(packing: Packing, n: int, k: int, numerics: Numerics, rng: Rng) -> Packed:
    """Gives every finite code, under scales with full mantissas from far apart in float32's range."""
    fmt = packing.fmt(numerics)
    if fmt is None:
        pool = values.log_uniform((256,), -20, 20, rng) * values.signs((256,), rng)
        return Packed(values.choose(pool.astype(BF16), (n, k), rng))
    scale = values.log_uniform((n, packing.groups(k)), -40, 30, rng).astype(F32)
    return Packed(values.choose(values.finite_codes(fmt), (n, k), rng).view(fmt.dtype), scale)


def aim_beside_ties(x: np.ndarray, weights: Packed, rng: Rng) -> None:
    """Moves scales so that one-hot products lie 2^-20 from a bfloat16 tie, where a narrow scale shows."""
    if weights.scale is None:
        return
    rows = np.arange(len(weights.data))
    magnitudes = np.abs(x.astype(F64))
    columns, hot = magnitudes.argmax(axis=1)[rows % len(x)], magnitudes.max(axis=1)[rows % len(x)]
    groups = columns // (x.shape[1] // weights.scale.shape[1])
    sizes = hot * widen(weights.data[rows, columns]) * weights.scale[rows, groups]
    weights.scale[rows, groups] = weights.scale[rows, groups] * values.factors_to_near_ties(sizes, rng)


def one_hot(m: int, weights: Packed, rng: Rng) -> np.ndarray:
    """Gives tokens that each read back one column, which is made to hold every code."""
    n, k = weights.data.shape
    columns = rng.integers(k, size=m)
    if weights.fmt:
        weights.data[:, columns] = values.fill(values.finite_codes(weights.fmt), (m, n), rng).T.view(
            weights.fmt.dtype
        )
    x = np.zeros((m, k))
    x[np.arange(m), columns] = (
        (values.log_uniform((m,), -4, 4, rng) * values.signs((m,), rng)).astype(BF16).astype(F64)
    )
    return x
