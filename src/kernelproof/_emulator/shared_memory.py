"""LDS, the shared memory of a workgroup, and whether its waves touched it in a way that needs a barrier.

Most accesses are the same in every workgroup and in every iteration of a loop, so they are cached.
"""

from functools import cached_property, lru_cache

import numpy as np

from .memory import gather, item_type, poisoned, scatter

_LONGEST_LOG = 1024


class LdsAccess:
    """The addresses that one instruction touches. Inactive lanes, and those past the end, take no part."""

    def __init__(
        self, addresses: np.ndarray, active: np.ndarray | None, wave_ids: np.ndarray, size: int, limit: int
    ) -> None:
        lanes = (addresses <= limit - size) & (True if active is None else active)
        self.shape = (len(lanes), len(wave_ids), 64)
        self.size, self.lanes = size, np.broadcast_to(lanes, self.shape)
        self.is_whole = bool(lanes.all())
        self.addresses = np.broadcast_to(addresses, self.shape)[self.lanes].astype(np.intp)
        self._wave_ids = wave_ids

    @cached_property
    def indices(self) -> np.ndarray | None:
        """Gives the addresses counted in items, if all workgroups share them and all are aligned."""
        is_plain = self.shape[0] == 1 and self.size != 12 and not (self.addresses % self.size).any()
        return self.addresses // self.size if is_plain else None

    @cached_property
    def has_repeats(self) -> bool:
        return len(np.unique(self.addresses)) < len(self.addresses)

    @cached_property
    def dwords(self) -> tuple[np.ndarray, np.ndarray]:
        """Gives each dword that is touched, and a bit for each wave that touches it."""
        waves = np.broadcast_to((1 << self._wave_ids).reshape(1, -1, 1), self.shape)[self.lanes]
        dwords = np.add.outer(np.arange(-(-self.size // 4)), self.addresses >> 2)
        touched, places = np.unique(dwords, return_inverse=True)
        bits = np.zeros(len(touched), np.intp)
        np.bitwise_or.at(bits, places.reshape(dwords.shape), waves)
        return touched, bits


def access(
    addresses: np.ndarray, active: np.ndarray | None, wave_ids: np.ndarray, size: int, limit: int
) -> LdsAccess:
    if len(addresses) > 1 or (active is not None and len(active) > 1):
        return LdsAccess(addresses, active, wave_ids, size, limit)
    mask = None if active is None else active.tobytes()
    return _cached_access(
        addresses.astype(np.uint32, copy=False).tobytes(),
        addresses.shape,
        mask,
        wave_ids.tobytes(),
        size,
        limit,
    )


@lru_cache(maxsize=4096)
def _cached_access(
    addresses: bytes, shape: tuple[int, ...], active: bytes | None, wave_ids: bytes, size: int, limit: int
) -> LdsAccess:
    lanes = None if active is None else np.frombuffer(active, bool).reshape(1, -1, 64)
    return LdsAccess(
        np.frombuffer(addresses, np.uint32).reshape(shape),
        lanes,
        np.frombuffer(wave_ids, np.intp),
        size,
        limit,
    )


class Lds:
    """The LDS of each workgroup of a batch. Past its end a read gives zero, and a write is dropped."""

    def __init__(self, groups: int, size: int, detects_races: bool = False) -> None:
        self.size = size
        self.data = poisoned(groups * size)
        self._rows = self.data.reshape(groups, size)
        self.contended = False
        self._detects_races = detects_races
        # Since the last barrier, for each set of workgroups: its accesses, and whether each was a write.
        self._log: dict[bytes, set[tuple[LdsAccess, bool]]] = {}

    def read(self, groups: np.ndarray, where: LdsAccess) -> np.ndarray:
        self._note(groups, where, writes=False)
        if where.indices is None:
            found = gather(self.data, self.offsets(groups, where), where.size)
        else:
            rows = self._rows.view(item_type(where.size))
            is_all = len(groups) == len(rows)
            found = rows.take(where.indices, axis=1) if is_all else rows[groups[:, None], where.indices]
        shape = (len(groups), *where.shape[1:])
        if where.is_whole:
            return found.reshape(shape)
        items = np.zeros(shape, found.dtype)
        items[np.broadcast_to(where.lanes, shape)] = found.ravel()
        return items

    def write(self, groups: np.ndarray, where: LdsAccess, items: np.ndarray) -> None:
        """Writes `items`, which has one for every lane of every workgroup."""
        self._note(groups, where, writes=True)
        items = items if where.is_whole else items[np.broadcast_to(where.lanes, items.shape)]
        if where.indices is None:
            self.contended |= scatter(self.data, self.offsets(groups, where), items.ravel())
            return
        rows, items = self._rows.view(items.dtype), items.reshape(len(groups), -1)
        place = (slice(None) if len(groups) == len(rows) else groups[:, None], where.indices)
        rows[place] = items
        if self._detects_races and where.has_repeats:
            self.contended |= rows[place].tobytes() != items.tobytes()

    def offsets(self, groups: np.ndarray, where: LdsAccess) -> np.ndarray:
        """Gives a flat array of the byte offsets in `data` of the lanes that take part."""
        if where.shape[0] == 1:
            return np.add.outer(groups * self.size, where.addresses).ravel()
        return np.repeat(groups * self.size, where.lanes.sum(axis=(1, 2))) + where.addresses

    def pass_barrier(self) -> None:
        """Notes whether the accesses since the last barrier conflict, and then forgets them."""
        for groups, log in self._log.items():
            ours = np.frombuffer(groups, np.intp)
            shared = (
                each
                for key, each in self._log.items()
                if key != groups and np.isin(np.frombuffer(key, np.intp), ours).any()
            )
            self.contended = self.contended or _conflict(frozenset(log.union(*shared)))
        self._log.clear()

    def _note(self, groups: np.ndarray, where: LdsAccess, writes: bool) -> None:
        if self._detects_races and not self.contended:
            log = self._log.setdefault(groups.tobytes(), set())
            log.add((where, writes))
            self.contended = len(log) > _LONGEST_LOG


@lru_cache(maxsize=512)
def _conflict(log: frozenset[tuple[LdsAccess, bool]]) -> bool:
    """Says whether one wave writes a dword that another touches by another instruction."""
    if len(log) < 2 or not any(writes for _, writes in log):
        return False
    size = 1 + max(int(each.dwords[0].max(initial=0)) for each, _ in log)
    writers = np.zeros(size, np.intp)
    for each, writes in sorted(log, key=lambda entry: not entry[1]):
        dwords, waves = each.dwords
        earlier = writers[dwords]
        both = earlier | waves
        if ((earlier != 0) & (both & both - 1 != 0)).any():
            return True
        if writes:
            writers[dwords] = both
    return False
