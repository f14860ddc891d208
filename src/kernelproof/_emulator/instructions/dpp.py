"""DPP, with which a vector instruction takes its first source from another lane."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..syntax import Instruction, Operand
from ..waves import LANES, Waves, in_every_lane
from .operands import Read, Write, dwords, plain

_LANE = np.arange(LANES)
_IN_ROW, _ROW = _LANE & 15, _LANE & 48
_NONE = -1
# For each control, the lane that each lane reads.
_SOURCES: dict[str, Callable[[Any], np.ndarray]] = {
    "quad_perm": lambda lanes: _LANE & ~3 | np.array(lanes)[_LANE & 3],
    "row_shl": lambda n: np.where(_IN_ROW + n < 16, _LANE + n, _NONE),
    "row_shr": lambda n: np.where(_IN_ROW - n >= 0, _LANE - n, _NONE),
    "row_ror": lambda n: _ROW | _IN_ROW - n & 15,
    "wave_shl": lambda n: np.where(_LANE + 1 < LANES, _LANE + 1, _NONE),
    "wave_shr": lambda n: _LANE - 1,
    "wave_rol": lambda n: (_LANE + 1) % LANES,
    "wave_ror": lambda n: (_LANE - 1) % LANES,
    "row_mirror": lambda _: _LANE ^ 15,
    "row_half_mirror": lambda _: _LANE ^ 7,
    "row_bcast": lambda n: _ROW - 1 if n == 15 else np.where(_LANE >= 32, 31, _NONE),
    "row_newbcast": lambda n: _ROW | n,
}


class Dpp:
    def __init__(self, instruction: Instruction, sources: np.ndarray) -> None:
        self._sources, self._exists = sources, sources != _NONE
        rows, banks = instruction.take("row_mask", 15), instruction.take("bank_mask", 15)
        self._enabled = (rows >> (_LANE >> 4) & banks >> (_IN_ROW >> 2) & 1).astype(bool)
        self._reads_zero = instruction.take("bound_ctrl") is not None  # both of its spellings set the bit

    @classmethod
    def of(cls, instruction: Instruction) -> "Dpp | None":
        control = next((name for name in _SOURCES if name in instruction.modifiers), None)
        return cls(instruction, _SOURCES[control](instruction.take(control))) if control else None

    def source(self, read: Read) -> Read:
        always = self._exists.all()

        def from_other_lanes(waves: Waves) -> np.ndarray:
            moved = in_every_lane(read(waves)).take(self._sources, axis=2)
            return moved if always and waves.active is None else moved * self._readable(waves)

        return from_other_lanes

    def destination(self, operand: Operand) -> Write:
        """Gives the write. A lane with nothing to read stays as it is, unless `bound_ctrl` gives it 0."""
        first = plain(operand).value
        everywhere = self._enabled.all() and (self._reads_zero or self._exists.all())

        def write(waves: Waves, value: np.ndarray) -> None:
            lanes = self._enabled if self._reads_zero else self._enabled & self._readable(waves)
            for number, each in enumerate(dwords(value), start=first):
                waves.write(number, each, None if everywhere and waves.active is None else lanes)

        return write

    def _readable(self, waves: Waves) -> np.ndarray:
        return (
            self._exists if waves.active is None else self._exists & waves.active.take(self._sources, axis=2)
        )
