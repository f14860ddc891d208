"""Matrix instructions, and the dot products that share their adder."""

import re
from dataclasses import astuple
from functools import cached_property, partial

import ml_dtypes
import numpy as np

from ..syntax import Instruction, Operand
from ..waves import LANES, Waves, in_every_lane
from . import modes
from .adders import BLOCK, Adder, ScaledAdder
from .formats import code_width, halves, narrow_format, unpacked, values_of
from .fused import add_in_turn, add_product, fma64
from .operands import F16, F32, F64, I32, I64, U32, Read, plain, stacked, word
from .table import Step, define, instruction
from .vector import Lanewise

_FP8_PAIRS = [f"{a}_{b}" for a in ("fp8", "bf8") for b in ("fp8", "bf8")]
_HALF_SHAPES = ["32x32x8", "16x16x16", "32x32x16", "16x16x32", "32x32x4_2b", "16x16x4_4b", "4x4x4_16b"]
_NAMES = [
    *(f"f32_{shape}_f32" for shape in ("32x32x2", "16x16x4", "32x32x1_2b", "16x16x1_4b", "4x4x1_16b")),
    *(f"f32_{shape}_xf32" for shape in ("32x32x4", "16x16x8")),
    *(f"f32_{shape}_{name}" for shape in _HALF_SHAPES for name in ("f16", "bf16")),
    *(f"f32_{shape}_{pair}" for shape in ("32x32x16", "16x16x32") for pair in _FP8_PAIRS),
    *(f"{scale}f32_{shape}_f8f6f4" for shape in ("32x32x64", "16x16x128") for scale in ("", "scale_")),
    *(f"i32_{shape}_i8" for shape in (*_HALF_SHAPES[2:], "32x32x32", "16x16x64")),
    "f64_16x16x4_f64",
]
_HALF_ADDERS = {"xf32": Adder(4), "f16": Adder(8), "bf16": Adder(8)}
_FP8_ADDERS = {
    "gfx942": Adder(16, groups=2, interleaves=True, drops_small=True),
    "gfx950": Adder(16, bits=13, groups=2, drops_small=True),
}
_BLOCK_ADDER = Adder(BLOCK, bits=13, groups=4, drops_small=True)  # where neither factor is FP8
_DOT2_ADDER = Adder(2)
_LEAST_NORMAL = {"xf32": 2.0**-126, "bf16": 2.0**-126, "f16": 2.0**-14}
_NARROW_FORMATS = ("fp8", "bf8", "fp6", "bf6", "fp4")  # by their codes in the f8f6f4 forms
_SCALES = values_of(np.dtype(ml_dtypes.float8_e8m0fnu))
_FMAS_AT_ONCE = 1 << 15  # so that the work stays in the cache


def _scale(read: Read, byte: int, waves: Waves) -> np.ndarray:
    return in_every_lane(_SCALES.take(read(waves) >> 8 * byte & 0xFF))


class _Mfma:
    """The step of an MFMA, which computes D = A·B + C for each block of a wave.

    A lane holds a run along K of one row of A and one column of B. Of C and D it holds one column, four rows
    at a time.
    """

    def __init__(self, instruction: Instruction) -> None:
        parts = re.fullmatch(
            r"v_mfma_(?:scale_)?(\w32|f64)_(\d+)x\d+x(\d+)_(?:(\d+)b_)?(\w+)", instruction.name
        )
        assert parts
        self._instruction, self._result = instruction, {"f32": F32, "i32": I32, "f64": F64}[parts[1]]
        self._size, self._depth, self._blocks = int(parts[2]), int(parts[3]), int(parts[4] or 1)
        self._target, self._a, self._b, self._c, *scales = map(plain, instruction.operands)
        self._is_wide = parts[5] == "f8f6f4"
        self._formats = self._take_formats() if self._is_wide else (parts[5].split("_") * 2)[:2]
        self._scales = self._take_scales(scales)
        self._blocks_of_a = self._take_broadcast() if "cbsz" in instruction.modifiers else np.s_[:]

    def __call__(self, waves: Waves) -> None:
        a, b = (self._factor(waves, *each) for each in zip((self._a, self._b), self._formats, strict=True))
        if self._scales:
            a, b = (self._with_scales(x, read(waves)) for x, read in zip((a, b), self._scales, strict=True))
        result = self._multiply_add(waves, a[:, :, self._blocks_of_a], b, self._accumulator(waves))
        waves.vectors.update(enumerate(self._to_registers(result), start=self._target.value))

    def _take_formats(self) -> list[str]:
        codes = [self._instruction.take(name, 0) for name in ("cbsz", "blgp")]
        if max(codes) >= len(_NARROW_FORMATS):
            raise self._instruction.unsupported("this format")
        return [_NARROW_FORMATS[code] for code in codes]

    def _take_scales(self, operands: list[Operand]) -> list[Read]:
        """Gives the readers of the scales. Each is the byte that op_sel and op_sel_hi pick."""
        if any(each.kind not in ("vector", "scalar") for each in operands):
            raise self._instruction.unsupported("a constant as a block scale")
        picks = [self._instruction.take(name, [0, 0, 0]) for name in ("op_sel", "op_sel_hi") if operands]
        return [partial(_scale, word(each), picks[0][i] + 2 * picks[1][i]) for i, each in enumerate(operands)]

    def _take_broadcast(self) -> np.ndarray:
        """Gives the block whose A each block takes. In a run of 2^cbsz, that is block `abid`."""
        run, chosen = 1 << self._instruction.take("cbsz"), self._instruction.take("abid", 0)
        if not chosen < run <= self._blocks:
            raise self._instruction.unsupported("this broadcast")
        return np.arange(self._blocks) // run * run + chosen

    def _factor(self, waves: Waves, operand: Operand, name: str) -> np.ndarray:
        """Gives [workgroup, wave, block, row, k]. The wide FP8 forms lay out each half of K apart."""
        registers = [waves.vectors[operand.value + index] for index in range(operand.count)]
        bits = stacked(registers, (*np.broadcast(*registers).shape[:2], LANES))
        runs, parts = LANES // (self._size * self._blocks), 2 if self._is_wide and "8" in name else 1
        bits = bits.reshape(*bits.shape[:2], runs, self._blocks, self._size, parts, -1)
        bits = np.ascontiguousarray(bits.transpose(0, 1, 3, 4, 5, 2, 6))
        bits = bits.reshape(*bits.shape[:4], -1)
        if name in _NARROW_FORMATS:
            dtype = narrow_format(self._instruction.architecture, name)
            return values_of(dtype).take(unpacked(bits, code_width(dtype)), mode="wrap")
        if name == "bf16":
            return (bits.view("u2").astype(U32) << 16).view(F32)
        if name in ("f16", "i8"):
            return bits.view(F16).astype(F32) if name == "f16" else bits.view("i1").astype(F64)
        return (bits & 0xFFFF_E000 if name == "xf32" else bits).view(self._result)

    def _with_scales(self, factor: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """Appends each row's scales to it. A lane has that of one block of K. Padding stays all zeros."""
        scales = lanes.reshape(*lanes.shape[:2], 1, -1, self._size).swapaxes(3, 4)
        scales = scales * factor.reshape(*factor.shape[:4], -1, BLOCK).any(axis=5)
        return np.concatenate([np.broadcast_to(factor, (*scales.shape[:4], self._depth)), scales], axis=4)

    def _accumulator(self, waves: Waves) -> np.ndarray:
        """Gives [workgroup, wave, block, row, column]."""
        size, count, (groups, group_waves, _) = self._size, self._target.count, waves.shape
        if self._c.kind != "vector":
            constant = stacked(
                [word(self._c, i, self._result)(waves) for i in range(self._result.itemsize // 4)]
            )
            return np.full(
                (groups, group_waves, self._blocks, size, size), constant.view(self._result).ravel()[0]
            )
        registers = [waves.vectors[self._c.value + index] for index in range(count)]
        if self._result == F64:
            return (
                stacked(registers, waves.shape)
                .view(F64)
                .swapaxes(2, 3)
                .reshape(groups, group_waves, 1, size, size)
            )
        tiles = np.empty((groups, group_waves, count // 4, LANES // size, 4, size), U32)
        for index, each in enumerate(registers):
            lanes = each.reshape(*each.shape[:2], -1, size) if each.shape[2] > 1 else each[..., None]
            tiles[:, :, index // 4, :, index % 4] = lanes
        return tiles.view(self._result).reshape(groups, group_waves, self._blocks, size, size)

    def _to_registers(self, result: np.ndarray) -> np.ndarray:
        groups, group_waves = result.shape[:2]
        if self._result == F64:
            pairs = result.reshape(groups, group_waves, 4, LANES, 1).view(U32)
            return pairs.transpose(2, 4, 0, 1, 3).reshape(-1, groups, group_waves, LANES)
        tiles = result.view(U32).reshape(groups, group_waves, -1, LANES // self._size, 4, self._size)
        return tiles.transpose(2, 4, 0, 1, 3, 5).reshape(-1, groups, group_waves, LANES)

    def _multiply_add(self, waves: Waves, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        name, saturates = self._formats[0], bool(waves.mode & modes.SATURATE)
        if name in ("f32", "f64"):
            return self._chain(waves, a, b, c)
        if name == "i8":
            exact = (a @ b.swapaxes(3, 4)).astype(I64) + c
            if saturates and np.abs(exact).max() >= 1 << 31:
                raise self._instruction.unsupported("an overflow under MODE's FP16_OVFL")
            return exact.astype(I32)
        adder, size, least = self._adder, self._size, (self._least_normal(0), self._least_normal(1))
        depth = a.shape[4]
        a, b = (np.broadcast_to(x, (*c.shape[:4], depth)).reshape(-1, size, depth).T for x in (a, b))
        sums = np.ascontiguousarray(c.reshape(-1, size, size).transpose(1, 2, 0))
        return adder.multiply_add(a, b, sums, least, saturates).transpose(2, 0, 1).reshape(c.shape)

    def _chain(self, waves: Waves, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        """Gives a·b + c as a chain of FMAs. Those on float32 flush subnormals as MODE says."""
        if self._result == F32:
            a, b, c = (modes.float_input(waves, each, F32) for each in (a, b, c))
        # Where a tile is smaller than its workgroup, the waves all do the same.
        shared = all(x.shape[1] == 1 or (x.view(U32)[:, 1:] == x.view(U32)[:, :1]).all() for x in (a, b, c))
        a, b, sums = (x[:, :1] if shared else x for x in (a, b, c))
        count = max(_FMAS_AT_ONCE // (sums[0].size * self._depth), 1)
        for some in (np.s_[first : first + count] for first in range(0, len(c), count)):
            x, y = ((x[some] if len(x) > 1 else x).transpose(4, 0, 1, 2, 3).astype(F64, "C") for x in (a, b))
            c[some] = self._fmas(waves, x[..., :, None], y[..., None, :], sums[some])
        may_saturate = waves.mode & modes.SATURATE and self._instruction.architecture != "gfx950"
        if may_saturate and not np.isfinite(c).all():
            raise self._instruction.unsupported("an infinity or a NaN under MODE's FP16_OVFL")
        return c

    def _fmas(self, waves: Waves, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        if self._result == F32 and modes.keeps_subnormals(waves, F32):
            return add_in_turn(a * b, c)
        for x, y in zip(a, b, strict=True):
            c = fma64(x, y, c) if self._result == F64 else modes.flushed(add_product(x * y, c))
        return c

    @cached_property
    def _adder(self) -> Adder:
        if self._formats[0] in _HALF_ADDERS:
            return _HALF_ADDERS[self._formats[0]]
        has_fp8 = any("8" in name for name in self._formats)
        adder = _FP8_ADDERS[self._instruction.architecture] if has_fp8 else _BLOCK_ADDER
        return ScaledAdder(*astuple(adder)) if self._scales else adder

    def _least_normal(self, index: int) -> float:
        name = self._formats[index]
        if name in _LEAST_NORMAL:
            return _LEAST_NORMAL[name]
        return float(ml_dtypes.finfo(narrow_format(self._instruction.architecture, name)).smallest_normal)


for _name in _NAMES:
    define(f"v_mfma_{_name}", _Mfma)


@instruction("v_dot2_f32_f16", "v_dot2c_f32_f16", "v_dot2_f32_bf16", "v_dot2c_f32_bf16")
def _dot2(instruction: Instruction) -> Step:
    """Sums two products on the matrix adder in any mode, as an MI350X does. On gfx942 that is a guess."""
    target, *operands = instruction.operands
    name, is_guess = instruction.name.rpartition("_")[2], instruction.architecture != "gfx950"
    if any(each.kind == "float" for each in operands[:2]):
        raise instruction.unsupported("a float constant as a pair")
    lanewise = Lanewise(instruction)
    reads = lanewise.sources([*map(plain, operands), target][:3], [U32] * 3)
    write = lanewise.result(target, U32)

    def step(waves: Waves) -> None:
        first, second, c = (read(waves) for read in reads)
        a, b = (np.array(halves(name, each)) for each in (first, second))
        if is_guess and waves.batch.rounding.takes_other(instruction.name):
            after = ((a.astype(F64) * b).sum(axis=0) + c.view(F32)).astype(F32)
        else:
            after = _DOT2_ADDER.dot(a, b, c.view(F32), _LEAST_NORMAL[name])
        write(waves, after.view(U32))

    return step
