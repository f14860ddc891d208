"""The emulator's arithmetic against AMD's own pseudocode for it, on edge values and random ones."""

import re

import numpy as np
import pytest
from emulator.pseudocode.comparing import (
    ACROSS_LANES,
    LANEWISE,
    SCALAR,
    SOURCES,
    TARGET,
    agree,
    bits,
    generator,
    joined,
    register,
    split,
)
from emulator.pseudocode.interpreter import TEXTS, Scope, program
from emulator.pseudocode.operands import FIELDS, Field, draw
from emulator.pseudocode.values import integer, narrow_functions

from support.assembly import execute, read

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of NumPy, on edge values
_MASK = Field("B64", 64, True)
_APPROXIMATE = r"v_(rcp|rsq|sqrt|exp|log|sin|cos)_"


@pytest.mark.parametrize("name", SCALAR)
def test_scalar_instructions(name):
    rng = generator(name)
    fields, count = FIELDS[name], 96
    given = {key: draw(field, count, rng) for key, field in fields.items() if key != "simm16"}
    for values in given.values():  # equal operands
        values[:8] = [each & 0xFFFF_FFFF for each in next(iter(given.values()))[:8]]
    places = {key: first for key, first in (("sdst", 8), ("ssrc0", 0), ("ssrc1", 4)) if key in given}
    masks, flags = draw(_MASK, count, rng), rng.integers(0, 2, count).tolist()
    scalars = split("exec", masks) | {"scc": flags}
    for key, first in places.items():
        scalars |= split(f"s{first}", given[key], fields[key].registers)
    text = ", ".join(register("s", first, fields[key].registers) for key, first in places.items())
    for immediate in (0, 1, 0x7FFF, 0x8000, 0xFFFF) if "simm16" in fields else (None,):
        waves = execute(f"{name} {text}{f', {immediate}' * (immediate is not None)}", scalars)
        size = fields["sdst"].registers if "sdst" in fields else 0
        targets = joined(waves, "s8", size) or [0] * count
        found = zip(targets, read(waves, "scc").tolist(), joined(waves, "exec"), strict=True)
        for i, got in enumerate(found):
            sources = [given[key][i] for key in places if key != "sdst" or "cmpk" in name] + [immediate or 0]
            scope = Scope({f"S{n}": bits(each) for n, each in enumerate(sources)})
            old = given["sdst"][i] if size else 0
            scope.variables |= {"D0": bits(old), "SCC": integer(flags[i], 1), "EXEC": bits(masks[i])}
            scope.run(program(name))
            assert got == tuple(scope.variables[key].bits for key in ("D0", "SCC", "EXEC")), sources


class Lanewise:
    """One use of a vector instruction: its text, and what its modifiers mean to the pseudocode."""

    def __init__(self, name, rng, modified):
        self.name, self.fields = name, FIELDS[name]
        self.sources = [
            each for key, each in sorted(self.fields.items()) if "src" in key and each.element != "M64"
        ]
        self.target = self.fields["vdst"]
        self.texts = [register("v", SOURCES[i], each.registers) for i, each in enumerate(self.sources)]
        self.changes = [lambda value: value] * len(self.sources)
        self.modifiers, self.variables = "", {"OPSEL": integer(0), "SDWA_SRC0_SEL": integer(6)}
        self.variables |= {
            f"{part}{n}": integer(n + 4 * (part == "WORD")) for part in ("BYTE", "WORD") for n in range(4)
        }
        count = len(self.sources)
        if re.match("v_fma[am]k", name):
            self.variables["SIMM32"] = bits(0x4049_0FDB)
            self.texts.insert(1 if "fmamk" in name else 2, "0x40490fdb")
        elif "bitop3" in name:
            table = int(rng.integers(256))
            self.modifiers = f"bitop3:{table}"
            self.variables |= {
                "INST.OMOD": integer(table >> 6),
                "INST.ABS": integer(table >> 3),
                "INST.NEG": integer(table),
            }
        elif "_mix" in name or name == "v_pk_mov_b32":
            self.variables |= {
                "OPSEL": self._flags("op_sel", rng, count),
                "OPSEL_HI": self._flags("op_sel_hi", rng, count),
            }
        elif modified and name.startswith("v_pk_"):
            self._swizzle(rng)
        elif modified and "SDWA_SRC0_SEL" in TEXTS[name]:
            part = "WORD" if "_pk_" in name else "BYTE"
            index = int(rng.integers(1, 2 if part == "WORD" else 4))
            self.modifiers, self.variables["SDWA_SRC0_SEL"] = (
                f"src0_sel:{part}_{index}",
                self.variables[f"{part}{index}"],
            )
        elif modified and (used := re.findall(r"OPSEL\[(\d)(?: : (\d))?\]", TEXTS[name])):
            picks = [int(str(bit) in used[0]) for bit in range(4)]
            shown = picks if picks[2] else [*picks[:count], picks[3]]
            self.modifiers = f"op_sel:{shown}".replace(" ", "")
            self.variables["OPSEL"] = integer(sum(pick << i for i, pick in enumerate(picks)))
        elif modified and not re.search("scalef32|cmpx|(class|ldexp)_f16", name):
            self._change_signs(rng)

    def _flags(self, modifier, rng, count):
        flags = rng.integers(0, 2, count).tolist()
        self.modifiers += f" {modifier}:[{','.join(map(str, flags))}]"
        return integer(sum(flag << i for i, flag in enumerate(flags)))

    def _swizzle(self, rng):
        names = ["op_sel", "op_sel_hi"] + ["neg_lo", "neg_hi"] * bool(self.target.float_type)
        low, high, *signs = (self._flags(each, rng, len(self.sources)).bits for each in names)
        half, signs = self.target.width // 2, signs or [0, 0]

        def swizzled(i, value):
            parts = [
                value >> half * (pick >> i & 1) & (1 << half) - 1 ^ (sign >> i & 1) << half - 1
                for pick, sign in zip((low, high), signs, strict=True)
            ]
            return parts[0] | parts[1] << half

        self.changes = [lambda value, i=i: swizzled(i, value) for i in range(len(self.sources))]

    def _change_signs(self, rng):
        for i, field in enumerate(self.sources):
            if field.float_type and field.width == np.dtype(field.float_type).itemsize * 8:
                sign, (absolute, negated) = 1 << field.width - 1, rng.integers(0, 2, 2).tolist()
                self.texts[i] = "-" * negated + (f"|{self.texts[i]}|" if absolute else self.texts[i])
                self.changes[i] = lambda value, a=sign * absolute, n=sign * negated: value & ~a ^ n

    def text(self):
        target = "vcc" if self.target.is_scalar else register("v", TARGET, self.target.registers)
        reads_mask = "src2" in self.fields and self.fields["src2"].element == "M64"
        operands = [target, *["vcc"] * ("sdst" in self.fields), *self.texts, *["vcc"] * reads_mask]
        return f"{self.name} {', '.join(operands)} {self.modifiers}"

    def expect(self, values, old, lane, mask, functions):
        """Gives the lane's result and its bit of the mask."""
        sources = [bits(change(value)) for change, value in zip(self.changes, values, strict=True)]
        registers = [sources[0], bits(old)]
        scope = Scope(self.variables | functions | {f"S{i}": each for i, each in enumerate(sources)})
        scope.variables |= {"S": sources, "VGPR": {lane: registers}, "SRC0": integer(0), "VDST": integer(1)}
        scope.variables |= {"D0": bits(old), "VCC": bits(mask), "EXEC": bits(0), "laneId": integer(lane)}
        scope.run(program(self.name))
        result = registers[1] if "[VDST" in TEXTS.get(self.name, "") else scope.variables["D0"]
        if self.target.is_scalar:
            return old, result.bits >> lane & 1
        return result.bits, scope.variables["D1"].bits & 1 if "D1" in scope.variables else scope.variables[
            "VCC"
        ].bits >> lane & 1


@pytest.mark.parametrize("name", LANEWISE)
def test_vector_instructions(name):
    rng = generator(name)
    for architecture in ("gfx950", "gfx942")[: 1 + bool(re.match("v_cvt_(?!scale).*8(_|$)", name))]:
        for modified in (False, True):
            check_lanes(Lanewise(name, rng, modified), rng, architecture, partial_exec=modified)


def check_lanes(use, rng, architecture, partial_exec):
    name, size, functions = use.name, use.target.registers, narrow_functions(architecture)
    given = [draw(field, 64, rng) for field in use.sources]
    for values, field in zip(given[1:], use.sources[1:], strict=True):
        if field == use.sources[0]:  # equal operands, and opposite ones
            values[:8] = [each ^ (i & 1) << field.width - 1 for i, each in enumerate(given[0][:8])]
    given = within_domain(name, given)
    old, mask = (
        draw(use.target._replace(width=32 * size), 64, rng),
        int(rng.integers(1 << 64, dtype=np.uint64)),
    )
    active = ~(mask >> 1 & mask >> 5) % (1 << 64) if partial_exec else (1 << 64) - 1
    vectors = split(f"v{TARGET}", old, size)
    for i, (values, field) in enumerate(zip(given, use.sources, strict=True)):
        vectors |= split(f"v{SOURCES[i]}", values, field.registers)
    waves = execute(use.text(), vectors | split("vcc", [mask]) | split("exec", [active]), architecture)
    found, (found_mask,) = joined(waves, f"v{TARGET}", size), joined(waves, "vcc")
    writes_mask = use.target.is_scalar or "sdst" in use.fields
    for lane, values in enumerate(zip(*given, strict=True)):
        wanted, flag = old[lane], 0 if writes_mask else mask >> lane & 1
        if active >> lane & 1:
            wanted, flag = use.expect(values, old[lane], lane, mask, functions)
            wanted = flushed(wanted) if re.match(_APPROXIMATE + ".*f32", name) else wanted
        what = f"{use.text()} of {[hex(each) for each in values]} gave {found[lane]:#x}, not {wanted:#x}"
        assert agree(name, use.target, found[lane], wanted, architecture), what
        assert found_mask >> lane & 1 == flag, what
    assert joined(waves, "exec") == [found_mask if "cmpx" in name else active]


def flushed(word):
    return word if word & 0x7F80_0000 else word & 0x8000_0000


def within_domain(name, given):
    """Keeps to the operands for which the manual's prose does not overrule its pseudocode."""
    if re.match("v_(sin|cos)", name):  # away from the zeros, so that a product with π is near enough
        return [[0x3C00_0123 + each % 0x0600_0000 | each & 0x8000_0001 for each in given[0]]]
    if re.match(_APPROXIMATE + ".*f32", name):
        return [list(map(flushed, given[0]))]
    if name == "v_lshl_add_u64":  # a larger shift is not supported
        given[1] = [each % 5 for each in given[1]]
    if "scalef32" in name:  # a scale that is no NaN, and mostly near 1
        given[-1] = [
            each & 0x807F_FFFF | (each % 255 if each & 2 else 120 + each % 13) << 23 for each in given[-1]
        ]
    if re.search("[bf][pf][46]_b?f(16|32)", name):  # no NaN, which these formats lack
        given[:-1] = [[without_nans(each, FIELDS[name]["src0"]) for each in values] for values in given[:-1]]
    return given


def without_nans(operand, field):
    values = np.frombuffer(operand.to_bytes(field.width // 8, "little"), field.float_type).copy()
    values[np.isnan(values)] = 2.5
    return int.from_bytes(values.tobytes(), "little")


@pytest.mark.parametrize("name", ACROSS_LANES)
@pytest.mark.parametrize("active", [(1 << 64) - 1, 0x0FF0_0FF0_0FF0_0FF0, 0])
def test_instructions_across_lanes(name, active):
    rng = generator(name)
    given, (number,) = rng.integers(1 << 32, size=(3, 64)).tolist(), rng.integers(1 << 32, size=1).tolist()
    forms = {
        "readfirst": "s8, v0",
        "readlane": "s8, v0, s0",
        "writelane": "v1, s0, s0",
        "permute": "v1, v2, v0 offset:20",
    }
    text = next((form for key, form in forms.items() if key in name), "v1, v0")
    vectors = {f"v{n}": [each] for n, each in enumerate(given)}
    waves = execute(f"{name} {text}", vectors | {"s0": number, "s8": 0} | split("exec", [active]))
    registers = [[bits(each, 32) for each in lane] for lane in zip(*given, strict=True)]
    scope = Scope(
        {"VGPR": registers, "EXEC": bits(active), "S0": bits(number), "S1": bits(number), "D0": bits(0)}
    )
    scope.variables |= {
        key: integer(n) for key, n in {"SRC0": 0, "DATA0": 0, "VDST": 1, "ADDR": 2, "OFFSET": 20}.items()
    }
    if name == "v_swap_b32":
        for lane in registers:
            scope.variables |= {"S0": lane[0], "D0": lane[1]}
            scope.run(program(name))
            lane[:2] = scope.variables["S0"], scope.variables["D0"]
    else:
        scope.run(program(name))
        assert read(waves, "s8")[0] == scope.variables["D0"].bits
    wanted = np.array([[each.bits for each in lane] for lane in registers]).T
    if "swap" in name:  # the pseudocode leaves EXEC to the prose
        wanted = np.where([active >> lane & 1 for lane in range(64)], wanted, given)
    assert [joined(waves, f"v{n}", 1) for n in range(3)] == wanted.tolist()
