"""Comparing one output with its reference, element by element."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from kernelproof.operations._operation import Expected
from kernelproof.oracles._rounding import bits, ordinals
from kernelproof.oracles._tape.dtypes import widen

from .figures import CHUNK, Moments

_KINDS = ("nan", "inf", "zero", "largest", "number")


@dataclass
class Comparison:
    """Which elements of one output are wrong, and the figures of its error."""

    expected: Expected
    got: np.ndarray
    wrong: np.ndarray  # outside the envelope or, if there is none, more codes off than is allowed
    moments: Moments = field(default_factory=Moments)
    differing: int = 0
    code_distance: float = 0.0
    tolerance_ratio: float = 0.0  # of the error to atol + rtol × |reference|
    _worst: tuple[bool, float, int] = (False, -1.0, 0)  # whether it is wrong, its error and its flat index

    def symptoms(self) -> list[str]:
        """Lists each kind of wrong element by what it is and should be, as in `scale: nan for zero`."""
        pairs: set[int] = set()
        wrong, got, value = (each.reshape(-1) for each in (self.wrong, self.got, self.expected.value))
        for start in range(0, wrong.size, CHUNK):
            at = start + np.flatnonzero(wrong[start : start + CHUNK])
            pairs.update(np.unique(_kinds(got[at]) * len(_KINDS) + _kinds(value[at])).tolist())
        kinds = (divmod(pair, len(_KINDS)) for pair in sorted(pairs))
        return [f"{self.expected.name}: {_KINDS[given]} for {_KINDS[wanted]}" for given, wanted in kinds]

    def worst_element(self) -> str:
        """Gives the element furthest outside what is sound, or else the one with the largest error."""
        expected = self.expected
        index = np.unravel_index(self._worst[2], self.got.shape)
        text = f"{expected.name}{[int(i) for i in index]} is {_show(self.got, index)}, "
        text += f"should be {_show(expected.value, index)}"
        if (
            expected.low is not None
            and expected.high is not None
            and expected.low[index] != expected.high[index]
        ):
            text += f" (sound from {_show(expected.low, index)} to {_show(expected.high, index)})"
        if expected.written is not None and not expected.written[index]:
            text += ", as it was before the call"
        return text


def compare(
    expected: Expected, got: np.ndarray, allowed_distance: int, tolerance: tuple[float, float] | None
) -> Comparison:
    """Compares an output in chunks, so that the float64 copies stay small. One that is equal needs none."""
    comparison = Comparison(expected, got, np.zeros(got.shape, bool))
    flat_got, flat_value = got.reshape(-1), expected.value.reshape(-1)
    pieces = [slice(start, start + CHUNK) for start in range(0, got.size, CHUNK)]
    unequal = [not np.array_equal(bits(flat_got[piece]), bits(flat_value[piece])) for piece in pieces]
    for piece, differs in zip(pieces, unequal, strict=True) if any(unequal) else ():
        counted = slice(None) if expected.written is None else expected.written.reshape(-1)[piece]
        comparison.moments.add(widen(flat_got[piece][counted]), widen(flat_value[piece][counted]))
        if differs:
            at = piece.start + np.flatnonzero(bits(flat_got[piece]) != bits(flat_value[piece]))
            with np.errstate(invalid="ignore", divide="ignore"):
                _compare_at(comparison, at, allowed_distance, tolerance)
    return comparison


def tightness(outputs: tuple[Expected, ...]) -> dict[str, float]:
    """Gives the share of elements that have one sound value, and the most steps between the ends of any."""
    widths = [
        (ordinals(each.high) - ordinals(each.low)).ravel()
        for each in outputs
        if each.low is not None and each.high is not None and each.value.size
    ]
    if not widths:
        return {}
    elements = sum(each.value.size for each in outputs)
    open_ones = sum(int(np.count_nonzero(each)) for each in widths)
    return {
        "elements": elements,
        "pinned": 1 - open_ones / elements,
        "widest": max(int(w.max()) for w in widths),
    }


def _compare_at(
    comparison: Comparison, at: np.ndarray, allowed_distance: int, tolerance: tuple[float, float] | None
) -> None:
    """Adds to the comparison the elements at these flat indices, whose bits are not the reference's."""
    expected = comparison.expected
    got, value = comparison.got.reshape(-1)[at], expected.value.reshape(-1)[at]
    y, r = widen(got), widen(value)
    differs = ~(np.isnan(y) & np.isnan(r))
    distance = np.where(np.isnan(y) | np.isnan(r), np.inf, np.abs(ordinals(got) - ordinals(value)))
    error = np.nan_to_num(np.abs(y - r), nan=np.inf, posinf=np.inf)
    if expected.unjudged is not None:
        differs &= ~expected.unjudged.reshape(-1)[at]
    if expected.low is not None and expected.high is not None:
        low, high = (widen(end.reshape(-1)[at]) for end in (expected.low, expected.high))
        # A sum may give either zero, but a code must keep the sign of its zero.
        if got.dtype.itemsize > 1 or not expected.signed_zero:
            differs &= y != r
        wrong = differs & (~((low <= y) & (y <= high)) | np.isnan(r) | (y == r))
    else:
        wrong = differs & ~((distance <= allowed_distance) & (allowed_distance > 0))
        if expected.written is not None:
            wrong |= differs & ~expected.written.reshape(-1)[at]
    if not differs.any():
        return
    comparison.wrong.reshape(-1)[at] = wrong
    comparison.differing += int(differs.sum())
    comparison.code_distance = max(comparison.code_distance, float(distance[differs].max()))
    if tolerance:
        ratio = np.where(error > 0, error / (tolerance[1] + tolerance[0] * np.abs(r)), 0.0)[differs]
        ratio = np.nan_to_num(ratio, nan=np.inf, posinf=np.inf)
        comparison.tolerance_ratio = max(comparison.tolerance_ratio, float(ratio.max()))
    worst = int(np.where(wrong if wrong.any() else differs, error, -1.0).argmax())
    comparison._worst = max(comparison._worst, (bool(wrong[worst]), float(error[worst]), int(at[worst])))


def _kinds(array: np.ndarray) -> np.ndarray:
    """Gives each element's place in _KINDS."""
    sizes = np.abs(widen(array))
    largest = np.inf if array.dtype.kind in "biu" else float(ml_dtypes.finfo(array.dtype).max)
    return np.select([np.isnan(sizes), np.isinf(sizes), sizes == 0, sizes == largest], [0, 1, 2, 3], 4)


def _show(array: np.ndarray, index: tuple[np.intp, ...]) -> str:
    element = np.asarray(array[tuple(slice(i, i + 1) for i in index)]).reshape(1)
    digits = 9 if array.itemsize > 2 else 5
    return f"{widen(element)[0]:.{digits}g} [0x{int(bits(element)[0]):0{2 * array.itemsize}X}]"
