"""Faults whose number is fitted to the kernel's values: a wrong constant, factor, term or clamp."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from .evaluation import Changes, after
from .graph import Expression
from .hypotheses import DETAIL, Hypothesis, Program
from .resemblance import Resemblance

_ROUND_NUMBERS = [digit * 10.0**power for power in range(-12, 8) for digit in (1, 5)]
_KNOWN = {"1.44": " (log2 of e)", "0.693": " (ln 2)"}


@dataclass(frozen=True)
class _Change:
    words: str
    function: Callable[[float, torch.Tensor], torch.Tensor]
    starts: Callable[[torch.Tensor], Sequence[float]]  # takes the right value
    idle: float = 0.0  # the number's distance from this has the digits that count


def _quantiles(x: torch.Tensor) -> list[float]:
    ordered = x[x.isfinite()].sort().values
    return [float(ordered[int(share * (len(ordered) - 1))]) for share in (0.05, 0.5, 0.95) if len(ordered)]


def _wrong_value(sizes: Sequence[int]) -> _Change:
    """Gives the change of a scalar. A fit may not find it from afar, so it starts from the likeliest."""
    of_sizes = [float(size**power) for size in sizes for power in (1, -1, 0.5, -0.5)]

    def starts(x: torch.Tensor) -> list[float]:
        near = [float(x) * factor for factor in (1, -1, 0.5, 2)]
        return [*near, 0.0, *(math.copysign(each, float(x)) for each in (*of_sizes, *_ROUND_NUMBERS))]

    return _Change("has a wrong value", lambda number, x: x.new_ones(()) * number, starts)


_FACTOR = _Change("is off by a constant factor", lambda number, x: x * number, lambda x: [1], idle=1)
_OTHERS = (
    _Change("has a constant added to it", lambda number, x: x + number, lambda x: [0]),
    _Change(
        "is clamped in magnitude",
        lambda n, x: x.clamp(-n, n),
        lambda x: _quantiles(x.abs()) * bool(x.min() < 0),
    ),
    _Change("is clamped from above", lambda number, x: x.clamp(max=number), _quantiles),
    _Change("is clamped from below", lambda number, x: x.clamp(min=number), _quantiles),
)


def wrong_numbers(program: Program, resemblance: Resemblance) -> Iterator[Hypothesis]:
    """Fits a number to each expression. Of a chain in which one factor fits anywhere, the last is named."""
    graph, plain = program.graph, program.plain
    expressions = graph.expressions(reversed(graph.values()))
    scalars = [each for each in expressions if graph.size(each[0]) == 1 and not graph.steps[each[0]].inputs]
    tensors = [each for each in expressions if each not in scalars]
    of_a_scalar = _wrong_value(graph.sizes)
    for change in (_FACTOR, *_OTHERS):
        explained, is_found = set[int](), False
        tried = [(change, each) for each in tensors] + [
            (of_a_scalar, e) for e in scalars if change is _FACTOR
        ]
        for own, steps in tried:
            if explained.issuperset(steps):
                continue
            changes, value = partial(_changes, steps, own), plain.values[steps[0]]
            number, digits = _fitted(program, resemblance, changes, own, value)
            if digits and (fit := resemblance.fit(plain.outputs(changes(number)))) and fit.is_whole:
                # A number that the expression itself reads is the likeliest cause, so it is named too.
                read = {i for each in steps for i in graph.steps[each].inputs if graph.size(i) == 1}
                explained, is_found = explained | graph.tape.sources(*steps) - read, True
            words = f"{graph.name(steps[0])} {own.words}{DETAIL}: {digits}{_KNOWN.get(digits, '')}"
            yield words, partial(plain.outputs, changes(number)) if digits else lambda: None
        if is_found:
            return


def _changes(steps: Expression, change: _Change, number: float) -> Changes:
    return dict.fromkeys(steps, after(partial(change.function, number)))


def _fitted(
    program: Program,
    resemblance: Resemblance,
    changes: Callable[[float], Changes],
    change: _Change,
    value: torch.Tensor,
) -> tuple[float, str]:
    """Gives the number that comes nearest to the kernel's values, and its digits if it comes near."""

    def misses(number: float) -> np.ndarray:
        theirs = program.plain.outputs(changes(number))
        values = resemblance.got * np.nan if theirs is None else resemblance.at_wrong(theirs)
        weighted = np.nan_to_num((values - resemblance.got) * resemblance.weights, nan=1, posinf=1, neginf=1)
        return weighted[resemblance.telling]

    def loss(number: float) -> float:
        return float(np.square(misses(number)).sum())

    if not (starts := change.starts(value)):
        return 0.0, ""
    unit = 0.0 if change.idle else next(iter(_quantiles(value.abs())[1:]), 0.0) or 1.0
    number = _least_squares(misses, min(starts, key=loss) if starts[1:] else starts[0], unit)
    if number is None or not math.isfinite(number):
        return 0.0, ""
    # The fewest digits that do as well, so that each case gives the same.
    least, idle = loss(number), change.idle if abs(number - change.idle) < 0.05 else 0.0
    rounded = [idle + float(f"{number - idle:.{digits}g}") for digits in (1, 2, 3)]
    return number, f"{next((each for each in rounded[:2] if loss(each) <= 1.5 * least), rounded[2]):.8g}"


def _least_squares(misses: Callable[[float], np.ndarray], number: float, unit: float) -> float | None:
    """Takes Gauss-Newton steps from this number. Gives None if they do not bring the misses near zero."""
    now = misses(number)
    for turn in range(12):
        # A long step keeps the output's rounding out of the slope.
        step = (abs(number) if turn and number else max(abs(number), unit)) / 8
        slope = (misses(number + step) - now) / step
        if not (steepness := slope @ slope) or not np.isfinite(steepness):
            break
        move = -float(slope @ now / steepness)
        is_last = (slope @ now) ** 2 < steepness * (now @ now) / 10  # little of what is left lies this way
        for _ in range(1 if is_last else 6):
            if (then := misses(number + move)) @ then < now @ now:
                number, now = number + move, then
                break
            move /= 2
        else:
            break
        if is_last:
            break
    return number if np.median(np.abs(now)) < 0.05 else None
