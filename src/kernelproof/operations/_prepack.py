"""prepack_row and prepack_group64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles import encode
from kernelproof.oracles._formats import BF16, F32, Format, get_format
from kernelproof.oracles._quantizers import GROUP, packed
from kernelproof.oracles._tape.packed import Packed

from . import _formula as kp
from ._formula.reference import OutputSpec
from ._operation import Arguments, Numerics, Operands, Operation, Probe, Quantization, Reference

# A probe fills [runs, length], where a run is the row or group that shares a scale.
_Filler = Callable[[int, int, Format, np.random.Generator], np.ndarray]
_MOST_RUNS = 8191  # a larger probe repeats, with this odd period


def _from_bank(group: int | None, bank: Bank, draw: Draw, shape: Any, numerics: Numerics) -> Operands:
    sample = bank.matrix(draw, shape.n, shape.k, group or 1)
    return Operands({"weight": sample.weight}, sample.provenance)


def _quantization(operands: Operands, reference: Reference, numerics: Numerics) -> Quantization:
    codes, scale = (output.value for output in reference.outputs)
    return Quantization(operands.arguments["weight"], Packed(codes, scale.reshape(len(codes), -1)))


def _amax_positions(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Puts each run's amax elsewhere, from both ends inwards, with either sign and any mantissa."""
    weight = rng.uniform(-1, 1, (runs, length)) * np.ldexp(1.0, -rng.integers(4, size=(runs, length)))
    run = np.arange(runs)
    columns = np.where(run % 2, run // 2, ~(run // 2)) % length
    weight[run, columns] = values.signs((runs,), rng) * rng.uniform(1, 2, runs)
    return weight * np.ldexp(1.0, rng.integers(-8, 4, (runs, 1)))


def _ties(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Gives scales that are powers of two, so that the quotients are the ties, subnormal ones included."""
    pool = values.around_ties(fmt, BF16).astype(F32)
    weight = values.fill(
        pool[((np.abs(pool) > 2.0**-30) | (pool == 0)) & (np.abs(pool) <= fmt.max)], (runs, length), rng
    )
    weight[np.arange(runs), rng.integers(length, size=runs)] = fmt.max
    return weight * np.ldexp(1.0, rng.integers(-12, 4, (runs, 1)))


def _near_ties(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Gives ties times any scale. Where one is a bfloat16, only a true division gives the right code."""
    amax = values.log_uniform((runs, 1), -6, 2, rng).astype(BF16).astype(F32)
    ties = (fmt.magnitudes[:-2] + fmt.magnitudes[1:-1]) / 2
    # Few mantissas of amax tell both kinds of reciprocal from a division. Every other run has one of them.
    tried = 1 + np.arange(128, dtype=F32)[:, None] / 128
    near, scale = (ties * tried / fmt.max).astype(BF16).astype(F32), tried / F32.type(fmt.max)
    codes, factors = encode(near / scale, fmt.name), (1 / scale, F32.type(fmt.max) / tried)
    told = sum((codes != encode(near * factor, fmt.name)).any(axis=1) for factor in factors)
    telling = tried[told == np.max(told), 0]
    amax[::2] = np.ldexp(rng.choice(telling, amax[::2].shape), np.frexp(amax[::2])[1])
    weight = rng.choice(ties, (runs, length)) * values.signs((runs, length), rng) * amax / fmt.max
    weight[np.arange(runs), rng.integers(length, size=runs)] = amax[:, 0]
    return weight


def _range(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Gives an amax from the least whose scale is normal up to the top binade."""
    weight = rng.uniform(-1.99, 1.99, (runs, length))
    weight[np.arange(runs), rng.integers(length, size=runs)] = rng.uniform(1, 1.99, runs)
    exponents = np.concatenate([[-117, 127], rng.integers(-117, 128, runs)])[:runs, None]
    weight = np.ldexp(weight, exponents)
    return np.where(np.abs(weight) < 2.0**-126, 0.0, weight)


def _tiny(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Gives an amax in each binade whose scale is subnormal, and some zeros in every run."""
    weight = rng.uniform(-1, 1, (runs, length)) * (np.arange(length) % 4 != 1)
    weight[np.arange(runs), rng.integers(length, size=runs) & ~1] = rng.uniform(1, 1.49, runs) * values.signs(
        (runs,), rng
    )
    return np.ldexp(weight, -118 - (5 + 11 * np.arange(runs)[:, None]) % 16)


def _zeros(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Runs of zeros of either sign, beside runs of one value, of no positive one, and that sum to zero."""
    weight = _amax_positions(runs, length, fmt, rng)
    single = weight * (np.abs(weight) == np.abs(weight).max(axis=1, keepdims=True))
    kinds = rng.permutation(np.arange(runs) % 6)[:, None]
    cancelling = single - np.roll(single, 1, axis=1)
    weight = np.choose(kinds, [0.0, weight * 0.0, single, -np.abs(weight), cancelling, weight])
    weight[runs // 2 : runs // 2 + runs // 8] = 0.0  # whole rows of groups, too
    return weight


def _mixed(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Runs of every kind, for a path that only some shapes take. Even one run has near ties."""
    weight = _near_ties(runs, length, fmt, rng)
    for start, fill in ((1, _ties), (2, _tiny), (3, _zeros), (5, _range)):
        if count := len(weight[start::6]):
            weight[start::6] = fill(count, length, fmt, rng)
    return weight


def _probe(
    fill: _Filler, group: int | None, shape: Any, numerics: Numerics, rng: np.random.Generator
) -> Arguments:
    length = group or shape.k
    runs = min(shape.n * shape.k // length, _MOST_RUNS, max((1 << 22) // length, 4) - 1)
    return {"weight": np.resize(fill(runs, length, numerics.fmt, rng).astype(BF16), (shape.n, shape.k))}


FILLERS: dict[str, _Filler] = {
    "amax-positions": _amax_positions,
    "ties": _ties,
    "near-ties": _near_ties,
    "range": _range,
    "tiny-amax": _tiny,
    "zero-rows": _zeros,
    "zero-rows-ties-and-range": _mixed,
}


def _operation(name: str, group: int | None) -> Operation:
    @kp.operation({"weight": kp.weights("n", "k")}, multiple_of={"k": group or 1}, variants=["reciprocal"])
    def prepack(weight: kp.Value, *, fmt: str, variant: str | None) -> tuple[kp.Value, kp.Value]:
        return packed(weight, group, get_format(fmt).max, approximate=bool(variant))

    probes = [
        Probe(
            kind, partial(_probe, fill, group), everywhere=fill is _mixed, underflows=fill in (_tiny, _mixed)
        )
        for kind, fill in FILLERS.items()
    ]
    return prepack._built_in(
        probes,
        [
            OutputSpec("codes", bitwise=True, enveloped=("reciprocal",)),
            OutputSpec("scale", ("row", "group") if group else ()),
        ],
        name=name,
        from_bank=partial(_from_bank, group),
        quantization=_quantization,
        faults=f"quantizers:{name}",
    )


OPERATIONS = (
    _operation("prepack_row", None),
    _operation("prepack_group64", GROUP),
)
