"""The emulator's loads, stores and atomics against AMD's own pseudocode for them."""

import re

import numpy as np
import pytest
from emulator.pseudocode.comparing import IN_MEMORY, TARGET, agree, bits, generator, joined, register, split
from emulator.pseudocode.interpreter import TEXTS, Memory, Scope, program
from emulator.pseudocode.operands import FIELDS, Field, draw
from emulator.pseudocode.values import integer

from kernelproof._emulator.memory import Region
from support.assembly import execute

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of NumPy, on edge values
_ADDRESS = 0x7F00_FFFF_F000  # so that the memory there crosses a multiple of 2^32


def memory_text(name, fields):
    """Gives an instruction that adds 24, or two offsets, to those in v0. Its data is in v4 and v8."""
    space, size = name.partition("_")[0], {key: each.registers for key, each in fields.items()}
    target = [register("v", TARGET, size["vdst"])] if "vdst" in size else []
    data = [
        register("v", n, size[key]) for key, n in (("data", 4), ("data0", 4), ("data1", 8)) if key in size
    ]
    returns = " sc0" * ("atomic" in name)
    if space == "s":
        return f"{name} {register('s', 16, size['sdata'])}, s[0:1], 24"
    if space == "buffer":
        both = register("v", TARGET if "load" in name else 4, size["vdata"])
        return f"{name} {both}, v0, s[0:3], 8 offen offset:16{returns}"
    if space == "ds":
        offsets = "offset0:1 offset1:3" if "OFFSET1.u32" in TEXTS[name] else "offset:24"
        return f"{name} {', '.join([*target, 'v0', *data])} {offsets}"
    address = {"global": ["v0", *data, "s[0:1]"], "flat": ["v[2:3]", *data], "scratch": ["v0", *data, "off"]}[
        space
    ]
    return f"{name} {', '.join([*target, *address])} offset:24{returns}"


@pytest.mark.parametrize("name", IN_MEMORY)
def test_memory_instructions(name):
    rng = generator(name)
    space, fields = name.partition("_")[0], FIELDS[name]
    element = (
        re.findall(r"(?:f16|bf16|f32|f64)$", name) or ["b64" if re.search("64$|_x2", name) else "b32"]
    )[0]
    field = Field(element.upper(), 128, False)
    content = np.frombuffer(
        b"".join(each.to_bytes(16, "little") for each in draw(field, 512, rng)), np.uint8
    ).copy()
    data, second = draw(field, 64, rng), draw(field, 64, rng)
    if re.search("m(in|ax)_f", name):  # the prose has its own rules for a NaN
        content, data = (
            np.nan_to_num(content.view(field.float_type)).view(np.uint8),
            [each & ~(1 << 62) for each in data],
        )
    expected = Memory(content)
    # Atomics meet at a few addresses. Stores keep apart, since which of two wins is not defined.
    is_atomic = "atomic" in name or (space == "ds" and not re.match("ds_(read|write)", name))
    offsets = (128 * (rng.permutation(64) // (16 if is_atomic else 1))).tolist()
    offsets = (8 * rng.permutation(32)).tolist() * 2 if "st64" in name else offsets
    offsets = [8] * 64 if space == "scratch" else offsets
    active = (1 << 32) - 1 if "st64" in name else int(rng.integers(1 << 64, dtype=np.uint64)) | 1
    if "cmp" in name:  # some comparisons must succeed
        now, width = [expected[each + 24].bits for each in offsets], 64 if element == "b64" else 32
        data[::2] = (
            now[::2]
            if space == "ds"
            else [
                a % (1 << width) | b << width & (1 << 128) - 1
                for a, b in zip(data[::2], now[::2], strict=True)
            ]
        )
    registers = (
        split("v0", offsets, 1) | split("v2", [_ADDRESS + each for each in offsets]) | split("v4", data, 4)
    )
    registers |= split("v8", second, 4) | split(f"v{TARGET}", [0] * 64, 4) | split("s8", [active])
    registers |= split("s0", [_ADDRESS | len(content) << 64], 4)
    text = f"s_mov_b64 exec, s[8:9]\n{memory_text(name, fields)}"
    if space == "scratch":  # private memory is seen through a store before and a load after
        text = f"scratch_store_dwordx4 v0, v[8:11], off offset:24\n{text}\n"
        text += "scratch_load_dwordx4 v[8:11], v0, off offset:24"
    if space == "ds":
        registers |= split("v1", range(0, 1024, 16), 1)
        text = (
            "".join(
                f"s_movk_i32 m0, {i}\nbuffer_load_dwordx4 v1, s[0:3], m0 offen lds\n"
                for i in range(0, 8192, 1024)
            )
            + text
        )
    waves = execute(text, registers, lds=len(content), regions=[Region("memory", _ADDRESS, content)])
    content = waves.batch.lds.data if space == "ds" else content
    returned = 16 if space == "s" else 4 if space == "buffer" and is_atomic else TARGET
    size = next((fields[key].registers for key in ("vdst", "sdata", "vdata") if key in fields), 0)
    size = 0 if "store" in name else size // 2 if returned == 4 and "cmpswap" in name else size
    found = joined(waves, f"{'s' if space == 's' else 'v'}{returned}", size)
    for lane in [0] if space == "s" else [lane for lane in range(64) if active >> lane & 1]:
        at = 0 if space == "s" else offsets[lane]
        if space == "scratch":
            expected[at + 24] = bits(second[lane], 128)
        wanted = run_access(name, expected, at, data[lane], second[lane])
        if size:
            assert agree(
                name, field._replace(width=32 * min(size, 4)), found[lane] % 2**128, wanted % 2**128, "gfx950"
            )
            assert size <= 4 or found[lane] == wanted
        if space == "scratch":
            assert joined(waves, "v8", 4)[lane] == expected[at + 24].bits
    if space != "scratch":
        got, wanted = (
            np.frombuffer(each, field.float_type or np.uint8) for each in (content, expected.content)
        )
        assert ((got == wanted) | (np.isnan(got) & np.isnan(wanted))).all()


def run_access(name, memory, at, data, second):
    """Gives what one lane's access returns. Only the manual's prose says how addresses add up."""
    scope = Scope(
        dict.fromkeys(("SADDR", "VADDR", "SRSRC", "SOFFSET", "SBASE", "SDATA", "RETURN_DATA"), bits(0))
    )
    spaces = ("Global", "Flat", "Buffer", "Scratch", "ScalarGlobal")
    scope.variables |= {f"Calc{space}Addr": lambda *_: integer(at + 24) for space in spaces}
    scope.variables |= {"CalcDsAddr": lambda address, low, high: integer(at + 24 * bool(low.bits))}
    scope.variables |= {
        "ADDR": integer(at + 24),
        "OFFSET": integer(24),
        "OFFSET0": integer(1),
        "OFFSET1": integer(3),
    }
    scope.variables |= {"MEM": memory, "DATA": bits(data, 128), "DATA2": bits(second, 128)}
    scope.variables["VDATA"] = bits(data if "store" in name else 0, 128)
    scope.run(program(name))
    return scope.variables[
        "SDATA" if name.startswith("s_") else "VDATA" if "_load_" in name else "RETURN_DATA"
    ].bits
