"""Branches, barriers, waits and the MODE register."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..code_object import IMAGE_ADDRESS
from ..errors import Fault
from ..syntax import EXEC, M0, SCC, VCC, VSKIP, Instruction
from ..waves import Waves, constant
from . import modes
from .operands import I64, U64, destination, plain, typed, word
from .table import Event, Step, define, instruction

_MODE = 1  # among the hardware registers
_ALWAYS = np.ones((1, 1, 1), bool)
_CONDITIONS: dict[str, Callable[[Waves], np.ndarray]] = {
    "s_branch": lambda waves: _ALWAYS,
    "s_cbranch_scc0": lambda waves: waves.scalars[SCC] == 0,
    "s_cbranch_scc1": lambda waves: waves.scalars[SCC] != 0,
    "s_cbranch_vccz": lambda waves: waves.scalars[VCC] | waves.scalars[VCC + 1] == 0,
    "s_cbranch_vccnz": lambda waves: waves.scalars[VCC] | waves.scalars[VCC + 1] != 0,
    "s_cbranch_execz": lambda waves: waves.scalars[EXEC] | waves.scalars[EXEC + 1] == 0,
    "s_cbranch_execnz": lambda waves: waves.scalars[EXEC] | waves.scalars[EXEC + 1] != 0,
}


def _jump(waves: Waves, target: int) -> Event | None:
    is_backward, waves.pc = target < waves.pc, target
    return Event.LOOP if is_backward else None


def _branch(condition: Callable[[Waves], np.ndarray], instruction: Instruction) -> Step:
    dwords = instruction.immediate - (instruction.immediate >> 15 << 16)
    target = instruction.address + instruction.size + 4 * dwords

    def step(waves: Waves) -> Event | np.ndarray | None:
        taken = condition(waves)
        if (count := np.count_nonzero(taken)) == taken.size:
            return _jump(waves, target)
        return np.where(taken, target, waves.pc) if count else None

    return step


for _name, _condition in _CONDITIONS.items():
    define(_name, partial(_branch, _condition))


@instruction("s_getpc_b64", "s_setpc_b64", "s_swappc_b64")
def _program_counter(instruction: Instruction) -> Step:
    after = np.full((1, 1, 1), IMAGE_ADDRESS + instruction.address + instruction.size, U64)
    write = None if "set" in instruction.name else destination(instruction.operands[0])
    read = None if "get" in instruction.name else typed(plain(instruction.operands[-1]), I64)

    def step(waves: Waves) -> Event | np.ndarray | None:
        targets = read(waves) - IMAGE_ADDRESS if read else None
        if write:
            write(waves, after)
        if targets is None or targets.min() != targets.max():
            return targets
        return _jump(waves, int(targets.max()))

    return step


@instruction("s_endpgm")
def _end(instruction: Instruction) -> Step:
    return lambda waves: Event.END


@instruction("s_barrier")
def _barrier(instruction: Instruction) -> Step:
    return lambda waves: Event.BARRIER


@instruction("s_trap")
def _trap(instruction: Instruction) -> Step:
    def step(waves: Waves) -> None:
        raise Fault("trapped, as a failed assertion does")

    return step


@instruction(
    "s_nop",
    "v_nop",
    "s_waitcnt",
    "s_setprio",
    "s_sleep",
    "s_icache_inv",
    "s_dcache_inv",
    "s_dcache_wb",
    "buffer_wbl2",
    "buffer_inv",
)
def _nothing(instruction: Instruction) -> Step:
    """Does nothing, since every instruction is complete before the next starts, and there are no caches."""
    instruction.take("sc0")
    instruction.take("sc1")
    return lambda waves: None


def _mode_field(instruction: Instruction) -> tuple[int, int]:
    """Gives the first bit and the mask of the field of MODE that the instruction names."""
    start, width = instruction.immediate >> 6 & 31, (instruction.immediate >> 11) + 1
    mask = (1 << width) - 1 << start
    if instruction.immediate & 63 != _MODE or mask & ~modes.KNOWN_BITS:
        raise instruction.unsupported("the hardware register")
    return start, mask


@instruction("s_setreg_b32", "s_setreg_imm32_b32")
def _set_mode(instruction: Instruction) -> Step:
    (start, mask), read = _mode_field(instruction), word(plain(instruction.operands[-1]))

    def step(waves: Waves) -> None:
        fields = read(waves) << start & mask
        if fields.min() != fields.max():
            raise instruction.unsupported("a mode that differs between waves")
        waves.mode = waves.mode & ~mask | int(fields.max())

    return step


@instruction("s_setvskip")
def _set_skip(instruction: Instruction) -> Step:
    bits, place = (word(plain(each)) for each in instruction.operands)

    def step(waves: Waves) -> None:
        waves.scalars[VSKIP] = skips = bits(waves) >> (place(waves) & 31) & 1
        waves.mode = waves.mode | modes.SKIPPING if skips.any() else waves.mode & ~modes.SKIPPING

    return step


@instruction("s_set_gpr_idx_on")
def _start_indexing(instruction: Instruction) -> Step:
    """Puts the index in M0, with the choice of the operands that it is added to."""
    index, choice = word(plain(instruction.operands[0])), instruction.immediate >> 8 & 15

    def step(waves: Waves) -> None:
        waves.scalars[M0] = waves.scalars[M0] & 0xFFFF_0F00 | choice << 12 | index(waves) & 0xFF
        waves.mode |= modes.INDEXING

    return step


@instruction("s_set_gpr_idx_off")
def _stop_indexing(instruction: Instruction) -> Step:
    def step(waves: Waves) -> None:
        waves.mode &= ~modes.INDEXING

    return step


@instruction("s_getreg_b32")
def _get_mode(instruction: Instruction) -> Step:
    (start, mask), write = _mode_field(instruction), destination(instruction.operands[0])
    return lambda waves: write(waves, constant((waves.mode & mask) >> start))
