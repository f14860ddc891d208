"""The ways in which a kernel may take the wrong elements of a tensor."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch

Misreading = tuple[str, Callable[[torch.Tensor], torch.Tensor]]
TILES = tuple(2**power for power in range(1, 14))


def misreadings(shape: tuple[int, ...]) -> Iterator[Misreading]:
    """Yields each with its words. A tile's size comes last, so that sizes which fit alike can be joined."""
    for axis, size in enumerate(shape):
        for words, index in _along(size) if size > 1 else ():
            yield f"along axis {axis} {words}", partial(torch.index_select, dim=axis, index=index)
    long = [axis for axis, size in enumerate(shape) if size > 1]
    for first, second in pairwise(long):
        yield f"is read as if axes {first} and {second} were swapped", partial(_read_swapped, first, second)
        yield f"is written with axes {first} and {second} swapped", partial(_written_swapped, first, second)
    for row in (
        sorted({shape[-1] - 1, *(-(-shape[-1] // t) * t for t in TILES[2:7])}) if len(long) > 1 else ()
    ):
        if 0 < row != shape[-1]:
            longer = "one short" if row < shape[-1] else "rounded up to a tile"
            yield f"is read with a row stride that is {longer}", partial(_with_row_stride, row)


def interleaving(size: int) -> torch.Tensor:
    """Gives the indices that take an element from each half in turn."""
    return torch.arange(size).reshape(2, -1).T.flatten()


def _along(size: int) -> Iterator[tuple[str, torch.Tensor]]:
    at = torch.arange(size)
    yield "takes its first element for all", at * 0
    yield "takes its last element for all", at * 0 + size - 1
    if size == 2:
        yield "has its two elements swapped", 1 - at
        return
    for words, shifted in (("takes the next element", at + 1), ("takes the element before", at - 1)):
        yield words, shifted % size
        yield words, shifted.clamp(0, size - 1)
    yield "is reversed", at.flip(0)
    yield "takes element 2i for element i", at * 2 % size
    if size % 2 == 0:
        yield "has its halves swapped", at.roll(size // 2)
        yield "takes its first half twice", at % (size // 2)
        yield "has each pair of neighbours swapped", at ^ 1
        yield "has its two halves interleaved", interleaving(size)
        yield "takes its even elements first, and then the odd ones", interleaving(size).argsort()
    for tile in (each for each in TILES if each < size):
        yield f"takes the first element of each tile of {tile}", at // tile * tile
        yield f"starts again at its first element after every {tile}", at % tile
        if tile <= 8:
            yield f"takes for element i the element i // {tile}", at // tile


def _read_swapped(first: int, second: int, x: torch.Tensor) -> torch.Tensor:
    return x.reshape(x.transpose(first, second).shape).transpose(first, second)


def _written_swapped(first: int, second: int, x: torch.Tensor) -> torch.Tensor:
    return x.transpose(first, second).reshape(x.shape)


def _with_row_stride(stride: int, x: torch.Tensor) -> torch.Tensor:
    """What lies past the end is NaN, as it is around a kernel's inputs."""
    rows = math.prod(x.shape[:-1])
    padded = torch.cat([x.flatten(), x.new_full((rows * stride,), torch.nan)])
    return padded.as_strided((rows, x.shape[-1]), (stride, 1)).reshape(x.shape)
