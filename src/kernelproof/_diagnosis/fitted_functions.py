"""Faults that compute an activation by some other function, such as a poor polynomial or a table."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from .arithmetic_faults import grouped_functions
from .evaluation import Outputs, after
from .hypotheses import DETAIL, Hypothesis, Program
from .resemblance import Resemblance

_LEAST = 128  # sampled wrong elements, of which half draw the curve and the others put it to the test


def unknown_functions(program: Program, resemblance: Resemblance) -> Iterator[Hypothesis]:
    """Yields the longest function whose error, in the one wrong output, follows from its argument alone."""
    graph, plain = program.graph, program.plain
    wrong = [each for each in resemblance.outputs if len(each.wrong_at)]
    if len(wrong) > 1 or np.count_nonzero(resemblance.telling) < _LEAST or not resemblance.is_far:
        return
    at, right = wrong[0].wrong_at, resemblance.at_wrong(plain.outputs({}) or [])
    for group in grouped_functions(graph):
        source, result = next(iter(group))
        if len(group) > 1 or not graph.shape(source) == graph.shape(result) == wrong[0].got.shape:
            continue
        # What follows is taken to be linear in the function's value, and the fit then checks that.
        if not (moved := plain.outputs({result: after(lambda y: y + 8 * y.abs() + 1)})):
            continue
        x, y = (plain.values[each].numpy().flat[at] for each in (source, result))
        errors = (resemblance.got - right) * (8 * np.abs(y) + 1) / (resemblance.at_wrong(moved) - right)
        if not (drawn := np.flatnonzero(np.isfinite(errors))[::2]).size:
            continue
        sound = plain.values[source].numpy().flat[wrong[0].right_at[::2]]
        xs, ys = np.append(x[drawn], sound), np.append(errors[drawn], np.zeros_like(sound))
        outputs = partial(_with_errors, program, source, result, xs[xs.argsort()], ys[xs.argsort()])
        if (fit := resemblance.fit(outputs())) and fit.is_whole:
            worst = drawn[np.abs(errors[drawn]).argmax()]
            example = f"{y[worst] + errors[worst]:.3g} for {y[worst]:.3g} at {x[worst]:.3g}"
            yield f"{graph.name(result)} is another function of its argument{DETAIL}: {example}", outputs
            return


def _with_errors(program: Program, source: int, result: int, xs: np.ndarray, errors: np.ndarray) -> Outputs:
    curve = torch.tensor(np.interp(program.plain.values[source].numpy(), xs, errors))
    return program.plain.outputs({result: after(curve.add)})
