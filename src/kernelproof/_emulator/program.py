"""The instructions of a code object, each made ready to run when it is first reached."""

from contextlib import suppress
from functools import lru_cache

from . import instructions
from .code_object import CodeObject
from .decoding import decoder
from .errors import Fault, Unsupported
from .instructions.table import Step
from .syntax import Instruction
from .vector_modes import build_for_modes

_VECTOR_MEMORY = ("buffer_", "global_", "flat_", "scratch_", "ds_")
_IDLE = ("s_waitcnt", "s_nop")
_IGNORE_EXEC = ("v_readlane", "v_writelane", "v_readfirstlane", "v_mfma", "v_cmp")
_DWORD_LOADS = ("global_load_dword", "flat_load_dword", "s_load_dword")
_LONGEST_UPDATE = 48  # instructions between the load and the swap of a compiled atomic


class Program(dict[int, tuple[Step, int]]):
    """Maps an address to the step there and the next address."""

    def __init__(self, code: CodeObject) -> None:
        self.code, self._decode = code, decoder(code)
        self._idle: dict[tuple[int, int], bool] = {}
        self._modal_steps: dict[int, tuple[Step, int]] = {}

    def __missing__(self, address: int) -> tuple[Step, int]:
        instruction = self.instruction(address)
        self[address] = instructions.build(instruction), address + instruction.size
        return self[address]

    def step_for_modes(self, address: int) -> tuple[Step, int]:
        """Gives the step and the next address, for waves under VSKIP or with register indexing on."""
        if address not in self._modal_steps:
            instruction = self.instruction(address)
            build = instructions.build if instruction.name.startswith("s_") else build_for_modes
            self._modal_steps[address] = build(instruction), address + instruction.size
        return self._modal_steps[address]

    def instruction(self, address: int) -> Instruction:
        if not 0 <= address < len(self.code.image) - 3:
            raise Fault("jumped out of its code")
        text, size = self._decode(address)
        word = int.from_bytes(self.code.image[address : address + 4].tobytes(), "little")
        instruction = Instruction(text, self.code.architecture, address, size, word)
        instruction.precedes_swap = instruction.name in _DWORD_LOADS and self._swap_follows(instruction)
        return instruction

    def _swap_follows(self, load: Instruction) -> bool:
        """Says whether a compare-and-swap comes soon after the load, and before another like it."""
        address = load.address + load.size
        with suppress(Unsupported):
            for _ in range(_LONGEST_UPDATE):
                text, size = self._decode(address)
                if "_atomic_cmpswap " in text:
                    return True
                if text.startswith((f"{load.name} ", "s_endpgm", "s_setpc")):
                    break
                address += size
        return False

    def is_idle(self, start: int, stop: int) -> bool:
        """Says whether these instructions do nothing in a wave with no active lane."""
        if (start, stop) not in self._idle:
            address = start
            while address < stop and _needs_lanes(instruction := self.instruction(address)):
                address += instruction.size
            self._idle[start, stop] = address == stop
        return self._idle[start, stop]


@lru_cache(maxsize=256)
def program_of(code: CodeObject) -> Program:
    return Program(code)


def _needs_lanes(instruction: Instruction) -> bool:
    name = instruction.name
    if name.startswith("v_") and not name.startswith(_IGNORE_EXEC):
        writes = 2 if "_co_" in name or name.startswith(("v_mad_u64", "v_mad_i64", "v_div_scale")) else 1
        return all(each.kind == "vector" for each in instruction.operands[:writes])
    return name.startswith(_VECTOR_MEMORY + _IDLE)
