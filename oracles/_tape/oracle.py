"""The exact results of a formula, for the public oracles."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._envelope import EXACT
from .._formats import Format
from .evaluate import evaluate
from .values import record


def results_of(formula: Callable[..., Any], fmt: Format, **operands: Any) -> list[np.ndarray]:
    """Gives the formula's outputs on checked operands, in which FP8 codes carry their dtype."""
    tape = replace(record(formula, operands, fmt), ieee=True, bounded=False)
    return [each.envelope.value for each in evaluate(tape, list(operands.values()), EXACT)]
