"""An instruction's text, taken apart into its name, its operands and its modifiers."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from .errors import Unsupported

VCC, M0, EXEC, SCC = 106, 124, 126, 253  # as the hardware numbers them among the scalar registers
VSKIP = 256  # a bit of MODE, which is kept among the scalar registers since it differs between waves
_ACCUMULATORS = 256  # a0 follows v255
_NAMED = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "m0": (M0, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "scc": (SCC, 1),
    "src_scc": (SCC, 1),
}
_INTEGER = r"-?(0x[0-9a-fA-F]+|\d+)"
_WORD = re.compile(r"(?:\([^)]*\)|\[[^\]]*\]|[^\s,])+")
_MODIFIER = re.compile(r"(\w+):(.+)")
_FLAGS = {"sc0", "sc1", "nt", "lds", "offen", "idxen", "clamp", "row_mirror", "row_half_mirror", "gds"}


@dataclass(frozen=True)
class Operand:
    text: str
    kind: Literal["vector", "scalar", "integer", "float", "other"]
    value: Any = None  # the number of the first register, or the constant
    count: int = 1  # of registers
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False


class Instruction:
    """One decoded instruction. Its builder takes each modifier that it honours out of `modifiers`."""

    def __init__(self, text: str, architecture: str, address: int, size: int, word: int) -> None:
        self.text, self.architecture, self.address, self.size = text, architecture, address, size
        # A branch, a swizzle or a hardware register is printed in several ways, so its bits are read.
        self.immediate = word & 0xFFFF
        mnemonic, *words = _WORD.findall(text)
        self.name = re.sub(r"_(e32|e64|sdwa|dpp)$", "", mnemonic)
        self.precedes_swap = False  # it loads what a compare-and-swap is about to expect
        self.operands: list[Operand] = []
        self.modifiers: dict[str, Any] = {}  # those that nobody has taken yet
        for each in words:
            if modifier := _MODIFIER.fullmatch(each):
                self.modifiers[modifier[1]] = _modifier_value(modifier[2])
            elif each in _FLAGS:
                self.modifiers[each] = True
            else:
                self.operands.append(parse_operand(each))

    def take(self, modifier: str, default: Any = None) -> Any:
        """Gives a modifier's value. An instruction with a modifier that nobody took is not run."""
        return self.modifiers.pop(modifier, default)

    def unsupported(self, what: str) -> Unsupported:
        return Unsupported(f"{what} in `{self.text}`")


@lru_cache(maxsize=1 << 14)
def parse_operand(text: str) -> Operand:
    inner, marks = text, {}
    for mark, pattern in (
        ("negated", r"neg\((.+)\)|-(\D.*)"),
        ("absolute", r"abs\((.+)\)|\|(.+)\|"),
        ("sign_extended", r"sext\((.+)\)()"),
    ):
        if wrapped := re.fullmatch(pattern, inner):
            inner, marks[mark] = wrapped[1] or wrapped[2], True
    if register := re.fullmatch(r"([vas])(?:(\d+)|\[(\d+):(\d+)\])", inner):
        first = int(register[2] or register[3])
        count = int(register[4] or first) - first + 1
        if register[1] == "s":
            return Operand(text, "scalar", first, count, **marks)
        return Operand(text, "vector", first + _ACCUMULATORS * (register[1] == "a"), count, **marks)
    if inner in _NAMED:
        return Operand(text, "scalar", *_NAMED[inner], **marks)
    if re.fullmatch(_INTEGER, inner):
        return Operand(text, "integer", int(inner, 0), 1, **marks)
    if re.fullmatch(r"-?\d+\.\d+", inner):
        return Operand(text, "float", float(inner), 1, **marks)
    return Operand(text, "other")


def _modifier_value(text: str) -> Any:
    if text.startswith("["):
        return [int(each) for each in text[1:-1].split(",")]
    return int(text, 0) if re.fullmatch(_INTEGER, text) else text
