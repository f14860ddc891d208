"""Which instructions the pseudocode can judge, and how values go to and from the emulator's registers."""

import re
import zlib

import numpy as np
from emulator.pseudocode.values import Value, narrow_functions

from kernelproof._emulator.instructions.table import BUILDERS
from support.assembly import read

# The instructions that the pseudocode cannot judge, each with the reason.
UNREACHED = {
    r"v_mfma_|v_dot2c?_f32": "it leaves the adder open, so test_matrix.py holds these to mmasim",
    r"v_div_": "it contradicts the compilers' use of these, so test_numerics.py tries whole divisions",
    r"ds_swizzle|ds_read_b\d+_tr|global_load_lds|v_accvgpr|v_cvt_off|v_trig_preop": "it is prose, or absent",
    r"s_(c?branch|[gs]etpc|swappc|[gs]etreg|endpgm|barrier|trap)": "only whole kernels try these",
    r"s_setvskip|s_set_gpr_idx": "they act on later instructions, so test_vector_modes.py tries them",
    r"[sv]_nop|s_(waitcnt|setprio|sleep|[id]cache)|buffer_(wbl2|inv)": "these do nothing here",
}
REACHED = [name for name in BUILDERS if not re.match("|".join(UNREACHED), name)]
ACROSS_LANES = [name for name in REACHED if re.search("lane|permute|v_swap", name)]
IN_MEMORY = [name for name in REACHED if not re.match("v_|s_(?!load)", name) and name not in ACROSS_LANES]
SCALAR = [name for name in REACHED if name.startswith("s_") and name not in IN_MEMORY]
LANEWISE = [name for name in REACHED if name.startswith("v_") and name not in ACROSS_LANES]
SEED = 0
TARGET = 12  # the first register of a result
SOURCES = (64, 96, 128)  # and of each source


def generator(name):
    return np.random.default_rng([SEED, zlib.crc32(name.encode())])


def names(first, count):
    """Gives the registers from one such as v4 or s8 on, or the halves of vcc or exec."""
    if first in ("vcc", "exec"):
        return [f"{first}_lo", f"{first}_hi"]
    return [f"{first[0]}{int(first[1:]) + i}" for i in range(count)]


def split(first, values, count=2):
    words = ([each >> 32 * i & 0xFFFF_FFFF for each in values] for i in range(count))
    shape = (-1, 64) if first[0] == "v" and first != "vcc" else -1
    return {
        name: np.array(each, np.uint32).reshape(shape)
        for name, each in zip(names(first, count), words, strict=True)
    }


def joined(waves, first, count=2):
    words = [read(waves, name).ravel().tolist() for name in names(first, count)]
    return [sum(word << 32 * i for i, word in enumerate(each)) for each in zip(*words, strict=True)]


def register(file, first, count):
    return f"{file}{first}" if count == 1 else f"{file}[{first}:{first + count - 1}]"


def bits(value, width=64):
    return Value("b", width, value)


def agree(name, field, got, wanted, architecture):
    """Says whether two results are the same, but for NaN payloads and the half that a result leaves."""
    dtype = field.float_type or narrow_functions(architecture).get(field.element.lower())
    if name == "v_pack_b32_f16" or "_mix" in name:
        dtype = np.float32 if name.endswith("f32") else np.float16
    size = 2 if field.width == 16 and not re.search("_mix|[bf]p?8_", name) else 4 * field.registers
    if re.match("[FB][PF][46]$", field.element):  # these have no NaN, and share their bytes
        return got == wanted
    a, b = (np.frombuffer(each.to_bytes(128, "little")[:size], dtype or np.uint8) for each in (got, wanted))
    same = a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")
    return (same | (np.isnan(a) & np.isnan(b))).all()
