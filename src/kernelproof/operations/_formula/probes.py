"""The probes that follow from an operation's operands alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.oracles._formats import BF16, F64
from kernelproof.oracles._tape.dtypes import narrow, widen

from .._operation import Arguments, Numerics, Rng
from . import integers
from .operands import Operand, Signature, Sizes, ordinary_number


@dataclass(frozen=True)
class Integers:
    """A probe of small integers times powers of two, so that sums are exact and one wrong term shows."""

    most: int

    def __call__(self, signature: Signature, sizes: Sizes, numerics: Numerics, rng: Rng) -> Arguments:
        pool = np.array([sign * each for each in range(1, self.most + 1) for sign in (-1.0, 1.0)])
        shapes, real = signature.shapes(sizes), Arguments()
        k = max((shapes[name][-1] for name in signature.matrices), default=1)
        # Only so many terms are kept that no partial sum passes the accumulator's bits, under any scales.
        scaled = sum(each.role == "scales" for each in signature.operands.values())
        stretches = max(k / (2 * (numerics.accumulator.run or k)), 1)
        terms = min(k, stretches * 2**numerics.accumulator.bits / ((self.most + 1) ** 2 / 4 * 1.5**scaled))
        unit = 2.0 ** -round(math.log2(math.sqrt(terms) * self.most**2 / 6))  # sums of about 2
        for name, each in signature.operands.items():
            if each.role == "number":
                least, most = math.ceil(math.log2(each.ends[0])), math.floor(math.log2(each.ends[1]))
                real[name] = 2.0 ** int(rng.integers(least, most + 1)) if least <= most else each.ends[0]
            elif each.is_integer:
                real[name] = integers.draw(each, sizes, rng)
            elif each.role == "scales":
                real[name] = np.ldexp(
                    unit if each.of in signature.matrices else 1.0, _steps(each, shapes[name], rng)
                )
            else:
                real[name] = values.choose(pool, shapes[name], rng)
                if name in signature.matrices and not each.is_coded:
                    real[name] *= unit
                if each.role == "activations" and shapes[name][-1] == k and terms < k:
                    real[name] *= rng.random(shapes[name]) < terms / k
        return signature.arguments(real, numerics.fmt)


def _peaks_at_the_ends(signature: Signature, sizes: Sizes, numerics: Numerics, rng: Rng) -> Arguments:
    """Builds the sweep's probe. Every other token has small integers, in whose sums one wrong term shows.

    The rest have full mantissas. The largest value of a row lies in its last or its first column.
    """
    arguments = Integers(3)(signature, sizes, numerics, rng)
    multiplied = len(signature.tensors) > 1
    for name, each in signature.tensors.items():
        if each.role == "activations" or not multiplied:
            rows = widen(arguments[name]).reshape(-1, arguments[name].shape[-1])
            if not each.is_coded:
                rows[-2::-2] *= rng.uniform(0.5, 1, rows[-2::-2].shape)
            peak = np.abs(rows).max()
            rows[:, -1], rows[-3::-4, 0], rows[-1, -1] = 2 * peak, -3 * peak, 4 * peak
            arguments[name] = narrow(rows, arguments[name].dtype).reshape(arguments[name].shape)
    return arguments


def _steps(scales: Operand, shape: tuple[int, ...], rng: Rng) -> np.ndarray:
    """Gives exponents that differ freely between rows, and by one along a sum."""
    along = scales.block[-1] is not None
    rows = rng.integers(-2, 3, (*shape[:-1], 1) if along else shape)
    return rows + (rng.integers(2, size=shape) if along else 0)


@dataclass(frozen=True)
class Ordinary:
    """A probe of normal values with full mantissas. `change` then alters each operand in place."""

    change: Callable[[np.ndarray, Operand, Rng], None] | None = None

    def __call__(self, signature: Signature, sizes: Sizes, numerics: Numerics, rng: Rng) -> Arguments:
        real = Arguments()
        for name, each in signature.operands.items():
            if each.role == "number":
                real[name] = rng.choice([*each.ends, *(ordinary_number(each, rng) for _ in range(4))])
            elif each.is_integer:
                real[name] = integers.draw(each, sizes, rng)
            elif each.role != "scales":
                shape = each.shape(sizes)
                if name in signature.matrices:
                    real[name] = values.choose(
                        rng.standard_normal(256) * 2 / math.sqrt(shape[-1]), shape, rng
                    )
                    real[name] *= rng.uniform(0.5, 1.5, (*shape[:-1], 1))
                else:
                    real[name] = rng.standard_normal(shape)
                if self.change:
                    self.change(real[name].reshape(-1, shape[-1]), each, rng)
                if each.dtype == "f16":
                    real[name] = real[name].clip(-65504, 65504)
        return signature.arguments(real, numerics.fmt)


def _times(exponent: int) -> Ordinary:
    def change(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
        rows *= 2.0**exponent if operand.role == "activations" else 1

    return Ordinary(change)


def _any_magnitude(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    """Reaches FP8's subnormals and its saturation, and where an exponential overflows."""
    if operand.role == "activations":
        rows *= np.ldexp(1.0, rng.integers(-16, 8, rows.shape))


def _unequal_rows(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    rows *= np.ldexp(1.0, rng.integers(-8, 7, (len(rows), 1)))


def _one_hot(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    """Makes each token read one column, the first token the last. FP8 weights hold codes of every size."""
    if operand.role == "activations":
        columns = np.append(-1, rng.integers(rows.shape[1], size=len(rows) - 1))
        hot = values.log_uniform((len(rows),), 0, 4, rng) * values.signs((len(rows),), rng)
        rows[...] = 0
        rows[np.arange(len(rows)), columns] = hot
    elif operand.dtype == "fp8":
        rows *= np.ldexp(1.0, rng.integers(-18, 1, rows.shape))


def _outliers(sign: int, rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    """Puts an outlier in each token: the first token's at the end, and the second's at the start."""
    if operand.role == "activations":
        columns = np.append([-1, 0], rng.integers(rows.shape[1], size=len(rows)))[: len(rows)]
        rows[np.arange(len(rows)), columns] = sign * values.log_uniform((len(rows),), 7, 14, rng)


def _far_from_zero(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    """Moves whole tokens to where an exponential vanishes or overflows, unless their maximum is taken out."""
    if operand.role == "activations":
        rows[...] = 8 * rows + np.resize([-160, 160], (len(rows), 1))


def _tiny_vectors(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    rows *= 2.0**-28 if operand.role == "activations" or len(operand.dims) == 1 else 1


def _zeros(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    """Puts zeros of both signs in whole rows, and in the first half of others."""
    rows[int(operand.role == "weights") :: 3] *= 0
    rows[2::3, : -(-rows.shape[1] // 2)] *= 0


def _one_sign(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    """Gives each operand one sign. The last token is far the largest, as are its products with others."""
    rows[...] = -np.abs(rows) if operand.role == "activations" else np.abs(rows) / math.sqrt(rows.shape[1])
    rows[-1] *= 32 if operand.role == "activations" else 1


def _few_bits(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    """Gives rows an amax of 7 or 15 times a power of two, so that many quotients lie on or beside ties."""
    if operand.role == "activations":
        most = rng.choice([14.0, 15.0, 21.0, 45.0, 35.0], (len(rows), 1))
        rows[...] = (rng.integers(-32, 33, rows.shape) / 32 * most).astype(BF16).astype(F64)
        rows[...] = np.where(rng.random(rows.shape) < 0.5, rows, np.round(rows * 4) / 4)


def _patterned(
    pattern: integers.Pattern, signature: Signature, sizes: Sizes, numerics: Numerics, rng: Rng
) -> Arguments:
    arguments = Ordinary()(signature, sizes, numerics, rng)
    for name, each in signature.integers.items():
        pattern(arguments[name], each, integers.limit_of(each, sizes))
    return arguments


def index_probes(signature: Signature) -> dict[str, Callable[..., Arguments]]:
    """Gives the probes that the operation's indices and masks call for."""
    return {
        name: partial(_patterned, pattern)
        for name, (pattern, is_for) in integers.PATTERNS.items()
        if any(map(is_for, signature.integers.values()))
    }


# For each probe, how to build it and whether it runs at every shape.
PROBES: dict[str, tuple[Callable[[Signature, Sizes, Numerics, Rng], Arguments], bool]] = {
    "integers": (Integers(3), True),
    "ordinary-values": (Ordinary(), True),
    "peaks-at-the-ends": (_peaks_at_the_ends, False),
    "rounding-ties": (Integers(15), False),
    "few-bits": (Ordinary(_few_bits), False),
    "one-hot": (Ordinary(_one_hot), False),
    "outliers": (Ordinary(partial(_outliers, 1)), True),
    "negative-outliers": (Ordinary(partial(_outliers, -1)), False),
    "far-from-zero": (Ordinary(_far_from_zero), False),
    "zeros": (Ordinary(_zeros), False),
    "one-sign": (Ordinary(_one_sign), False),
    "any-magnitude": (Ordinary(_any_magnitude), False),
    "unequal-rows": (Ordinary(_unequal_rows), False),
    "tiny-input": (Ordinary(_tiny_vectors), False),
    "small-input": (_times(-9), False),
    "large-input": (_times(5), False),
    "huge-input": (_times(20), False),
}
