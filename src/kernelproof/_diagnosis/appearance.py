"""What the wrong values of an output look like beside the right ones."""

import numpy as np

from kernelproof.oracles._rounding import bits, ordinals
from kernelproof.oracles._tape.dtypes import is_integer

from .judged_output import JudgedOutput, values_at

_LEAST = 8  # elements, since fewer may have anything in common by chance
_MOST = 0.9  # the share of the wrong elements for which a description must hold
_FEW_STEPS = 4
_MOST_SORTED = 1 << 20


def appearance(output: JudgedOutput, before: np.ndarray | None) -> str | None:
    """Gives the words that follow "the wrong elements". `before` has an in-place output's old contents."""
    at, expected = output.wrong_at, output.expected
    y, r = values_at(output.got, at), values_at(expected.value, at)
    if expected.written is not None and not expected.written.flat[at].any():
        return "lie outside what was to be written"
    if before is not None and np.array_equal(bits(before.flat[at]), bits(output.got.flat[at])):
        return "were not written, and hold their old values"
    if np.isnan(y).all():
        return "are NaN: never written, read from outside a tensor, or from 0 / 0 or an overflow"
    if not np.isfinite(y).any():
        return "are infinite or NaN, as after an overflow"
    if not np.isfinite(r).any():
        return "are numbers, where NaN or an infinity is right"
    if not y.any():
        return "are zero" if r.any() else "are zeros of the wrong sign"
    if not r.any():
        return "should be zero"
    if len(np.unique(r[finite := np.isfinite(y) & np.isfinite(r)])) < _LEAST or finite.mean() < _MOST:
        return None
    return _of_numbers(output, at[finite], y[finite], r[finite])


def _of_numbers(output: JudgedOutput, at: np.ndarray, y: np.ndarray, r: np.ndarray) -> str | None:
    expected, is_float = output.expected, not is_integer(output.got.dtype)
    if len(sizes := np.unique(np.abs(y))) == 1:
        return f"are all ±{sizes[0]:.6g}" if y.min() < y.max() else f"are all {y[0]:.6g}"
    steps = np.abs(ordinals(output.got.flat[at]) - ordinals(expected.value.flat[at]))
    if is_float and steps.max() == 1:
        if len(y) >= 2 * _LEAST and (np.abs(y) < np.abs(r)).all():
            return "are one step nearer to zero, as after truncating"
        return "are one step off, as after another rounding"
    # A description holds where it comes within a tenth of the error.
    slack = np.abs(y - r) / 10
    if (np.abs(y + r) <= slack / 4).mean() >= _MOST:
        return "have the wrong sign"
    if moved := _moved(output, at, y, slack / 2):
        return moved
    if (np.abs(y - (factor := np.median(y / r)) * r) <= np.minimum(slack, np.abs(y) / 10)).mean() >= _MOST:
        return (
            f"are {factor:.3g} times the right values" if f"{factor:.3g}" != "1" else "share a factor near 1"
        )
    if (np.abs(y - r - (offset := np.median(y - r))) <= slack).mean() >= _MOST:
        return f"are the right values plus {offset:.3g}"
    for name, index in zip(expected.axes, np.unravel_index(at, output.got.shape), strict=False):
        if _is_set_by(index, y / r, np.minimum(slack, np.abs(y) / 10) / np.abs(r)):
            return f"are the right values times a factor for each {name}"
        if _is_set_by(index, y - r, slack):
            return f"are the right values plus a term for each {name}"
    if is_float and steps.max() <= _FEW_STEPS:
        return "are a few steps off, as after a step with too little precision"
    if is_float and np.abs(y - r).max() < np.sqrt(np.mean(r**2)) / 32:
        return "are slightly off, as when a step is less precise or a small term is missing"
    return None


def _is_set_by(index: np.ndarray, values: np.ndarray, slack: np.ndarray) -> bool:
    """Says whether the elements that share an index share their value too."""
    order = np.argsort(index, kind="stable")
    same = index[order][1:] == index[order][:-1]
    close = np.abs(np.diff(values[order])) <= slack[order][1:]
    return bool(same.sum() >= 2 * _LEAST and close[same].mean() >= _MOST)


def _moved(output: JudgedOutput, at: np.ndarray, y: np.ndarray, slack: np.ndarray) -> str | None:
    """Finds the place in the output whose right values the wrong elements hold."""
    right, shape = output.expected.value, output.got.shape
    index, slack = np.unravel_index(at, shape), np.minimum(slack, np.abs(y) / 50)

    def holds(places: np.ndarray) -> bool:
        return bool((np.abs(y - values_at(right, places)) <= slack).mean() >= _MOST)

    if len(np.unique(y)) < _LEAST:
        return None
    for axis, name in zip(range(len(shape)), output.expected.axes, strict=False):
        shifts = (each * sign for each in (1, 2, 3, 4, 8, 16, 32, 64, 128, 256) for sign in (-1, 1))
        for shift in (each for each in shifts if abs(each) < shape[axis]):
            moved = (*index[:axis], index[axis] + shift, *index[axis + 1 :])
            if holds(np.ravel_multi_index(moved, shape, mode="wrap")):
                return (
                    f"hold the right values of the {name} {abs(shift)} {'later' if shift > 0 else 'earlier'}"
                )
    if len(shape) > 1 and holds(np.ravel_multi_index(np.unravel_index(at, shape, "F"), shape)):
        return "are the right values in column-major order"
    if output.wrong.size <= _MOST_SORTED:
        got, wanted = (np.sort(bits(each[output.wrong])) for each in (output.got, right))
        return "are the right values in another order" if np.array_equal(got, wanted) else None
    return None
