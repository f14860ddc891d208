"""Where in an output the wrong elements are, since the pattern points to the fault."""

from collections.abc import Iterator

import numpy as np

from kernelproof._model.result import WrongMap

_TILES = (256, 128, 64, 32, 16, 8, 4)
_MOST_RANGES = 4
_GRID = (16, 32)


def wrong_map(output: str, wrong: np.ndarray, axes: tuple[str, ...]) -> WrongMap:
    """Counts the wrong elements in each cell of a coarse grid over the output."""
    flat = wrong.reshape(-1, wrong.shape[-1] if wrong.ndim else 1)
    high, wide = (-(-size // most) for size, most in zip(flat.shape, _GRID, strict=True))
    bands = (flat[top : top + high] for top in range(0, len(flat), high))
    counts = [
        [int(np.count_nonzero(band[:, left : left + wide])) for left in range(0, flat.shape[1], wide)]
        for band in bands
    ]
    return WrongMap(output, list(axes), list(wrong.shape), [high, wide], counts)


def locate(wrong: np.ndarray, axes: tuple[str, ...]) -> str:
    """Describes in words which indices of each axis have wrong elements."""
    return "; ".join(_along(*each) for each in _hits(wrong, axes))


def patterns(wrong: np.ndarray, axes: tuple[str, ...]) -> dict[str, str]:
    """Names the pattern of the wrong indices along each axis that has one."""
    return {name: words for hit, size, name in _hits(wrong, axes) if (words := _pattern(hit, size))}


def _hits(wrong: np.ndarray, axes: tuple[str, ...]) -> Iterator[tuple[np.ndarray, int, str]]:
    """Yields for each axis longer than 1 its indices that have a wrong element, its size and its name."""
    for axis, name in enumerate(axes):
        if wrong.shape[axis] > 1:
            hit = wrong.any(axis=tuple(other for other in range(wrong.ndim) if other != axis))
            yield np.flatnonzero(hit), wrong.shape[axis], name


def _along(hit: np.ndarray, size: int, name: str) -> str:
    if len(hit) == size:
        return f"every {name}"
    runs = np.split(hit, np.flatnonzero(np.diff(hit) > 1) + 1)
    if len(runs) <= _MOST_RANGES:
        text = (
            f"{name} "
            + ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else f"{r[0]}" for r in runs)
            + f" of {size}"
        )
    else:
        text = f"{name} {hit[0]} to {hit[-1]}, {len(hit)} of {size}"
    return f"{text} ({pattern})" if (pattern := _pattern(hit, size)) else text


def _pattern(hit: np.ndarray, size: int) -> str:
    """Names a pattern in the wrong indices, if chance would hardly give it."""
    if len(hit) == size:
        return ""
    for tile in _TILES:
        start = size - size % tile
        if 0 < start == hit[0] and 2 * len(hit) > size - start and len(hit) > 1:
            return f"past the last full tile of {tile}"
    for tile in (*_TILES, 2):
        if len(hit) >= (4 if tile > 8 else 12) and len(np.unique(hit % tile)) == 1:
            place = {0: "the first", tile - 1: "the last"}.get(int(hit[0] % tile), f"number {hit[0] % tile}")
            return f"{place} in each tile of {tile}"
    is_hit, at = np.isin(np.arange(size), hit), np.arange(size)
    for tile in _TILES if min(len(hit), size - len(hit)) >= 4 else ():
        places = {
            "past the first tile of": at >= tile,
            "in the first tile of": at < tile,
            "in the last tile of": at >= (size - 1) // tile * tile,
            "all but the first in each tile of": at % tile > 0,
            "in the upper half of each tile of": at % tile >= tile // 2,
            "in the lower half of each tile of": at % tile < tile // 2,
        }
        if words := next((words for words, place in places.items() if np.array_equal(is_hit, place)), None):
            return f"{words} {tile}"
    for tile in _TILES[:-1] if min(len(hit), size - len(hit)) >= 8 else ():
        if np.array_equal(is_hit, is_hit[at // tile * tile]):
            return f"in whole tiles of {tile}"
    return ""
