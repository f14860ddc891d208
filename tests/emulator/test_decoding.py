"""Triton's listing, which is all that an Arm machine has, against AMD's disassembler."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from kernelproof._emulated_gpu import emulating
from kernelproof._emulator import code_object, decoding, program
from kernelproof._emulator.errors import Unsupported
from kernelproof._emulator.syntax import Instruction


@triton.jit(noinline=True)
def twice(n):
    return 2 * n


@triton.jit
def mixed(x, y, n):
    """Has a call, a loop, a matrix product, a library function and a change of MODE."""
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    tile = tl.load(x + i)
    for _ in range(twice(n)):
        tile = libdevice.tanh(tl.dot(tile.to(tl.float16), tile.to(tl.float16)) / 3)
    tl.store(y + i, tile.to(tl.float8e5).to(tl.float32))


def launch(architecture):
    with emulating(architecture):
        x = torch.linspace(-1, 1, 1024).cuda()
        y = torch.empty_like(x)
        return mixed[(1,)](x, y, 2), y


def parts(text):
    instruction = Instruction(text, "gfx950", 0, 4, 0)
    if "branch" in instruction.name:  # its target is taken from the binary
        return instruction.name
    operands = [each.value & 0xFFFF_FFFF if each.kind == "integer" else each for each in instruction.operands]
    return instruction.name, operands, instruction.modifiers


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
def test_the_listing_gives_the_disassembler_s_instructions(architecture):
    pytest.importorskip("rocm.llvm")
    code = code_object.load(launch(architecture)[0].kernel)
    decode, count = decoding.read_listing(code), 0
    for span in (
        code.symbols[name] for name in code.symbols if name == "mixed" or "twice" in name.split(".")[-1]
    ):
        address = span.start
        while address < span.stop:
            (listed, size), (disassembled, true_size) = decode(address), decoding.disassemble(code, address)
            assert (parts(listed), size) == (parts(disassembled), true_size)
            address, count = address + size, count + 1
    assert count > 200


def test_triton_runs_with_no_disassembler_and_a_bare_code_object_says_what_it_needs(monkeypatch):
    kernel, expected = launch("gfx950")
    monkeypatch.setattr(decoding, "find_spec", lambda name: None)
    monkeypatch.setattr(decoding, "disassemble", None)
    program.program_of.cache_clear()
    assert torch.equal(launch("gfx950")[1], expected) and expected.abs().sum() > 0
    with pytest.raises(Unsupported, match="rocm-llvm-python"):
        program.Program(code_object.CodeObject(kernel.kernel))


def test_a_listing_that_does_not_fit_its_binary_is_refused():
    kernel, _ = launch("gfx950")
    code = code_object.CodeObject(kernel.kernel)
    code.listing = kernel.asm["amdgcn"].replace("s_endpgm", "s_nop 0\ns_endpgm")
    with pytest.raises(Unsupported, match="does not line up"):
        decoding.read_listing(code)
