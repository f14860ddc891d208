"""The operands of each instruction, from AMD's tables in tinygrad's wheel, and edge values for them."""

import re
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
from tinygrad.runtime.autogen.amd.cdna.operands import OPERANDS

_FLOATS = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}


class Field(NamedTuple):
    element: str  # such as F16 or U32, or M64 for a lane mask
    width: int  # of the whole operand
    is_scalar: bool

    @property
    def float_type(self):
        return _FLOATS.get(self.element)

    @property
    def registers(self):
        return -(-self.width // 32)


def _field(format_, width, kind):
    element = format_.name.rpartition("_")[2] if format_ else "B32"
    return Field(element, width, kind.name.startswith(("OPR_SREG", "OPR_SDST", "OPR_SSRC")))


# Of an instruction's encodings, the one with the most operands wins.
FIELDS = {
    re.sub(r"_e(32|64)$", "", opcode.name.lower()): {name: _field(*each) for name, each in fields.items()}
    for opcode, fields in sorted(OPERANDS.items(), key=lambda item: (len(item[1]), "vsrc1" not in item[1]))
}
FIELDS |= {name.replace("v_mad_mix", "v_fma_mix"): fields for name, fields in FIELDS.items()}


def draw(field, count, rng):
    """Gives the bits of `count` operands. Half of their elements are edge values, and the rest are random."""
    total = 32 * field.registers
    width = int(digits) if (digits := re.sub(r"\D", "", field.element)) in ("16", "32", "64") else 32
    size = count * total // width
    bits = rng.integers(0, 1 << width, size, np.uint64)
    if field.float_type:
        usual = rng.standard_normal(size) * 2.0 ** rng.integers(-10, 11, size)
        usual = usual.astype(field.float_type).view(f"u{width // 8}")
    else:
        usual = bits >> rng.integers(0, width, size, np.uint64)
    choices = [rng.choice(_edges(field.float_type, width), size) for _ in range(2)] + [bits, usual]
    data = np.choose(rng.integers(0, 4, size), choices).astype(f"u{width // 8}").reshape(count, -1)
    return [int.from_bytes(row.tobytes(), "little") for row in data]


@cache
def _edges(dtype, width):
    if dtype is None:
        powers = [1 << n for n in (0, 1, 3, 4, 5, 6, 7, 8, 15, 16, 23, 24, 31, 32, 63) if n < width]
        values = [sign * power + step for power in powers for sign in (1, -1) for step in (-1, 0, 1)]
        return np.array(
            [each % (1 << width) for each in [*values, 0x8_0004, 0x20_0000, 0x1F_0001]], np.uint64
        )
    info = ml_dtypes.finfo(dtype)
    limits = [info.smallest_subnormal, info.smallest_normal, info.max, np.inf, np.nan]
    ties = [0.5, 1.5, 2.5, 1 + 2**-4, 1 + 2**-8, 1 + 2**-11, 2**-10, 2**-25, 248, 464, 61440, 65520]
    with np.errstate(over="ignore"):
        sizes = np.array([0, 0, 0, 1, 2**15, 2**31, 2**32, *ties, *map(float, limits)]).astype(dtype)
    bits = sizes.view(f"u{width // 8}").astype(np.uint64)
    bits = np.concatenate([bits, bits, bits + np.uint64(1), bits[bits > 0] - np.uint64(1)])
    return np.concatenate([bits, bits | np.uint64(1 << width - 1)])
