"""What the operands of an output's wrong elements have in common, such as an expert, a length or a size."""

from collections.abc import Iterator
from math import comb

import numpy as np

from kernelproof.operations._operation import Arguments
from kernelproof.oracles._tape.dtypes import is_integer

from .judged_output import JudgedOutput, values_at

_CHANCE = 5e-3  # a rule is given only if it is less likely than this to fit rows drawn at random
_MOST_ROWS, _MOST_VALUES = 1 << 16, 1024
_LEAST = 16  # elements, both wrong and right


def shared_operands(output: JudgedOutput, arguments: Arguments) -> str | None:
    """Gives a rule that tells the wrong elements from all right ones, in words that follow "they"."""
    arrays = {name: each for name, each in arguments.items() if isinstance(each, np.ndarray)}
    integers = {
        name: each for name, each in arrays.items() if each.ndim and each.size and each.dtype.kind == "i"
    }
    return next(_of_rows(output, integers), None) or next(_of_values(output, arrays), None)


def _of_rows(output: JudgedOutput, integers: dict[str, np.ndarray]) -> Iterator[str]:
    if not integers or not output.wrong.ndim or len(output.wrong) > _MOST_ROWS:
        return
    rows = np.count_nonzero(output.wrong.reshape(len(output.wrong), -1), axis=1) > 0
    for name, starts in integers.items():  # of a ragged batch, whose sequences have operands of their own
        if starts.ndim == 1 and (starts[0], starts[-1]) == (0, len(rows)) and (np.diff(starts) > 0).all():
            sequences = np.logical_or.reduceat(rows, starts[:-1])
            of_each = {f"`{key}`": each for key, each in integers.items() if each.shape == sequences.shape}
            yield from _by_integers(
                "sequences", sequences, of_each | {f"length by `{name}`": np.diff(starts)}
            )
    yield from _by_integers("rows", rows, {f"`{k}`": x for k, x in integers.items() if len(x) == len(rows)})


def _by_integers(what: str, wrong: np.ndarray, integers: dict[str, np.ndarray]) -> Iterator[str]:
    choices = comb(len(wrong), min(int(wrong.sum()), int((~wrong).sum()), 8))
    for name, each in integers.items():
        values = np.unique(each[wrong][:1])
        if len(values) <= _MOST_VALUES and len(np.unique(each)) < _CHANCE * choices:
            for value in values:
                if np.array_equal((each == value).reshape(len(each), -1).any(1), wrong):
                    yield f"lie in just those {what} whose {name} {'is' if each.ndim == 1 else 'has'} {value}"
        if each.ndim > 1 or len(wrong) >= _CHANCE * choices:
            continue
        least, most = each[wrong].min(), each[wrong].max()
        if np.array_equal((least <= each) & (each <= most), wrong):
            yield f"lie in just those {what} whose {name} is from {least} to {most}"
        for tile in (2**power for power in range(8, 0, -1)):
            for words, rule in (("a", each % tile == 0), ("no", each % tile != 0)):
                if np.array_equal(rule, wrong):
                    yield f"lie in just those {what} whose {name} is {words} multiple of {tile}"


def _of_values(output: JudgedOutput, arrays: dict[str, np.ndarray]) -> Iterator[str]:
    if min(len(output.wrong_at), len(output.right_at)) < _LEAST or output.expected.written is not None:
        return
    alike = {f"`{name}`": each for name, each in arrays.items() if each.shape == output.got.shape}
    for name, each in ({"the right value": output.expected.value} | alike).items():
        if is_integer(each.dtype):
            continue
        wrong, right = values_at(each, output.wrong_at), values_at(each, output.right_at)
        right = right[np.isfinite(right) & (right != 0)]  # most faults leave a zero as it is
        if len(right) < _LEAST or not np.isfinite(wrong).all():
            continue
        if wrong.max() < 0 < right.min() or right.max() < 0 < wrong.min():
            yield f"lie just where {name} is {'negative' if wrong[0] < 0 else 'positive'}"
        elif np.abs(wrong).min() > np.abs(right).max():
            yield f"lie just where {name} is past ±{np.abs(right).max():.4g}"
        elif np.abs(wrong).max() < np.abs(right).min():
            yield f"lie just where {name} is within ±{np.abs(right).min():.4g}"
