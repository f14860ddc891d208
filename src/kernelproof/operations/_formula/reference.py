"""What a kernel is held to on the operands of a formula."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from kernelproof._errors import InputError
from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles._rounding import bits
from kernelproof.oracles._tape.block_formats import from_bytes
from kernelproof.oracles._tape.dtypes import IN_BYTES, is_integer, name_of, widen
from kernelproof.oracles._tape.evaluate import Given, Output, evaluate, exact_results
from kernelproof.oracles._tape.model import Tape
from kernelproof.oracles._tape.moves import spread
from kernelproof.oracles._tape.packed import Packed
from kernelproof.oracles._tape.unjudged import vanishes_in_amax

from .._operation import Arguments, Expected, Formula, Numerics, Operands, Quantization, Reference, Shape
from .operands import Filled, Signature
from .shapes import sizes_of

_PACKAGE = Path(__file__).parents[2]


@dataclass(frozen=True)
class Result:
    """What a built-in operation calls one of its outputs, and whether a contract may count its codes."""

    name: str
    axes: tuple[str, ...] = ()  # by default, those that follow from its rank
    bitwise: bool = False  # where no element has a choice, it has no envelope and must match bit for bit
    enveloped: tuple[str, ...] = ()  # the variants that keep an envelope all the same, to bound their codes


@contextmanager
def blaming(what: str, *apart: type[Exception]) -> Iterator[None]:
    """An exception in a user's function is bad input, at the innermost line that is theirs."""
    try:
        yield
    except apart:
        raise
    except Exception as error:
        frames = [
            each
            for each in traceback.extract_tb(error.__traceback__)
            if not Path(each.filename).is_relative_to(_PACKAGE) and "-packages" not in each.filename
        ]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise InputError(f"{what} raised {type(error).__name__}{where}: {error}") from None


def from_bank(signature: Signature, bank: Bank, draw: Draw, shape: Shape, numerics: Numerics) -> Operands:
    return signature.from_bank(bank, draw, sizes_of(shape), numerics.fmt)


def expect(formula: Formula, arguments: Arguments, numerics: Numerics) -> Reference:
    operands = list(arguments.values())
    return expect_of(formula.trace(operands, numerics), operands, numerics)


def expect_of(tape: Tape, operands: Sequence[Any], numerics: Numerics) -> Reference:
    positions = {tape.chosen_at(position): position for position in reversed(range(len(tape.outputs)))}
    reused = [i for i in positions if tape.readers(i) or i in tape.scales or i in tape.choices]
    vanishes = cache(partial(vanishes_in_amax, tape, operands, numerics.accumulator))

    def expected(chosen: Given) -> tuple[Expected, ...]:
        found = _expected(tape, evaluate(tape, operands, numerics.accumulator, chosen))
        return tuple(
            _any_number(each, tape) if each.unfair is not None and vanishes() else each for each in found
        )

    def key_of(theirs: Sequence[np.ndarray]) -> bytes:
        return b"".join(theirs[positions[index]].tobytes() for index in reused)

    # Until a kernel gives its own scales, the codes are those for the oracle's, which most kernels share.
    outputs = expected({index: None for index in reused if index in tape.scales})
    memo = {key_of([each.value for each in outputs]): outputs} if tape.scales.keys() >= set(reused) else {}

    def given(theirs: list[np.ndarray]) -> tuple[Expected, ...]:
        if (key := key_of(theirs)) not in memo:
            memo.clear()
            memo[key] = expected({i: theirs[positions[i]].reshape(tape.steps[i].shape) for i in reused})
        return memo[key]

    return Reference(outputs, given if reused else None)


def expect_named(
    results: Sequence[Result], formula: Formula, arguments: Arguments, numerics: Numerics
) -> Reference:
    """Beside a bitwise output, a kernel's sound choices become the reference, and so count as exact."""
    plain = expect(formula, arguments, numerics)
    named = partial(_named, numerics.variant)
    outputs = tuple(map(named, results, plain.outputs))
    adopts = any(each.bitwise for each in results)

    def given(theirs: list[np.ndarray]) -> tuple[Expected, ...]:
        found = tuple(map(named, results, plain.given(theirs))) if plain.given else outputs
        return tuple(map(Expected.adopting, found, theirs)) if adopts else found

    return Reference(outputs, given if adopts or plain.given else None)


def _named(variant: str | None, result: Result, expected: Expected) -> Expected:
    expected = replace(expected, name=result.name, axes=result.axes or expected.axes)
    if variant in result.enveloped:
        return (
            replace(expected, low=expected.value, high=expected.value) if expected.low is None else expected
        )
    if expected.low is None or expected.high is None:
        return expected
    if result.bitwise and np.array_equal(bits(expected.low), bits(expected.high)):
        return replace(expected, low=None, high=None)
    return expected


def quantization(
    signature: Signature, formula: Formula, operands: Operands, reference: Reference, numerics: Numerics
) -> Quantization:
    """Compares the first matrix with its original, and the first output with that of unquantized operands."""
    assert operands.original is not None
    name, arguments = signature.matrices[0], operands.arguments
    codes, rows = arguments[name], len(operands.original)
    packed, unquantized = Packed(codes.reshape(rows, -1)), {name: operands.original.reshape(codes.shape)}
    if scales := signature.scales_of(name):
        declared, k = signature.operands[scales], codes.shape[-1]
        *sides, width = declared.block
        runs, width = (k, width) if width and k % width else (k // (width or k), 1)
        stored = widen(from_bytes(arguments[scales], IN_BYTES.get(declared.dtype)))
        scale = spread(stored, (*codes.shape[:-1], runs), (*sides, width))
        packed = replace(packed, scale=np.broadcast_to(scale, (*codes.shape[:-1], runs)).reshape(rows, runs))
        unquantized[scales] = np.ones_like(arguments[scales])
    unquantized = operands.unquantized if isinstance(operands, Filled) else arguments | unquantized
    tape = formula.trace(list(arguments.values()), numerics)
    outputs = exact_results(tape, list(unquantized.values()))[0], reference.outputs[0].value
    return Quantization(operands.original, packed, outputs)


def _any_number(expected: Expected, tape: Tape) -> Expected:
    """Where the formula itself breaks down on a tiny amax, a kernel may give anything but NaN."""
    if expected.unfair is None or expected.low is None or expected.high is None:
        return expected
    if is_integer(expected.value.dtype):
        return expected
    dtype, unfair = expected.value.dtype, expected.unfair
    most = tape.fmt.max if dtype.itemsize == 1 else np.inf
    value, low, high = (each.copy() for each in (expected.value, expected.low, expected.high))
    value[np.isnan(widen(value))], low[unfair], high[unfair] = np.array([0, -most, most]).astype(dtype)
    return replace(expected, value=value, low=low, high=high, signed_zero=False, unfair=None)


def _expected(tape: Tape, outputs: list[Output]) -> tuple[Expected, ...]:
    expected, returned = [], len(outputs) - len(tape.in_place)
    for position, (index, output) in enumerate(zip(tape.outputs, outputs, strict=True)):
        rank, ends = len(tape.steps[index].shape), output.envelope
        axes = ("row", "column")[:rank] if rank < 3 else tuple(f"axis {i} index" for i in range(rank))
        name = "result" if returned == 1 else f"result {position} ({name_of(ends.value.dtype)})"
        is_exact = ends.low is ends.high
        expected.append(
            Expected(
                name if position < returned else tape.steps[tape.in_place[position - returned]].text,
                axes,
                ends.value,
                None if is_exact else ends.low,
                None if is_exact else ends.high,
                output.written,
                signed_zero=tape.has_signed_zero(index),
                unfair=output.unfair if output.unfair.any() else None,
            )
        )
    return tuple(expected)
