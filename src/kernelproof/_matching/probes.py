"""Probes that follow from an example call. They have its shapes and strides, and other values.

Nothing is declared, so what must stay valid is read from the example. Integers and masks never change.
A float tensor keeps its zeros, its infinities, its repeated slices and, unless it is plainly data, its sign.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import ml_dtypes
import numpy as np

from kernelproof._tracing.recorder import MASKS_FROM
from kernelproof.operations._formula.operands import Operand, Signature
from kernelproof.operations._formula.probes import PROBES, Ordinary
from kernelproof.operations._operation import Arguments, Numerics, Probe
from kernelproof.oracles._formats import BF16, F16
from kernelproof.oracles._rounding import bits
from kernelproof.oracles._tape.dtypes import is_fp8, is_wide, narrow, widen
from kernelproof.oracles._tape.model import Tape

from .example import NUMBERS, laid_out

EXAMPLE, OTHER_NUMBERS = "example", "other-numbers"
_EXACT = ("integers", "rounding-ties", "peaks-at-the-ends")  # the probes whose scales are powers of two
# These probes have FP8 codes up to the largest.
_WHOLE_RANGE = ("one-hot", "few-terms", "any-magnitude", "large-input")
_RANGE = {"tiny": (-56, -12), "huge": (20, 9)}  # exponents of two: the usual one, and float16's
# The same for the inputs of the probes that change the call's Python floats.
_RANGE_WITH_NUMBERS = {"": (0, 0), "tiny-input-with-": (-30, -16), "large-input-with-": (6, 5)}
_FACTORS = (0.75, 0.6, 0.85, 0.55, 0.7)  # of the floats in turn, so that two equal ones come apart
# These amaxes lie where one scale rule or another steps to the next exponent.
_EDGES = {"below-2": 2 - 2.0**-7, "of-2": 2.0, "above-1.75": 1.75 + 2.0**-7, "above-1.5": 1.5 + 2.0**-7}
_TINY_AMAX = -123  # an exponent at which largest / amax overflows
_HUGE_AMAX = 56  # an exponent that exposes a clamp on a scale, while squares still fit in float32
_MOST_RANGED = 8  # operands that get probes of their own range
Rng = np.random.Generator


@dataclass(frozen=True)
class _Tensor:
    """One operand whose values may change."""

    example: np.ndarray
    kept: np.ndarray  # the elements that stay as they are
    repeats: dict[int, np.ndarray]  # by axis: for each slice, the first that equals it
    sign: int  # that all its values keep, or 0
    is_scale: bool
    has_powers_of_two: bool
    size: float  # of a typical element

    def with_values(self, values: np.ndarray) -> np.ndarray:
        """Gives the operand with these float64 values, changed as needed to keep it valid."""
        limits = ml_dtypes.finfo(self.example.dtype)
        values = np.broadcast_to(values, self.example.shape)
        if self.sign:
            least = float(limits.smallest_normal) if self.is_scale else 0
            values = self.sign * np.maximum(np.abs(values), least)
        if self.has_powers_of_two:
            values = np.ldexp(0.5, np.frexp(values)[1])
        for axis, firsts in self.repeats.items():
            values = values.take(firsts, axis)
        most = 2.0**15 if self.has_powers_of_two and self.example.dtype == F16 else float(limits.max)
        new = narrow(np.asarray(values.clip(-most, most)), self.example.dtype)
        strides = [each // self.example.itemsize for each in self.example.strides]
        return laid_out(np.where(self.kept, self.example, new), strides)


class Probes:
    """The probes of one example call, chosen by the steps on its reference's tape."""

    def __init__(self, example: Arguments, tape: Tape) -> None:
        self._example, self._tape = example, tape
        floats = {
            name: each
            for name, each in example.items()
            if isinstance(each, np.ndarray) and each.size and (is_wide(each.dtype) or is_fp8(each.dtype))
        }
        left, right = ({list(example)[i] for i in _factors(tape, side)} for side in (0, 1))
        data = [name for name in floats if "scale" not in name.lower() and not _is_mask(name, floats[name])]
        main = max(data, key=lambda name: floats[name].size, default=None)
        self._tensors = {
            name: _tensor_of(name, each, name == main or name in left | right)
            for name, each in floats.items()
            if not _is_mask(name, each)
        }
        declared = {
            name: Operand(
                "weights" if name in right - left or (x.ndim == 1 and name != main) else "activations",
                x.shape,
            )
            for name, each in self._tensors.items()
            if (x := each.example).ndim and not each.is_scale
        }
        self._signature = Signature(declared, {})
        self._activations = [
            name
            for name, x in declared.items()
            if x.role == "activations" and not is_fp8(example[name].dtype)
        ]

    def __iter__(self) -> Iterator[Probe]:
        """Yields the probes, of which the first is the example itself."""
        yield Probe(EXAMPLE, lambda shape, numerics, rng: dict(self._example))
        for name in PROBES if self._signature.operands else ():
            yield _probe(name, partial(self._derived, name))
        if self._activations:
            yield _probe("large-offset", self._offset)
            yield _probe("large-negative-input", self._large_negative)
        if self._signature.matrices:
            yield _probe("few-terms", partial(self._derived, "few-terms"))
        yield _probe("all-negative", partial(self._all, lambda x: -2 * np.abs(x)))
        if any(step.op == "softmax" for step in self._tape.steps):  # many weights count, and no value cancels
            yield _probe("mild-and-positive", partial(self._all, lambda x: 1.2 + 0.4 * x))
        if any(step.op == "topk" for step in self._tape.steps):
            yield _probe("near-ties", partial(self._all, lambda x: x * 2.0**-10))
        if self._tape.in_place:
            yield _probe("stale-outputs", self._stale_outputs)
        ranged = [name for name, each in self._tensors.items() if not is_fp8(each.example.dtype)]
        for name in ranged[:_MOST_RANGED]:
            label, is_f16 = re.sub(r"\W+", "-", name).strip("-"), self._tensors[name].example.dtype == F16
            for word, exponents in _RANGE.items():
                yield _probe(f"{word}-values-of-{label}", partial(self._ranged, name, exponents[is_f16]))
            if self._tape.amaxes and not is_f16 and not self._tensors[name].is_scale:
                yield _probe(f"vast-amax-from-{label}", partial(self._ranged, name, _HUGE_AMAX))
            if self._tape.scales and not is_f16 and not self._tensors[name].is_scale:
                probe = _probe(f"tiny-amax-from-{label}", partial(self._ranged, name, _TINY_AMAX))
                yield replace(probe, underflows=True)
        if any(step.op in ("log2", "reinterpret") for step in self._tape.steps):
            for name, amax in _EDGES.items():
                yield _probe(f"amax-{name}", partial(self._with_amax, amax))
        if any(step.op == "nearest" for step in self._tape.steps):
            yield _probe("ties-of-integers", self._ties_of_integers)
        yield from self._of_numbers(self._example.get(NUMBERS, ()))

    def _of_numbers(self, numbers: tuple[float, ...]) -> Iterator[Probe]:
        """Yields the probes that expose a kernel which ignores a float, even an epsilon or a cap."""
        others = tuple(each * _FACTORS[i % len(_FACTORS)] for i, each in enumerate(numbers))
        for prefix, exponents in _RANGE_WITH_NUMBERS.items() if any(numbers) else ():
            yield _probe(prefix + OTHER_NUMBERS, partial(self._with_numbers, others, exponents))
        if not all(numbers):
            others = tuple(each or 0.25 for each in numbers)
            yield _probe(f"{OTHER_NUMBERS}-for-zeros", partial(self._with_numbers, others, (0, 0)))
        if any(numbers) and self._tape.casts:
            yield _probe(f"ties-with-{OTHER_NUMBERS}", self._ties_with_numbers)

    def ordinary(self) -> Probe:
        return _probe("ordinary-values", partial(self._derived, "ordinary-values"))

    def _values(self, probe: str, numerics: Numerics, rng: Rng) -> dict[str, np.ndarray]:
        """Gives float64 values for every tensor. FP8 codes are stretched over their range."""
        build = Ordinary(_few_terms) if probe == "few-terms" else PROBES[probe][0]
        found = build(self._signature, {}, numerics, rng) if self._signature.operands else {}
        values = {name: widen(each) for name, each in found.items()}
        for name, each in self._tensors.items():
            shape = each.example.shape
            if name not in values:
                exact = 2.0 ** (round(math.log2(each.size)) + rng.integers(2, size=shape))
                values[name] = exact if probe in _EXACT else each.size * 2.0 ** rng.uniform(-1.5, 1.5, shape)
            elif is_fp8(each.example.dtype) and (largest := np.abs(values[name]).max()):
                limit = float(ml_dtypes.finfo(each.example.dtype).max)
                limit = 2 * limit if probe in _WHOLE_RANGE else min(limit, 8 * each.size)
                values[name] *= 2.0 ** math.floor(math.log2(limit / largest))
                if probe == "one-hot" and name in self._signature.matrices:
                    values[name] *= 2.0 ** rng.integers(-18, 1, shape)
        return values

    def _arguments(self, values: dict[str, np.ndarray]) -> Arguments:
        return self._example | {name: self._tensors[name].with_values(each) for name, each in values.items()}

    def _derived(self, probe: str, numerics: Numerics, rng: Rng) -> Arguments:
        """Gives the arguments of one of the probes that every formula has."""
        return self._arguments(self._values(probe, numerics, rng))

    def _ranged(self, name: str, exponent: int, numerics: Numerics, rng: Rng) -> Arguments:
        """Makes one operand far smaller or larger than usual."""
        values = self._values("ordinary-values", numerics, rng)
        sign = 1 if values[name].max() > 0 else -1  # a running maximum needs a positive value
        values[name] = values[name] * sign * 2.0 ** (exponent - math.frexp(np.abs(values[name]).mean())[1])
        return self._arguments(values)

    def _all(self, change: Callable[[np.ndarray], np.ndarray], numerics: Numerics, rng: Rng) -> Arguments:
        """Applies one change to the ordinary values of every tensor but the scales."""
        values = self._values("ordinary-values", numerics, rng)
        return self._arguments(values | {name: change(values[name]) for name in self._signature.operands})

    def _stale_outputs(self, numerics: Numerics, rng: Rng) -> Arguments:
        """Fills the operands that are written in place with contents that show if they are left there.

        That is NaN where the reference overwrites every element, and varied integers in place of equal ones.
        """
        arguments = self._derived("ordinary-values", numerics, rng)
        for position in self._tape.in_place:
            old = arguments[name := list(arguments)[position]]
            if name in self._tensors and position not in self._tape.live:
                old[...] = np.nan
            elif old.dtype.kind in "biu" and old.size and (old == old.flat[0]).all():
                new = rng.integers(1, 100 if old.itemsize == 1 else 4, old.shape).astype(old.dtype)
                arguments[name] = laid_out(new, [each // old.itemsize for each in old.strides])
        return arguments

    def _large_negative(self, numerics: Numerics, rng: Rng) -> Arguments:
        """Puts every logit far below zero, where a running maximum must not start."""
        values = self._values("one-sign", numerics, rng)
        return self._arguments(values | {name: values[name] * 2.0**17 for name in self._activations})

    def _ties_with_numbers(self, numerics: Numerics, rng: Rng) -> Arguments:
        """Makes each small number a power of two, so that its quotients are on ties for every kernel."""
        powers = (
            math.copysign(2.0 ** (math.frexp(x)[1] - 1), x) if 0 < abs(x) < 8 else x
            for x in self._example[NUMBERS]
        )
        return self._derived("few-bits", numerics, rng) | {NUMBERS: tuple(powers)}

    def _offset(self, numerics: Numerics, rng: Rng) -> Arguments:
        """Puts rows so far from zero that a variance from their moments cancels."""
        values = self._values("ordinary-values", numerics, rng)
        for name in self._activations:
            values[name] = values[name] / 4 + (170 if self._example[name].dtype == BF16 else 1300)
        return self._arguments(values)

    def _with_amax(self, amax: float, numerics: Numerics, rng: Rng) -> Arguments:
        """Gives every block of the activations this amax."""
        values = self._values("ordinary-values", numerics, rng)
        for name in self._activations:
            values[name] = (values[name] / 2).clip(-amax, amax)
            values[name][..., ::8] = amax
        return self._arguments(values)

    def _ties_of_integers(self, numerics: Numerics, rng: Rng) -> Arguments:
        """Gives halves under an amax of 127, whose scale is 1."""
        values = self._values("integers", numerics, rng)
        for name in self._activations:
            values[name] = rng.integers(-254, 255, values[name].shape) / 2
            values[name][..., ::8] = 127
        return self._arguments(values)

    def _with_numbers(
        self, numbers: tuple[float, ...], exponents: tuple[int, int], numerics: Numerics, rng: Rng
    ) -> Arguments:
        """Gives other Python floats, and activations that are scaled by a power of two."""
        values = self._values("ordinary-values", numerics, rng)
        for name in self._activations:
            values[name] = values[name] * 2.0 ** exponents[self._example[name].dtype == F16]
        return self._arguments(values) | {NUMBERS: numbers}


def _few_terms(rows: np.ndarray, operand: Operand, rng: Rng) -> None:
    """Leaves two terms in each sum, whose envelope is then narrow enough to expose an extra rounding."""
    if operand.role == "activations":
        rows *= rng.random(rows.shape).argsort() < 2


def _probe(name: str, build: Callable[[Numerics, Rng], Arguments]) -> Probe:
    return Probe(name, lambda shape, numerics, rng: build(numerics, rng))


def _factors(tape: Tape, side: int) -> set[int]:
    """Gives the operands that are one side of a matrix product, perhaps after they are scaled."""
    found, waiting = set(), [step.inputs[side] for step in tape.steps if step.op == "dot"]
    while waiting:
        step = tape.steps[waiting.pop()]
        if step.op == "operand":
            found.add(step.detail)
        elif step.kind.move or step.op in ("may_round", "round", "multiply", "quotient"):
            sizes = [
                math.prod(tape.steps[tape.origin(each, "may_round", "round")].shape) for each in step.inputs
            ]
            waiting.append(step.inputs[sizes.index(max(sizes))])
    return found


def _is_mask(name: str, array: np.ndarray) -> bool:
    values = widen(array)
    is_mixed = (values == 0).any() and values.any()
    is_binary = ((values == 0) | (values == 1)).all() or ((values == 0) | (values <= MASKS_FROM)).all()
    return "mask" in name.lower() or bool(is_mixed and is_binary)


def _tensor_of(name: str, array: np.ndarray, is_data: bool) -> _Tensor:
    """Reads from an example's tensor what every probe must keep of it."""
    values, patterns = widen(array), np.array(bits(array))
    if is_uniform := (patterns == patterns.flat[0]).all():  # a placeholder, as zeros or ones are
        kept = np.isinf(values)
    else:
        kept = (values == 0) | ~np.isfinite(values) | ((values <= MASKS_FROM) & (values == values.min()))
    free = values[~kept & np.isfinite(values) & (values != 0)]
    sign = 0 if is_data or not free.size else int((free > 0).all()) - int((free < 0).all())
    is_named = "scale" in name.lower()
    is_scale = sign > 0 and (is_named or free.max() < 0.1 or free.max() > 8 or array.size == 1)
    powers = bool(sign > 0 and (np.frexp(free)[0] == 0.5).all() and not is_uniform and free.size > 1)
    repeats = {} if is_uniform else {axis: _first_equal_slices(patterns, axis) for axis in range(array.ndim)}
    repeats = {axis: each for axis, each in repeats.items() if _is_repeating(each, array.size)}
    size = float(np.median(np.abs(free))) if free.size else 1.0
    return _Tensor(array, kept, repeats, sign, bool(is_scale), powers, size)


def _first_equal_slices(patterns: np.ndarray, axis: int) -> np.ndarray:
    slices = np.moveaxis(patterns, axis, 0).reshape(patterns.shape[axis], -1)
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(each.tobytes(), i) for i, each in enumerate(slices)])


def _is_repeating(firsts: np.ndarray, size: int) -> bool:
    """Says whether slices repeat. Single elements may do so by chance, so they count only if all do."""
    counts = np.bincount(firsts)[firsts]
    return bool((counts > 1).any() if size > len(firsts) else (counts > 1).all() and len(firsts) <= 1024)
