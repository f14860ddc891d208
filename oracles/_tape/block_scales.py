"""The ranges of an MX block's scale, of its codes, and of the values that come back from them."""

from dataclasses import dataclass

import numpy as np

from .._codec import encode_as
from .._envelope import TINY
from .._formats import E8M0, F32, F64, Format
from .._microscaling import RULES, shared_scale
from .bounds import Bounds, absolute, grain_of, in_float32, monotone, settle, true_quotient
from .roundings import about

_NUDGE = 2.0**-40  # a share that moves a tie to one side, and leaves every other float32 on its own
_TIES = {"even": 1.0, "away": 1 + _NUDGE, "toward-zero": 1 - _NUDGE, "either": 1.0}
_LEAST_SCALE, _LARGEST_SCALE = E8M0.values[[0, -2]]
_LOG2_ERROR = 2.0**-16  # how far past a rule's step an amax may lie before a float32 log2 shows it


@dataclass(frozen=True)
class BlockScaling:
    """How a block's exponent follows from its amax, as a `ScaleRule` has it for one element format."""

    element: Format
    rule: str
    step: float  # an amax whose significand is past this makes the exponent one more
    inclusive: bool  # so does one whose significand equals it

    @classmethod
    def of(cls, element: Format, rule: str) -> "BlockScaling":
        if rule not in RULES:
            raise ValueError(f"the rules for a shared exponent are {', '.join(RULES)}, not {rule!r}")
        step = RULES[rule].step(element)
        return cls(element, rule, step, bool(RULES[rule].is_past(np.array(step), step)))


@dataclass(frozen=True)
class ElementRounding:
    """How values become the elements of a block format, which saturate."""

    element: Format
    ties: str

    def __post_init__(self) -> None:
        if self.ties not in _TIES:
            raise ValueError(f"ties go {', '.join(_TIES)}, not {self.ties!r}")

    def nearest(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.element.values[encode_as(x * _TIES[self.ties], self.element)])


def block_scale(amax: Bounds, scaling: BlockScaling, amax_floor: float) -> Bounds:
    """Gives the scales that a kernel may choose. A block with a NaN or an infinity is not judged."""

    def scale_of(x: np.ndarray, rule: str = scaling.rule) -> np.ndarray:
        return np.asarray(E8M0.values[shared_scale(x, scaling.element, RULES[rule])])

    amax = settle(amax)
    has_few_bits = (amax.low == amax.high) & (grain_of(amax.low) >= amax.low * 2.0**-12)
    slack = np.where(has_few_bits, 0.0, _LOG2_ERROR)
    most = amax.high * (1 + slack)
    if amax_floor:
        most = np.maximum(most, (most + amax_floor).astype(F32).astype(F64))
    low, high = scale_of(amax.low * (1 - slack)), scale_of(most)
    # An amax that is rounded up to 2^128 overflows, and kernels then take the scale below or the largest.
    unrounded = scale_of(most, "floor")
    overflows = (most >= _LARGEST_SCALE) & (high > unrounded)
    low, high = (
        np.where(overflows, np.minimum(low, unrounded), low),
        np.where(overflows, _LARGEST_SCALE, high),
    )
    # The least scale is subnormal in float32, where it may be flushed to zero.
    is_tiny = (amax.low < scaling.element.max * TINY) & np.isfinite(most)
    return Bounds(scale_of(amax.value), np.where(is_tiny, 0, low), np.where(is_tiny, _LARGEST_SCALE, high))


def nearest_power(x: Bounds) -> Bounds:
    """Casts to E8M0 as torch does: the sign is dropped, and a tie goes up. An overflow is not judged."""

    def nearest(size: np.ndarray) -> np.ndarray:
        half, exponent = np.frexp(size)
        normal = np.ldexp(1.0, exponent - (half < 0.75))
        return np.where(size < TINY, np.where(size > _LEAST_SCALE, TINY, _LEAST_SCALE), normal)

    size = absolute(x)
    return monotone(nearest, size).unjudged(~(size.high < 1.5 * _LARGEST_SCALE))


def codes(x: Bounds, scale: Bounds, rounding: ElementRounding) -> Bounds:
    """Gives the range of the codes. Under the least or the largest scale, a code may be flushed to zero."""
    ratio = true_quotient(x, monotone(lambda each: np.maximum(each, _LEAST_SCALE), scale))
    if rounding.ties == "either":
        ratio = about(ratio, _NUDGE)
    value = rounding.nearest(ratio.value)
    low, high = (value, value) if ratio.is_point else map(rounding.nearest, (ratio.low, ratio.high))
    if (at_an_end := (scale.low <= _LEAST_SCALE) | (scale.high >= _LARGEST_SCALE)).any():
        low, high = np.where(at_an_end & (low > 0), 0, low), np.where(at_an_end & (high < 0), 0, high)
    return Bounds(value, low, high).unjudged(np.isnan(ratio.low) | np.isnan(ratio.high))


def requantized(x: Bounds, scale: Bounds, rounding: ElementRounding) -> Bounds:
    """Gives the codes times their scale. Each of two possible scales is tried with its own codes."""

    def under(each: np.ndarray) -> Bounds:
        found = codes(x, Bounds.point(each), rounding)
        value = found.value * each
        return Bounds.point(value) if found.is_point else Bounds(value, found.low * each, found.high * each)

    x = settle(x)
    found = under(scale.value)
    low, high = found.low, found.high
    for end in (each for each in (scale.low, scale.high) if not np.array_equal(each, scale.value)):
        other = under(end)
        low, high = np.minimum(low, other.low), np.maximum(high, other.high)
    if (has_many := scale.high > 2 * scale.low).any():  # under any scale, rounding at most doubles a value
        low = np.where(has_many, np.minimum(2 * x.low, 0), low)
        high = np.where(has_many, np.maximum(2 * x.high, 0), high)
    return in_float32(found.value, low, high)
