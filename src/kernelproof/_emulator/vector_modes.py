"""Vector instructions in waves that `s_setvskip` tells to skip them, or whose registers M0 indexes.

Both modes may differ from wave to wave. Splitting the waves is costly, so a step runs in all of them, and is
then undone in those that should not have run it.
"""

from copy import deepcopy
from dataclasses import replace
from functools import cache, partial

import numpy as np

from . import instructions
from .instructions import modes
from .instructions.operands import signature
from .instructions.table import Step
from .instructions.transfers import both
from .instructions.vector import ROWS
from .syntax import M0, VSKIP, Instruction
from .waves import Registers, Waves, in_every_lane

_FILE = 256  # registers, of either kind
_INDEX, _CHOICE = 0xFF, 0xF000  # in M0
_CHOICE_BITS = (15, 12, 13, 14)  # that choose the destination and each source


def build_for_modes(instruction: Instruction) -> Step:
    """Gives the step of a vector instruction, for waves that are in one of these modes."""
    indexed = cache(partial(_indexed, instruction))

    def step(waves: Waves) -> None:
        runs = waves.scalars[VSKIP] == 0 if waves.mode & modes.SKIPPING else np.ones((1, 1, 1), bool)
        if not (waves.mode & modes.INDEXING and instruction.name.startswith("v_")):
            return _run_in(waves, runs, indexed(0))
        settings = waves.scalars[M0] & (_CHOICE | _INDEX)
        for setting in np.unique(settings).tolist():
            _run_in(waves, runs & (settings == setting), indexed(setting))

    return step


def _indexed(original: Instruction, setting: int) -> Step:
    """Builds the instruction with the index added to those vector registers that the setting chooses."""
    instruction, index = deepcopy(original), setting & _INDEX
    if index and not _has_plain_operands(instruction):
        raise instruction.unsupported("an index")
    for place, (operand, bit) in enumerate(zip(instruction.operands, _CHOICE_BITS, strict=False)):
        if operand.kind == "vector" and setting >> bit & 1:
            if operand.value % _FILE + operand.count + index > _FILE:
                raise instruction.unsupported("an index past the last register")
            instruction.operands[place] = replace(operand, value=operand.value + index)
    return instructions.build(instruction)


def _has_plain_operands(instruction: Instruction) -> bool:
    """Says whether the operands are a destination and then the sources. Others are indexed by other rules."""
    name = instruction.name
    if instruction.modifiers or "rev_" in name or name.startswith(("v_fmamk", "v_fmaak")):
        return False
    if name in ROWS:
        return len(instruction.operands) == 1 + len(signature(ROWS[name][0])[1])
    return name in ("v_readlane_b32", "v_readfirstlane_b32", "v_writelane_b32")


def _run_in(waves: Waves, chosen: np.ndarray, step: Step) -> None:
    """Runs a step in the chosen waves. The others lose their lanes for it, and get their registers back."""
    if chosen.all():
        step(waves)
    elif chosen.any():
        files = [(each, Registers(each)) for each in (waves.vectors, waves.scalars)]
        waves.active = both(waves.active, in_every_lane(chosen))
        try:
            step(waves)
        finally:  # a launch goes on after a stray access
            for now, before in files:
                for number in [each for each in now if now[each] is not before[each]]:
                    now[number] = np.where(chosen, now[number], before[number])
            waves.follow_exec()
