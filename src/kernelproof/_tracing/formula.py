"""A torch reference as the formula of an operation."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from kernelproof._checks.elements import compare
from kernelproof._errors import InputError
from kernelproof._model.job import identical
from kernelproof.operations._formula import reference
from kernelproof.operations._formula.user_errors import as_input_error
from kernelproof.operations._operation import Arguments, Expected, Numerics, Reference
from kernelproof.oracles._rounding import bits
from kernelproof.oracles._tape.dtypes import format_of, is_integer, widen
from kernelproof.oracles._tape.model import Tape

from .recorder import CannotFollow
from .scaled_queries import with_scaled_queries
from .trace import Traced, trace

_MOST_KEPT = 1 << 26  # bytes of the traces that are kept for the next use
_FAR = 2.0**-4  # of an output's largest value: torch's own result is never this far from a right tape's


@dataclass(eq=False)
class TorchFormula:
    """A formula that is traced from a torch function anew for each set of operands."""

    name: str
    function: Callable[..., Any]  # takes the operands in order
    names: Sequence[str]  # of the operands
    strict: bool = False
    in_place: tuple[str, ...] | None = None  # by default, those that the function writes
    _kept: dict[bytes, Traced] = field(default_factory=dict)

    def trace(self, operands: Sequence[Any], numerics: Numerics) -> Tape:
        return self._traced(operands, numerics).tape

    def expect(self, arguments: Arguments, numerics: Numerics) -> Reference:
        """Gives the tape's envelope, which is made to hold torch's own result too."""
        operands = list(arguments.values())
        traced = self._traced(operands, numerics)
        plain = reference.expect_of(traced.tape, operands, numerics)
        tape = traced.tape
        before: list[Any] = [None] * (len(tape.outputs) - len(tape.in_place))
        before += [operands[i] for i in tape.in_place]
        scratch = [old is not None and _is_scratch(tape, i) for i, old in enumerate(before)]
        with_own = plain.given(traced.outputs) if plain.given else plain.outputs
        outputs = tuple(map(self._widened_to, with_own, traced.outputs, before))
        other_ways = [
            cache(partial(reference.expect_of, each, operands, numerics))
            for each in with_scaled_queries(tape)
        ]

        def allowing_unchanged(way: Sequence[Expected], theirs: list[np.ndarray]) -> tuple[Expected, ...]:
            """Accepts a scratch operand that the kernel has left as it was."""
            return tuple(
                Expected(each.name, each.axes, got) if may_stay and identical([got], [old]) else each
                for each, got, old, may_stay in zip(way, theirs, before, scratch, strict=True)
            )

        def given(theirs: list[np.ndarray]) -> tuple[Expected, ...]:
            is_same = identical(theirs, traced.outputs)
            found = allowing_unchanged(
                plain.given(theirs) if plain.given and not is_same else outputs, theirs
            )
            if not other_ways or _holds(found, theirs):
                return found
            ways = (allowing_unchanged(each().outputs, theirs) for each in other_ways)
            return next((each for each in ways if _holds(each, theirs)), found)

        return Reference(outputs, given if plain.given or any(scratch) or other_ways else None)

    def _traced(self, operands: Sequence[Any], numerics: Numerics) -> Traced:
        if (key := _digest(operands, numerics)) not in self._kept:
            while sum(map(_size, self._kept.values())) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
            named = dict(zip(self.names, operands, strict=True))
            try:
                with as_input_error(f"the reference {self.name}", CannotFollow):
                    traced = trace(self.function, named, numerics.fmt, self.strict, self.in_place)
            except CannotFollow as problem:
                raise NotFollowed(f"the reference {self.name} cannot be followed through {problem}") from None
            self._kept[key] = replace(traced, tape=replace(traced.tape, amax_floor=numerics.amax_floor))
        return self._kept[key]

    def _widened_to(self, expected: Expected, own: np.ndarray, before: np.ndarray | None) -> Expected:
        """Widens an envelope to hold torch's own result. Raises NotFollowed if that is far outside it.

        A NaN that the reference leaves untouched in an operand is judged.
        """
        if before is not None and expected.unjudged is not None:
            left = (bits(own) == bits(before)) & np.isnan(widen(before)) & np.isnan(widen(expected.value))
            expected = replace(expected, unjudged=expected.unjudged & ~left)
        if expected.low is None or expected.high is None:
            expected = replace(expected, low=expected.value, high=expected.value)
        assert expected.low is not None and expected.high is not None
        x, low, high = widen(own), widen(expected.low), widen(expected.high)
        if fmt := format_of(own.dtype):  # where older torch has NaN for an overflow, newer torch saturates
            x = np.where((np.abs(x) == fmt.max) & ((x < low) | (x > high)), np.nan, x)
        judged = np.ones(x.shape, bool) if expected.unjudged is None else ~expected.unjudged
        with np.errstate(invalid="ignore"):
            outside = np.where(judged & np.isfinite(x), np.fmax(low - x, x - high), 0)
        largest = np.abs(np.nan_to_num([low, high], posinf=0, neginf=0)).max(initial=0)
        if (outside > (0 if is_integer(own.dtype) else _FAR * largest)).any():
            raise NotFollowed(
                f"the reference {self.name} cannot be followed: its {expected.name} is not what its torch "
                "operators give, as when other code writes to a tensor"
            )
        low_end, high_end = np.where(x < low, own, expected.low), np.where(x > high, own, expected.high)
        broken = judged & ~np.isfinite(x) & np.isfinite(low) & np.isfinite(high)
        unjudged = ~judged | broken
        return replace(expected, low=low_end, high=high_end, unjudged=unjudged if unjudged.any() else None)


class NotFollowed(InputError):
    """Says that no kernel can be judged, since the reference does something that no step stands for."""


def _is_scratch(tape: Tape, position: int) -> bool:
    """Says whether the reference rewrites an operand from itself alone, on the way to what it returns.

    That is `q *= scale` at the top of a reference. A kernel may do the same, or leave the operand alone.
    """
    returned, index = tape.outputs[: len(tape.outputs) - len(tape.in_place)], tape.outputs[position]
    own = tape.sources(index)
    tensors = [each for each in own if tape.steps[each].op == "operand"]
    computed = {each for each in own if tape.steps[each].inputs and not tape.steps[each].kind.move}
    goes_on = any(tape.steps[each].kind.inexact for each in tape.sources(*returned) - own)
    return len(tensors) == 1 and goes_on and bool(computed & tape.sources(*returned))


def _holds(expected: Sequence[Expected], outputs: list[np.ndarray]) -> bool:
    """Says whether every element of the outputs is sound."""
    return not any(
        compare(each, got, 0, None).wrong.any() for each, got in zip(expected, outputs, strict=True)
    )


def _digest(operands: Sequence[Any], numerics: Numerics) -> bytes:
    digest = hashlib.sha1(repr(numerics).encode(), usedforsecurity=False)
    for each in operands:
        is_array = isinstance(each, np.ndarray)
        digest.update(repr((each.shape, each.dtype) if is_array else each).encode())
        digest.update(each.tobytes() if is_array else b"")
    return digest.digest()


def _size(traced: Traced) -> int:
    details = (step.detail if isinstance(step.detail, tuple) else [step.detail] for step in traced.tape.steps)
    arrays = [*traced.outputs, *(each for detail in details for each in detail)]
    return sum(each.nbytes for each in arrays if isinstance(each, np.ndarray)) + 500 * len(traced.tape.steps)
