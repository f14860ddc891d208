"""Inferring a quantizer's floor under amax from the scales that it returns."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, Context

import numpy as np

from kernelproof.oracles._formats import F64
from kernelproof.oracles._scales import MOST_FLOOR

from ._operation import Arguments, Expected, Numerics, Operation

_POWERS_OF_TEN = [0.0, *(float(f"1e{each}") for each in range(-37, -1))]


def needed_floor(
    operation: Operation, arguments: Arguments, numerics: Numerics, outputs: Sequence[np.ndarray]
) -> float | None:
    """Gives the least `amax_floor`, to two digits, under which none of a kernel's scales is too large.

    It is 0 if they need none, and None if no floor explains them. The codes are not judged here.
    """
    if not operation.takes_amax:
        return None
    if operation.formula.scale_rules:
        return _needed_power_of_ten(operation, arguments, numerics, outputs)
    without, most = (
        operation.expect(arguments, replace(numerics, amax_floor=floor)).outputs
        for floor in (1e-45, MOST_FLOOR)
    )
    if [each.shape for each in outputs] != [each.value.shape for each in without]:
        return None
    share = 0.0
    for got, bare, floored in zip(outputs, without, most, strict=True):
        if bare.value.itemsize == 1 or bare.high is None or floored.high is None:
            continue
        theirs, start, end = (each.astype(F64) for each in (got, bare.high, floored.high))
        above = (theirs > start) & (end > start)
        if ((theirs > start) & (theirs > end)).any():
            return None
        share = ((theirs - start)[above] / (end - start)[above]).max(initial=share)
    return float(Context(prec=2, rounding=ROUND_CEILING).create_decimal(share * MOST_FLOOR * (1 - 1e-5)))


def _needed_power_of_ten(
    operation: Operation, arguments: Arguments, numerics: Numerics, outputs: Sequence[np.ndarray]
) -> float | None:
    """Gives the floor to a power of ten, since a block's scale rises in steps and tells it only roughly."""

    def explains(floor: float) -> bool:
        reference = operation.expect(arguments, replace(numerics, amax_floor=floor))
        theirs = reference.unpacked(outputs)
        wanted = reference.given(theirs) if reference.given else reference.outputs
        return not any(wrong.any() for wrong in map(Expected.outside, wanted, theirs))

    if not explains(MOST_FLOOR):
        return None
    return _POWERS_OF_TEN[bisect_left(_POWERS_OF_TEN, True, key=explains)]
