"""Moving elements, which keeps stored values in their own dtype and pending roundings pending."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .._envelope import Envelope
from .bounds import Bounds, Terms, factor


def spread(scale: np.ndarray, shape: tuple[int, ...], block: tuple[int | None, ...]) -> np.ndarray:
    """Makes scales broadcast against the tensor whose blocks they have."""
    scale = scale.reshape([-(-size // (each or size)) for size, each in zip(shape, block, strict=True)])
    for axis, (size, each) in enumerate(zip(shape, block, strict=True)):
        if each and each > 1:
            scale = scale.take(np.arange(size) // each, axis)
    return scale


def strided(x: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> np.ndarray:
    """Gives a view of the elements in their row-major order, with strides and offset counted in elements."""
    flat = np.ascontiguousarray(x).reshape(-1).view(f"u{x.itemsize}")[offset:]
    in_bytes = [each * x.itemsize for each in strides]
    return np.lib.stride_tricks.as_strided(flat, shape, in_bytes, writeable=False).view(x.dtype)


def put(target: np.ndarray, key: Any, source: np.ndarray) -> np.ndarray:
    result = target.copy()
    result[key] = source
    return result


def move_stored(move: Callable[..., np.ndarray], *inputs: Envelope) -> Envelope:
    """Moves values that are in their own dtype."""
    value = move(*(each.value for each in inputs))
    if all(each.low is each.high for each in inputs):
        return Envelope(value, value, value)
    return Envelope(value, move(*(each.low for each in inputs)), move(*(each.high for each in inputs)))


def move_bounds(move: Callable[..., np.ndarray], *inputs: Bounds) -> Bounds:
    """Moves ranges. A sum that is the only input is not settled, so a factor may still enter its terms."""
    inputs = inputs if len(inputs) == 1 else tuple(map(factor, inputs))
    value, pending = move(*(each.value for each in inputs)), max(each.pending for each in inputs)
    if all(each.is_point for each in inputs):
        ends = Bounds(value, value, value, pending)
    else:
        ends = Bounds(value, move(*(x.low for x in inputs)), move(*(x.high for x in inputs)), pending)
    if not (terms := inputs[0].terms):
        return ends
    size, peak, grain, growth = (
        move(np.broadcast_to(each, inputs[0].value.shape))
        for each in (terms.size, terms.peak, terms.grain, terms.growth)
    )
    return replace(ends, terms=Terms(size, peak, grain, growth, terms.reduced))
