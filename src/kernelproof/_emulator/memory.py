"""Global and private memory, which hold items of 1 to 64 bytes at any byte address.

Global memory also notes whether the order of waves could have mattered, so that a launch is repeated in other
orders only where that can show something.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from .errors import StrayAccess, Unsupported

POISON = 0x7FFF_7FFF  # NaN as float32, bfloat16, float16 and OCP FP8, and far too large as an index
HOST_SERVICES = 0x9400_0000_0000  # where the pointers for printf, malloc and the like lead
Update = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from the old items and an atomic's data to the new


@cache
def item_type(size: int) -> np.dtype:
    return np.dtype(f"u{size}" if size in (1, 2, 4, 8) else f"V{size}")


def gather(data: np.ndarray, offsets: np.ndarray, size: int) -> np.ndarray:
    """Gives the item of `size` bytes at each byte offset."""
    if size & (size - 1) or np.bitwise_or.reduce(offsets, axis=None) & (size - 1):
        return _items(data, size)[offsets]
    aligned = data[: len(data) & -size].view(item_type(size))  # several times faster
    return aligned.take(offsets >> (size.bit_length() - 1), mode="wrap")


def scatter(data: np.ndarray, offsets: np.ndarray, values: np.ndarray) -> bool:
    """Stores the values, and says whether two different ones went to one address."""
    _items(data, values.itemsize)[offsets] = values
    return gather(data, offsets, values.itemsize).tobytes() != values.tobytes()


def update_in_turn(
    data: np.ndarray, offsets: np.ndarray, size: int, values: np.ndarray, f: Update
) -> np.ndarray:
    """Applies an atomic for each offset and gives what each found. Those at one address take turns."""
    items, found = _items(data, size), np.empty(len(offsets), item_type(size))
    order = np.argsort(offsets, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(offsets[order], offsets[order])
    for now in np.split(order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1]):
        found[now] = items[offsets[now]]
        items[offsets[now]] = f(found[now], values[now])
    return found


def _items(data: np.ndarray, size: int) -> np.ndarray:
    """Gives a view with the item that starts at each byte."""
    return np.ndarray(max(len(data) - size + 1, 0), item_type(size), data, strides=1)


def poisoned(size: int) -> np.ndarray:
    return np.full(size // 4, POISON, np.uint32).view(np.uint8)


def _poisoned_items(shape: tuple[int, ...], size: int) -> np.ndarray:
    return np.full(shape, poisoned(size + 3)[:size].view(item_type(size))[0])


@dataclass(frozen=True)
class Region:
    """The bytes of one tensor, which a launch may read and write."""

    name: str
    address: int
    data: np.ndarray


class GlobalMemory:
    """The regions that a launch may touch. An access anywhere else raises StrayAccess."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = sorted((each for each in regions if len(each.data)), key=lambda each: each.address)
        self._starts = [each.address for each in self._regions]
        self._ends = np.array([each.address + len(each.data) for each in self._regions])
        self.tolerates_strays = False  # a stray read then gives poison, and a stray write is dropped
        self._read: set[int] = set()
        self._written: dict[int, np.ndarray] = {}  # for each region, a flag for each byte
        self.contended = False  # a region was both read and written, or a byte was written twice

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        parts = []
        for region, chosen, offsets in self._locate(addresses, size, "read"):
            self._read.add(region.address)
            self.contended |= region.address in self._written
            if chosen is None:
                return gather(region.data, offsets, size)
            parts.append((chosen, gather(region.data, offsets, size)))
        values = _poisoned_items(addresses.shape, size)
        for chosen, part in parts:
            values[chosen] = part
        return values

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        size = values.itemsize
        for region, chosen, offsets in self._locate(addresses, size, "wrote"):
            self.contended |= scatter(region.data, offsets, values if chosen is None else values[chosen])
            if not self.contended:
                if region.address not in self._written:
                    self._written[region.address] = np.zeros(len(region.data), np.uint8)
                flags = self._written[region.address]
                self.contended = region.address in self._read or bool(
                    gather(flags, offsets, size).view("u1").any()
                )
                _items(flags, size)[offsets] = np.ones(size, np.uint8).view(item_type(size))

    def update(self, addresses: np.ndarray, size: int, values: np.ndarray, f: Update) -> np.ndarray:
        self.contended = True
        found = _poisoned_items(addresses.shape, size)
        for region, chosen, offsets in self._locate(addresses, size, "updated"):
            where = slice(None) if chosen is None else chosen
            found[where] = update_in_turn(region.data, offsets, size, values[where], f)
        return found

    def holds(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """Says which of these items lie inside a region."""
        places = np.searchsorted(self._starts, addresses, side="right") - 1
        return (places >= 0) & (addresses <= self._ends[places] - size)

    def _locate(
        self, addresses: np.ndarray, size: int, verb: str
    ) -> list[tuple[Region, np.ndarray | None, np.ndarray]]:
        """Gives each region that is touched, the addresses in it (None for all), and their offsets."""
        if not addresses.size:
            return []
        region = self._regions[bisect_right(self._starts, lowest := int(addresses.min())) - 1]
        if region.address <= lowest and addresses.max() <= region.address + len(region.data) - size:
            return [(region, None, addresses - region.address)]
        places = np.searchsorted(self._starts, addresses, side="right") - 1
        inside = self.holds(addresses, size)
        if not self.tolerates_strays and not inside.all():
            raise self._fault(int(addresses[~inside][0]), size, verb)
        parts = [(self._regions[each], inside & (places == each)) for each in np.unique(places[inside])]
        return [(region, chosen, addresses[chosen] - region.address) for region, chosen in parts]

    def _fault(self, address: int, size: int, verb: str) -> Exception:
        if address >> 32 == HOST_SERVICES >> 32:
            return Unsupported("a call to the host, as printf, assert and malloc make")
        near = min(self._regions, key=lambda r: max(r.address - address, address - r.address - len(r.data)))
        offset, length = address - near.address, len(near.data)
        if not -(1 << 33) < offset < length + (1 << 33):
            return StrayAccess(
                f"{verb} {size} bytes at address {address & (1 << 64) - 1:#x}, far from any tensor"
            )
        side = "before the start" if offset < 0 else "past the end"
        return StrayAccess(
            f"{verb} {side} of {near.name}: {size} bytes at offset {offset:,} of its {length:,}"
        )


class Scratch:
    """The private memory of each lane of a batch, one after the other."""

    def __init__(self, groups: int, threads: int, size: int) -> None:
        self.threads, self.size = threads, size
        self.data = poisoned(groups * threads * size)
