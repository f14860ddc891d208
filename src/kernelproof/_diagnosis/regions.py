"""The parts of an axis that a wrong loop bound, grid or mask leaves out."""

from collections.abc import Iterator
from functools import lru_cache

import torch

TILES = tuple(2**power for power in range(1, 14))


@lru_cache(maxsize=64)
def regions(count: int, sizes: tuple[int, ...]) -> list[tuple[str, torch.Tensor]]:
    """Gives each part as a mask over the axis. `sizes` are those that a kernel may take for `count`."""
    found = _regions(count, sizes)
    return [(words, mask) for words, mask in found if mask.any() and not mask.all()]


def _regions(count: int, sizes: tuple[int, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each part with words that end in its tile's size, so that sizes which fit can be joined."""
    at = torch.arange(count)
    yield "at the first index", at == 0
    yield "at the last index", at == count - 1
    yield "in the second half", at >= count // 2
    yield "in the first half", at < count // 2
    yield "at odd indices", at % 2 == 1
    for size in sorted(each for each in {*TILES, *sizes, 1} if each < count and 2 * each != count):
        yield f"past the first {size}", at >= size
    for tile in (each for each in TILES[1:] if each < count):
        yield f"past the last full tile of {tile}", at >= count // tile * tile
        yield f"before the last tile of {tile}", at < (count - 1) // tile * tile
        yield f"in the first tile of {tile}", at < tile
        if not count % tile:
            yield f"in the last tile of {tile}", at >= count - tile
        yield f"in the upper half of each tile of {tile}", at % tile >= tile // 2
        yield f"at the last index of each tile of {tile}", at % tile == tile - 1
        yield f"in every second tile of {tile}", at // tile % 2 == 1
    for splits in (each for each in (3, 4, 8) if each < count):
        if count % splits:
            yield f"that are left over from equal splits into {splits}", at >= count // splits * splits
        yield f"outside the first of its splits into {splits}", at >= -(-count // splits)
        yield f"outside the last of its splits into {splits}", at < -(-count // splits) * (splits - 1)


def tiles_of(count: int) -> dict[str, int]:
    """Gives the sizes of the tiles or splits in which a kernel may walk an axis."""
    tiles = {f"tiles of {tile}": tile for tile in TILES[1:] if tile < count <= 64 * tile}
    splits = {f"its splits into {parts}": -(-count // parts) for parts in (2, 3, 4, 8) if parts < count}
    return tiles | {words: size for words, size in splits.items() if size not in tiles.values()}


def padded_sizes(count: int) -> dict[str, int]:
    """Gives the sizes to which a kernel may pad an axis."""
    sizes = {f"a multiple of {tile}": -(-count // tile) * tile for tile in TILES[1:10]}
    sizes["a power of two"] = 1 << (count - 1).bit_length()
    return {words: size for words, size in sizes.items() if size > count}
