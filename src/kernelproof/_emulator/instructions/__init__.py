"""What each instruction does. A new one is a row in one of these files, or a short function."""

from ..errors import Unsupported
from ..syntax import Instruction
from . import (  # noqa: F401  (importing them fills the table)
    compare,
    convert,
    division,
    floating,
    flow,
    global_memory,
    integer,
    lanes,
    lds,
    matrix,
    packed,
    scalar,
)
from .table import BUILDERS, Step

_READ_FROM_THEIR_BITS = ("s_waitcnt", "s_branch", "s_cbranch", "s_getreg", "s_setreg", "s_set_gpr_idx_on")


def build(instruction: Instruction) -> Step:
    """Gives the function that runs the instruction, unless any part of it is unknown."""
    if instruction.name not in BUILDERS:
        raise Unsupported(f"the instruction {instruction.name}")
    unknown = [each.text for each in instruction.operands if each.kind == "other" and each.text != "off"]
    if unknown and not instruction.name.startswith(_READ_FROM_THEIR_BITS):
        raise instruction.unsupported(f"the operand or modifier {unknown[0]}")
    step = BUILDERS[instruction.name](instruction)
    if instruction.modifiers:
        raise instruction.unsupported(f"the modifier {', '.join(instruction.modifiers)}")
    return step
