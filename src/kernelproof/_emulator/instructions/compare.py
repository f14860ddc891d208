"""Comparing lanes, and choosing by the result."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..syntax import EXEC, Instruction
from ..waves import Waves
from .floating import is_signalling
from .operands import TYPES, U16, U32, mask_register
from .table import Step, define, instruction
from .vector import Lanewise

Test = Callable[[np.ndarray, np.ndarray], np.ndarray]
ORDERINGS: dict[str, Test] = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
}
_ORDERED: dict[str, Test] = ORDERINGS | {"lg": lambda a, b: (a < b) | (a > b)}
_FLOAT_TESTS: dict[str, Test] = {
    **_ORDERED,
    **{f"n{name}": partial(lambda test, a, b: ~test(a, b), test) for name, test in _ORDERED.items()},
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _is_of_class(dtype: np.dtype, bits: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Tests for the `classes`: two NaNs, then -inf, -normal, -subnormal, -0 and the same going up."""
    value = bits.view(dtype)
    size = np.abs(value)
    rank = (size > 0).astype(U32) + (size >= np.finfo(dtype).smallest_normal) + np.isinf(size)
    number = np.where(np.isnan(value), ~is_signalling(value), np.where(np.signbit(value), 5 - rank, 6 + rank))
    return (classes >> number & 1).astype(bool)


def _compare(test: Test, types: list[np.dtype], instruction: Instruction) -> Step:
    target, *operands = instruction.operands
    lanewise = Lanewise(instruction)
    a, b = lanewise.sources(operands, types)
    lanewise.finish()
    targets = [mask_register(target)] + [EXEC] * instruction.name.startswith("v_cmpx")

    def step(waves: Waves) -> None:
        holds = test(a(waves), b(waves))
        for number in targets:
            waves.write_mask(number, holds)

    return step


for _prefix in ("v_cmp", "v_cmpx"):
    for _suffix, _dtype in TYPES.items():
        for _name, _test in (
            _FLOAT_TESTS if _dtype.kind == "f" else ORDERINGS | {"ne": np.not_equal}
        ).items():
            define(f"{_prefix}_{_name}_{_suffix}", partial(_compare, _test, [_dtype, _dtype]))
        if _dtype.kind == "f":  # read as bits, since a subnormal is never flushed for this
            _types = [TYPES[f"u{_suffix[1:]}"], U16 if _suffix == "f16" else U32]
            define(f"{_prefix}_class_{_suffix}", partial(_compare, partial(_is_of_class, _dtype), _types))


@instruction("v_cndmask_b32")
def _choose(instruction: Instruction) -> Step:
    target, *operands, condition = instruction.operands
    lanewise = Lanewise(instruction)
    otherwise, then = lanewise.sources(operands, [U32, U32])
    write, number = lanewise.result(target, U32), mask_register(condition)

    def step(waves: Waves) -> None:
        lanes = waves.mask(number)
        if (count := np.count_nonzero(lanes)) in (0, lanes.size):
            write(waves, then(waves) if count else otherwise(waves))
        else:
            write(waves, np.where(lanes, then(waves), otherwise(waves)))

    return step
