"""Turning the bytes at an address into the text of the instruction there.

AMD's build of LLVM disassembles any code object, but exists for x86-64 alone. Elsewhere the text comes from
the listing that the compiler assembled, which Triton keeps.
"""

import ctypes
import re
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from .code_object import CodeObject
from .errors import Unsupported

Decoder = Callable[[int], tuple[str, int]]  # from an address to the text and the size in bytes
_LONGEST = 16


def decoder(code: CodeObject) -> Decoder:
    if find_spec("rocm") and find_spec("rocm.llvm"):
        return partial(disassemble, code)
    if code.listing is None:
        raise Unsupported("a code object without its listing: that needs rocm-llvm-python, for x86-64 Linux")
    return read_listing(code)


def disassemble(code: CodeObject, address: int) -> tuple[str, int]:
    from rocm.llvm.c.disassembler import LLVMDisasmInstruction

    data, text = code.image[address : address + _LONGEST].tobytes(), ctypes.create_string_buffer(256)
    context = _disassembler(code.architecture)
    if size := LLVMDisasmInstruction(context, data, len(data), address, ctypes.addressof(text), len(text)):
        return text.value.decode().strip(), size
    raise Unsupported(f"the bytes {data[:8].hex()} at {address:#x}, which are no instruction")


@cache
def _disassembler(architecture: str) -> Any:
    from rocm.llvm.c import disassembler, target

    target.LLVMInitializeAllTargetInfos()
    target.LLVMInitializeAllTargetMCs()
    target.LLVMInitializeAllDisassemblers()
    return disassembler.LLVMCreateDisasmCPU(b"amdgcn-amd-amdhsa", architecture.encode(), None, 0, None, None)


def read_listing(code: CodeObject) -> Decoder:
    """Lays the listing's lines over the binary, and checks that each function ends where its symbol does."""
    assert code.listing is not None
    words = code.image[: len(code.image) & ~3].view("<u4")
    found: dict[int, tuple[str, int]] = {}
    functions = re.findall(r"^\s*\.type\s+(\S+),@function$(.*?)^\.Lfunc_end", code.listing, re.M | re.S)
    for name, body in functions:
        span = code.symbols[name.strip('"')]
        address = span.start
        for line in (each.partition(";")[0].strip() for each in body.splitlines()):
            if line.startswith(".section"):
                break
            if align := re.fullmatch(r"\.p2align\s+(\d+)(?:,[^,]*,\s*(\d+))?", line):
                padding = -address % (1 << int(align[1]))
                lines = ["s_nop 0"] * (padding // 4 if padding <= int(align[2] or padding) else 0)
            elif fill := re.match(r"\.fill\s+(\d+), 4, 0xbf800000", line):
                lines = ["s_nop 0"] * int(fill[1])
            else:
                lines = [line] if line and not line.startswith(".") and not line.endswith(":") else []
            for text in lines:
                size = _size(text, int(words[address // 4]))
                # The linker has filled in what a symbol stands for, as the instruction's last word.
                text = re.sub(r"\S*(@|\(\.L)\S*$", hex(words[(address + size) // 4 - 1]), text)
                found[address] = (" ".join(text.split()), size)
                address += size
        if address != span.stop:
            raise Unsupported(f"the listing of {name}, which does not line up with its binary")

    def decode(address: int) -> tuple[str, int]:
        if address not in found:
            raise Unsupported(f"a jump to {address:#x}, where the listing has no instruction")
        return found[address]

    return decode


def _size(text: str, word: int) -> int:
    """Gives an instruction's size in bytes. One of 4 grows to 8 with a literal, or with DPP or SDWA."""
    first, second = word & 0xFF, word >> 8 & 0xFF
    if word >> 30 == 0b11:
        return _LONGEST if text.startswith("v_mfma_scale") else 8
    if word >> 31 == 0:
        long = word & 0x1FF in (249, 250, 255) or text.startswith(
            ("v_fmaak", "v_fmamk", "v_madak", "v_madmk")
        )
    elif word >> 23 == 0x17D:  # SOP1
        long = first == 255
    elif word >> 28 == 0xB and word >> 23 != 0x17E:  # SOPK and SOPP
        long = text.startswith("s_setreg_imm32")
    else:
        long = 255 in (first, second)
    return 8 if long else 4
