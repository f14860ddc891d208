"""Conditions on a case's shape, under which alone a fault can show."""

from collections.abc import Callable
from typing import Any

# It takes a shape's keys, its count of `elements`, and the contract's `refuses`, `layouts`, `amax_floor`
# and `propagates_nan`.
Needs = Callable[[dict[str, Any]], bool]


def always(shape: dict[str, Any]) -> bool:
    return True


def both(first: Needs, second: Needs) -> Needs:
    return lambda shape: first(shape) and second(shape)


def more_than(**sizes: int) -> Needs:
    return lambda shape: all(shape[name] > size for name, size in sizes.items())


def ragged(tile: int, dimension: str = "k") -> Needs:
    """Asks for a partial tile after at least one whole tile."""
    return lambda shape: shape[dimension] > tile and shape[dimension] % tile > 0


def in_band(key: str, first: int, last: int = 1 << 20) -> Needs:
    """Asks for a request whose size under this key is from `first` to `last`."""
    return lambda shape: any(first <= size <= last for size in shape.get(key, []))


def floor_below(floor: float) -> Needs:
    """Asks for a contract that allows no floor this high under an amax."""
    return lambda shape: shape["amax_floor"] < floor
