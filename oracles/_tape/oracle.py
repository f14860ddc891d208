"""The exact results of a formula, for the public oracles."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._formats import Format
from .evaluate import exact_results
from .values import Block, record


def results_of(
    formula: Callable[..., Any], fmt: Format, blocks: Mapping[str, Block] | None = None, **operands: Any
) -> list[np.ndarray]:
    """Gives the formula's outputs on checked operands, in which FP8 codes carry their dtype."""
    return exact_results(replace(record(formula, operands, fmt, blocks), ieee=True), list(operands.values()))
