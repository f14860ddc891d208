"""The registers of waves that run in step.

A register is an array of uint32 that broadcasts to [workgroup, wave, lane]. An axis along which its value is
the same keeps length 1, so a constant costs nothing and an LDS address is worked out once for all workgroups.
An array is never changed once a register holds it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from .memory import POISON, GlobalMemory, Scratch
from .shared_memory import Lds
from .syntax import EXEC

LANES = 64
LANE = np.arange(LANES).reshape(1, 1, LANES)


def constant(value: int) -> np.ndarray:
    return np.full((1, 1, 1), value & 0xFFFF_FFFF, np.uint32)


_UNWRITTEN = constant(POISON)
_ALL_SET, _NONE_SET = ((constant(-bit), constant(-bit), np.full((1, 1, LANES), bool(bit))) for bit in (1, 0))


class Registers(dict[int, np.ndarray]):
    def __missing__(self, number: int) -> np.ndarray:
        return _UNWRITTEN


@dataclass
class Rounding:
    """Which guess to take for roundings that no hardware evidence pins down, and which of them have run."""

    other: bool = False  # take the second of two plausible ways
    unpinned: set[str] = field(default_factory=set)

    def takes_other(self, instruction: str) -> bool:
        self.unpinned.add(instruction)
        return self.other


@dataclass(frozen=True)
class Batch:
    """The memories and the rounding that are shared by workgroups that run together."""

    memory: GlobalMemory
    lds: Lds
    scratch: Scratch
    rounding: Rounding


class Waves:
    """The same waves of several workgroups, all at one address."""

    def __init__(self, batch: Batch, groups: np.ndarray, wave_ids: np.ndarray, pc: int, mode: int) -> None:
        self.batch = batch
        self.groups = groups  # the workgroups, by their place in the batch
        self.wave_ids = wave_ids  # the waves, by their place in a workgroup
        self.shape = (len(groups), len(wave_ids), LANES)
        self.pc = pc
        self.mode = mode  # the MODE register
        self.vectors, self.scalars = Registers(), Registers()
        self.active: np.ndarray | None = None  # the lanes of EXEC, or None if all are on
        # For a pair of scalar registers that is used as a lane mask: the two values, and their bits.
        self._masks: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        self.polls = False  # it has read what another wave may be about to write

    def write(self, number: int, value: np.ndarray, lanes: np.ndarray | None = None) -> None:
        """Sets a vector register in the active lanes, or in those of them that are given."""
        if self.active is not None:
            lanes = self.active if lanes is None else lanes & self.active
        self.vectors[number] = value if lanes is None else np.where(lanes, value, self.vectors[number])

    def write_scalar(self, number: int, *values: np.ndarray) -> None:
        """Sets one scalar register, or several from that one on."""
        for index, value in enumerate(values):
            self.scalars[number + index] = value
        if number in (EXEC, EXEC + 1):
            self.follow_exec()

    def mask(self, number: int) -> np.ndarray:
        """Gives a pair of scalar registers as one truth value for each lane."""
        low, high = self.scalars[number], self.scalars[number + 1]
        known = self._masks.get(number)
        if not known or known[0] is not low or known[1] is not high:
            known = self._masks[number] = low, high, unpack(low, high)
        return known[2]

    def write_mask(self, number: int, lanes: np.ndarray) -> None:
        """Sets a pair of scalar registers to one bit for each lane, which is 0 for an inactive one."""
        lanes = lanes if self.active is None else lanes & self.active
        if (count := np.count_nonzero(lanes)) in (0, lanes.size):
            known = _ALL_SET if count else _NONE_SET
        else:
            lanes = in_every_lane(collapsed(lanes))
            words = np.ascontiguousarray(np.packbits(lanes, axis=2, bitorder="little")).view(np.uint32)
            known = words[..., :1], words[..., 1:], lanes
        self.scalars[number], self.scalars[number + 1], _ = self._masks[number] = known
        if number == EXEC:
            self.follow_exec()

    def split(self, keys: np.ndarray) -> Iterator[tuple[int, "Waves"]]:
        """Splits these waves by a key for each. Every part is again the same waves of several workgroups."""
        table = np.broadcast_to(keys[..., 0], self.shape[:2])
        patterns, pattern_of = np.unique(table, axis=0, return_inverse=True)
        for index, pattern in enumerate(patterns):
            for key in np.unique(pattern):
                yield int(key), self._part(pattern_of.ravel() == index, pattern == key)

    def _part(self, groups: np.ndarray, waves: np.ndarray) -> "Waves":
        """Gives the workgroups and the waves that these two masks select."""
        part = Waves(self.batch, self.groups[groups], self.wave_ids[waves], self.pc, self.mode)
        cuts = [(axis, np.flatnonzero(kept)) for axis, kept in enumerate((groups, waves)) if not kept.all()]
        for ours, into in ((self.vectors, part.vectors), (self.scalars, part.scalars)):
            for number, value in ours.items():
                for axis, kept in cuts:
                    value = value.take(kept, axis) if value.shape[axis] > 1 else value
                into[number] = value
        part.polls = self.polls
        part.follow_exec()
        return part

    def follow_exec(self) -> None:
        """Brings `active` up to date with the EXEC register."""
        lanes = self.mask(EXEC)
        self.active = None if np.count_nonzero(lanes) == lanes.size else lanes


def join(parts: list[Waves], axis: int) -> Waves:
    """Merges parts that differ only in their workgroups (axis 0), or only in their waves (axis 1)."""
    first, ids = parts[0], [each.wave_ids if axis else each.groups for each in parts]
    together = np.sort(np.concatenate(ids))
    places = [np.searchsorted(together, each) for each in ids]
    groups, wave_ids = (first.groups, together) if axis else (together, first.wave_ids)
    whole = Waves(first.batch, groups, wave_ids, first.pc, first.mode)
    for into, files in (
        (whole.vectors, [each.vectors for each in parts]),
        (whole.scalars, [each.scalars for each in parts]),
    ):
        for number in set[int]().union(*files):
            into[number] = _interleaved([each[number] for each in files], axis, places)
    whole.polls = any(each.polls for each in parts)
    whole.follow_exec()
    return whole


def unpack(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    if low.shape != high.shape:
        low, high = np.broadcast_arrays(low, high)
    words = np.ascontiguousarray(np.concatenate([low, high], axis=2))
    return np.unpackbits(words.view(np.uint8), axis=2, bitorder="little").view(bool)


def collapsed(value: np.ndarray) -> np.ndarray:
    """Drops the repeats of a value that all workgroups, or all waves, share."""
    if value.shape[0] > 1 and not np.count_nonzero(value != value[:1]):
        value = value[:1]
    return value[:, :1] if value.shape[1] > 1 and not np.count_nonzero(value != value[:, :1]) else value


def in_every_lane(value: np.ndarray) -> np.ndarray:
    return value if value.shape[2] == LANES else value.repeat(LANES, 2)


def _interleaved(values: list[np.ndarray], axis: int, places: list[np.ndarray]) -> np.ndarray:
    first = values[0]
    if first.shape[axis] == 1 and all(each is first or np.array_equal(each, first) for each in values):
        return first
    shape = [max(sizes) for sizes in zip(*(each.shape for each in values), strict=True)]
    shape[axis] = sum(map(len, places))
    whole = np.empty(shape, np.uint32)
    for value, place in zip(values, places, strict=True):
        whole[(slice(None),) * axis + (place,)] = value
    return whole
