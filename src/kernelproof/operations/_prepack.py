"""prepack_row and prepack_group64."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles import encode
from kernelproof.oracles._dot import GROUP, Weights
from kernelproof.oracles._envelope import Envelope
from kernelproof.oracles._formats import BF16, F32, Format
from kernelproof.oracles._prepack import (
    codes_for,
    flushable_codes,
    is_subnormal,
    reciprocal_codes_envelope,
    scale_envelope,
)
from kernelproof.oracles._rounding import bits

from ._operation import Arguments, Expected, Numerics, Operands, Operation, Probe, Quantization, Reference
from ._shapes import GroupedMatrix, Matrix

_AXES = ("row", "column")
# A probe fills [runs, length], where a run is the row or group that shares a scale.
_Filler = Callable[[int, int, Format, np.random.Generator], np.ndarray]
_NEAR_SUBNORMAL = 2.0**-110  # under a larger scale, a subnormal weight has the code of zero anyway
_MOST_RUNS = 8191  # a larger probe repeats, with this odd period


def _from_bank(group: int | None, bank: Bank, draw: Draw, shape: Matrix, numerics: Numerics) -> Operands:
    sample = bank.matrix(draw, shape.n, shape.k, group or 1)
    return Operands({"weight": sample.weight}, sample.provenance)


def _expect(group: int | None, arguments: Arguments, numerics: Numerics) -> Reference:
    weight, fmt = arguments["weight"], numerics.fmt
    reciprocal = numerics.variant == "reciprocal"
    scales = scale_envelope(weight, group or weight.shape[1], fmt.name, reciprocal, numerics.amax_floor)
    ends = (end if group else end[:, 0] for end in (scales.value, scales.low, scales.high))
    scale = Expected("scale", ("row", "group") if group else ("row",), *ends)

    def codes(chosen: np.ndarray) -> Expected:
        flushable = chosen.min() < _NEAR_SUBNORMAL and is_subnormal(weight).any()
        if reciprocal:
            near = reciprocal_codes_envelope(weight, chosen, fmt.name)
        else:
            exact = codes_for(weight, chosen, fmt.name)
            if not flushable:
                return Expected("codes", _AXES, exact.view(fmt.dtype))
            near = Envelope(exact, exact, exact)
        near = flushable_codes(near, weight, fmt.name) if flushable else near
        return Expected("codes", _AXES, *(end.view(fmt.dtype) for end in (near.value, near.low, near.high)))

    outputs = codes(scales.value), scale

    def given(returned: list[np.ndarray]) -> tuple[Expected, ...]:
        """A sound scale is the reference, and the codes must be exact for it."""
        theirs = returned[1].reshape(scales.value.shape)
        chosen = np.where((scales.low <= theirs) & (theirs <= scales.high), theirs, scales.value)
        if np.array_equal(chosen, scales.value):
            return outputs[0].adopting(returned[0]), scale
        return codes(chosen).adopting(returned[0]), scale.adopting(returned[1])

    return Reference(outputs, given)


def _quantization(operands: Operands, reference: Reference, numerics: Numerics) -> Quantization:
    codes, scale = (output.value for output in reference.outputs)
    packed = Weights(bits(codes), scale.reshape(len(codes), -1), numerics.fmt)
    return Quantization(operands.arguments["weight"], packed)


def _amax_positions(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Each run's amax is elsewhere, from both ends inwards, with either sign and any mantissa."""
    weight = rng.uniform(-1, 1, (runs, length)) * np.ldexp(1.0, -rng.integers(4, size=(runs, length)))
    run = np.arange(runs)
    columns = np.where(run % 2, run // 2, ~(run // 2)) % length
    weight[run, columns] = values.signs((runs,), rng) * rng.uniform(1, 2, runs)
    return weight * np.ldexp(1.0, rng.integers(-8, 4, (runs, 1)))


def _ties(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Scales are powers of two, so that the quotients are the ties themselves, subnormal ones included."""
    pool = values.around_ties(fmt, BF16).astype(F32)
    weight = values.fill(
        pool[((np.abs(pool) > 2.0**-30) | (pool == 0)) & (np.abs(pool) <= fmt.max)], (runs, length), rng
    )
    weight[np.arange(runs), rng.integers(length, size=runs)] = fmt.max
    return weight * np.ldexp(1.0, rng.integers(-12, 4, (runs, 1)))


def _near_ties(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Ties times any scale. Where one is a bfloat16, only a true float32 division gives the right code."""
    amax = values.spread((runs, 1), -6, 2, rng).astype(BF16).astype(F32)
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
    """Amax from the least whose scale is normal up to the top binade."""
    weight = rng.uniform(-1.99, 1.99, (runs, length))
    weight[np.arange(runs), rng.integers(length, size=runs)] = rng.uniform(1, 1.99, runs)
    exponents = np.concatenate([[-117, 127], rng.integers(-117, 128, runs)])[:runs, None]
    weight = np.ldexp(weight, exponents)
    return np.where(np.abs(weight) < 2.0**-126, 0.0, weight)


def _tiny(runs: int, length: int, fmt: Format, rng: np.random.Generator) -> np.ndarray:
    """Amax in each binade whose scale is subnormal, down to the least bfloat16. Every run has some zeros."""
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
    fill: _Filler, group: int | None, shape: Matrix, numerics: Numerics, rng: np.random.Generator
) -> Arguments:
    assert shape.n and shape.k
    length = group or shape.k
    runs = min(shape.n * shape.k // length, _MOST_RUNS, max((1 << 22) // length, 4) - 1)
    return {"weight": np.resize(fill(runs, length, numerics.fmt, rng).astype(BF16), (shape.n, shape.k))}


_FILLERS: dict[str, _Filler] = {
    "amax-positions": _amax_positions,
    "ties": _ties,
    "near-ties": _near_ties,
    "range": _range,
    "tiny-amax": _tiny,
    "zero-rows": _zeros,
    "zero-rows-ties-and-range": _mixed,
}

OPERATIONS = tuple(
    Operation(
        name,
        shape,
        partial(_from_bank, group),
        partial(_expect, group),
        tuple(
            Probe(
                kind,
                partial(_probe, fill, group),
                everywhere=fill is _mixed,
                underflows=fill in (_tiny, _mixed),
            )
            for kind, fill in _FILLERS.items()
        ),
        quantization=_quantization,
        variants=("reciprocal",),
        zeroable={"weight": (0, 1)},
        takes_amax=True,
    )
    for name, shape, group in (("prepack_row", Matrix, None), ("prepack_group64", GroupedMatrix, GROUP))
)
