"""Whether a kernel's wrong values change from call to call, so that no fault of its formula gives them."""

import re
from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from kernelproof._model.job import Attempt
from kernelproof.oracles._tape.dtypes import is_integer, widen

from .judged_output import JudgedOutput

# These match the `how` of a call that only repeats an earlier one.
_IN_ANOTHER_ORDER, _REPEATED = re.compile("with its waves running"), re.compile(r"call \d+ of many")
_NOISE = 0.02  # of an error, by which the order of a sum may move a wrong value


def race(runs: Sequence[Attempt], judged: Callable[[Attempt], list[JudgedOutput]]) -> str | None:
    """Gives a sentence if a call that repeats an earlier one has wrong values that no earlier call has."""
    for at, run in enumerate(runs):
        is_reordered = _IN_ANOTHER_ORDER.search(run.how)
        if not at or not (is_reordered or _REPEATED.search(run.how)):
            continue
        outputs = judged(run)
        if not all(any(map(_differ, outputs, judged(each))) for each in runs[:at]):
            continue
        if is_reordered:
            return "it looks like a race, since its outputs change with the order of its waves"
        # Repeated calls get no poisoned memory, so what a kernel never writes also changes between them.
        if any(_has_poison(output) for each in runs for output in judged(each)):
            return None
        return "it looks like a race or leftover state, since its outputs change between calls on one input"
    return None


def _differ(one: JudgedOutput, other: JudgedOutput) -> bool:
    """Says whether the two are further apart, on a wrong element, than the order of a sum explains."""
    wrong, expected, dtype = one.wrong | other.wrong, one.expected, one.got.dtype
    a, b, right = (widen(each[wrong]) for each in (one.got, other.got, expected.value))
    errors = np.abs(a - right)
    finite = errors[np.isfinite(errors)]
    room = _NOISE * np.fmax(errors, np.median(finite) if finite.size else 0)
    if expected.low is not None and expected.high is not None:
        room += widen(expected.high[wrong]) - widen(expected.low[wrong])
    if not is_integer(dtype):
        room += float(ml_dtypes.finfo(dtype).eps) * np.abs(a)
    return bool(((np.abs(a - b) > room) | (np.isfinite(a) != np.isfinite(b))).any())


def _has_poison(output: JudgedOutput) -> bool:
    got = output.got[output.wrong]
    return bool(
        (got == ml_dtypes.iinfo(got.dtype).max if is_integer(got.dtype) else np.isnan(widen(got))).any()
    )
