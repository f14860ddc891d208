"""Floats read as integers, and integer arithmetic on them, with which references round to MX formats.

A range stays a range where an operation keeps the order of its members. Elsewhere it is not judged.
"""

import numpy as np

from .bounds import Bounds, in_float32, settle
from .dtypes import is_integer, narrow, widen

OPERATIONS = ("add", "subtract", "bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")


def reinterpreted(traced: Bounds, x: Bounds, old: np.dtype, new: np.dtype) -> Bounds:
    """Reads the bits of one dtype as another of the same size. A zero takes its bits from `traced`."""
    x = settle(x)
    is_zero = (x.low == 0) & (x.high == 0) & (not is_integer(old))
    value, one, other = (
        np.where(is_zero, traced.value, widen(narrow(each, old).view(new)))
        for each in (x.value, x.low, x.high)
    )
    ends = np.minimum(one, other), np.maximum(one, other)
    result = Bounds(value, *ends) if is_integer(new) else in_float32(value, *ends)
    return result.unjudged(~((x.low == x.high) | (x.low > 0) | (x.high < 0)))


def combined(a: Bounds, b: Bounds, operation: str, dtype: np.dtype) -> Bounds:
    """Applies one of `OPERATIONS`, whose result wraps around in an integer dtype of at most 32 bits."""
    (x, x_low, x_high), (y, y_low, y_high) = (
        [np.nan_to_num(end).astype(np.int64) for end in (each.value, each.low, each.high)] for each in (a, b)
    )
    y_low, y_high = (y_high, y_low) if operation == "subtract" else (y_low, y_high)
    value, low, high = map(getattr(np, operation), (x, x_low, x_high), (y, y_low, y_high))
    if operation in ("add", "subtract"):
        in_order = np.array(True)
    elif operation.endswith("shift"):
        in_order = y_low == y_high
    else:
        in_order = (y_low == y_high) & _keeps_order(operation, x_low, x_high, y_low)
        in_order |= (x_low == x_high) & _keeps_order(operation, y_low, y_high, x_low)
    wrapped = [widen(np.asarray(each).astype(dtype)) for each in (value, low, high)]
    result = Bounds(wrapped[0], wrapped[1], wrapped[2])
    wraps = result.high - result.low != high - low
    return result.unjudged(~in_order | wraps | np.isnan(a.low + a.high + b.low + b.high))


def _keeps_order(operation: str, low: np.ndarray, high: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Says whether a mask spares the bits that vary in a range, or clears only the lowest of them."""
    varying = low ^ high
    for shift in (1, 2, 4, 8, 16, 32):
        varying = varying | varying >> shift
    met = mask & varying
    return (met | met - 1) & varying == varying if operation == "bitwise_and" else met == 0
