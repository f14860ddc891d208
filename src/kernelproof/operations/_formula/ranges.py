"""The probes that scale operands to the ends of their range, to a tiny amax, or until a cast saturates."""

import math
from dataclasses import dataclass

import numpy as np

from kernelproof.oracles._formats import F16, F64
from kernelproof.oracles._tape.dtypes import widen
from kernelproof.oracles._tape.model import Tape

from .._operation import Arguments, Numerics, Rng
from .balance import balanced
from .operands import Operand, Signature, Sizes
from .probes import Ordinary
from .ties import value_of

# The first has a normal scale, which shows a floor. Then 448 / amax overflows, amax is a subnormal of
# bfloat16, and at last its quotient by 448 is zero in float32.
_TINY_EXPONENTS = (112, 120, 123, 126, 127, 130, 133, 141, 149)
_EVERYWHERE = (123, 130)
# These are multiples of the largest code. Some round to the code past it, and some overflow float16.
_OVERFLOWS = np.array([0.5, 0.98, 1.02, 1.05, 1.09, 1.2, 2, 40, 300, 1e6, 1e24])
# These exponents reach below the usual clamps of 1e-10 and 1e-12, and past float16 even for a scale.
# A square still fits float32.
_ENDS, _ENDS_OF_F16 = {"low": -48, "high": 36}, {"low": -12, "high": 10}


@dataclass(frozen=True)
class Extreme:
    """A probe that scales one operand by a power of two, and others where a sum or function would hide it."""

    operand: int
    exponent: int
    everywhere = False

    def applies(self, tape: Tape) -> bool:
        return self.operand in tape.live

    def __call__(
        self, tape: Tape, signature: Signature, sizes: Sizes, numerics: Numerics, rng: Rng
    ) -> Arguments:
        real = _widened(Ordinary()(signature, sizes, numerics, rng))
        others = [i for i in _scalable(signature) if i != self.operand and tape.steps[i].dtype != F16]
        exponents = balanced(tape, self.operand, self.exponent, others)
        return _arguments(signature, [x * 2.0 ** exponents.get(i, 0) for i, x in enumerate(real)], tape)


@dataclass(frozen=True)
class FarBelowZero:
    """A probe whose logits all lie below the finite numbers with which kernels mask or start a maximum."""

    everywhere = False

    def applies(self, tape: Tape) -> bool:
        return any(step.op in ("softmax", "exp", "attention") for step in tape.steps)

    def __call__(
        self, tape: Tape, signature: Signature, sizes: Sizes, numerics: Numerics, rng: Rng
    ) -> Arguments:
        first = next(iter(signature.tensors.values()))

        def change(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
            rows[...] = (0.5 + np.abs(rows)) * (-(2.0**15) if operand is first else 1)

        return Ordinary(change)(signature, sizes, numerics, rng)


@dataclass(frozen=True)
class TinyAmax:
    """A probe whose largest amax lies just above 2^-exponent. Other rows lie lower, and all have zeros."""

    exponent: int

    @property
    def everywhere(self) -> bool:
        return self.exponent in _EVERYWHERE

    def applies(self, tape: Tape) -> bool:
        return bool(_amaxes(tape))

    def __call__(
        self, tape: Tape, signature: Signature, sizes: Sizes, numerics: Numerics, rng: Rng
    ) -> Arguments:
        real = _widened(Ordinary(_falling_rows)(signature, sizes, numerics, rng))
        amax, declared = _amaxes(tape)[0], list(signature.operands.values())
        tensors = [i for i in sorted(tape.sources(amax)) if i < len(real) and real[i].ndim]
        tensors = [i for i in tensors if not declared[i].is_coded]
        for adjustable in ([i for i in tensors if declared[i].role == "activations"], tensors):
            # The amax goes as some power of the operands: the second, for a gated unit.
            near, far = (value_of(tape, _scaled(real, adjustable, -each), amax).max() for each in (30, 40))
            if near > 512 * far > 0:
                power = round(math.log2(near / far) / 10)
                real = _scaled(real, adjustable, -40 - (self.exponent + math.floor(math.log2(far))) / power)
                break
        return _arguments(signature, real, tape)


@dataclass(frozen=True)
class Saturating:
    """A probe with one operand so large that its casts meet values near, past and far past their limit."""

    operand: int
    everywhere = True

    def applies(self, tape: Tape) -> bool:
        return bool(self._casts(tape))

    def __call__(
        self, tape: Tape, signature: Signature, sizes: Sizes, numerics: Numerics, rng: Rng
    ) -> Arguments:
        real = _widened(Ordinary()(signature, sizes, numerics, rng))
        own, factors = real[self.operand], []
        for cast in (tape.steps[index] for index in self._casts(tape)):
            reached = np.abs(value_of(tape, real, cast.inputs[0]))
            typical = np.median(reached[reached > 0]) if (reached > 0).any() else 1.0
            # Where each element has a result of its own, it is aimed at the limit.
            each = reached.reshape(own.shape).clip(min=typical / 64) if cast.shape == own.shape else typical
            factors.append(np.broadcast_to((cast.detail or tape.fmt.max) / each, own.shape))
        factor = np.choose(rng.integers(len(factors[:16]), size=own.shape), factors[:16])
        # Every other row stays near the limit, since one huge term would decide a whole sum.
        rows = np.arange(own.size).reshape(own.shape) // own.shape[-1]
        overflows = _OVERFLOWS[rng.integers(len(_OVERFLOWS) - 4 * (rows % 2))]
        real[self.operand] = own * factor * overflows
        return _arguments(signature, real, tape)

    def _casts(self, tape: Tape) -> list[int]:
        return [index for index in tape.casts if self.operand in tape.sources(index)]


def range_probes(signature: Signature) -> dict[str, Extreme | FarBelowZero | TinyAmax | Saturating]:
    declared = list(signature.operands.items())
    extreme = {
        f"range-{end}-{declared[i][0].replace('_', '-')}": Extreme(i, exponent)
        for i in _scalable(signature)
        for end, exponent in (_ENDS_OF_F16 if declared[i][1].dtype == "f16" else _ENDS).items()
    }
    saturating = {
        f"saturating-{name.replace('_', '-')}": Saturating(i)
        for i, (name, each) in enumerate(signature.operands.items())
        if each.role != "number"
    }
    tiny = {f"tiny-amax-{each}": TinyAmax(each) for each in _TINY_EXPONENTS}
    return {**extreme, "far-below-zero": FarBelowZero(), **tiny, **saturating}


def _amaxes(tape: Tape) -> list[int]:
    """Gives the steps that are the amaxes of FP8 quantizers, and of MX blocks whose scales are returned."""
    returned = set(map(tape.origin, tape.outputs))
    return tape.amaxes + [amax for scale, amax in tape.block_scales.items() if scale in returned]


def _scalable(signature: Signature) -> list[int]:
    """Gives the positions of the float tensors. Codes have every size anyway, and a number has ends."""
    declared = enumerate(signature.operands.values())
    return [i for i, each in declared if not (each.is_coded or each.is_integer or each.role == "number")]


def _falling_rows(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    rows *= np.ldexp(1.0, -(np.arange(len(rows))[:, None] % 8))
    rows[:, 1::4] = 0


def _widened(arguments: Arguments) -> list[np.ndarray]:
    return [widen(each) if np.ndim(each) else np.array(each, F64) for each in arguments.values()]


def _scaled(real: list[np.ndarray], adjustable: list[int], exponent: float) -> list[np.ndarray]:
    return [each * 2.0**exponent if i in adjustable else each for i, each in enumerate(real)]


def _arguments(signature: Signature, real: list[np.ndarray], tape: Tape) -> Arguments:
    limits = (65504 if each.dtype == "f16" else 2.0**127 for each in signature.operands.values())
    finite = (each.clip(-limit, limit) for each, limit in zip(real, limits, strict=True))
    return signature.arguments(dict(zip(signature.operands, finite, strict=True)), tape.fmt)
