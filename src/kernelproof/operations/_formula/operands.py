"""How an operation declares its operands, and how a bank fills them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw, Sample
from kernelproof.oracles._formats import E2M1, F32, F64, Format
from kernelproof.oracles._tape.block_formats import to_bytes
from kernelproof.oracles._tape.dtypes import IN_BYTES, WIDE, dtype_named, narrow, widen
from kernelproof.oracles._tape.moves import spread
from kernelproof.oracles._tape.values import Block

from .._operation import Arguments, Operands, Rng
from . import integers

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Operand:
    """The declaration of one operand."""

    role: Literal["activations", "weights", "scales", "number", "size", "indices", "mask"]
    dims: tuple[str | int, ...] = ()
    dtype: str = "f32"
    of: str = ""  # the operand whose scales these are
    block: Block = ()
    ends: tuple[float, float] = (1.0, 1.0)  # the least and the largest value of a number
    below: tuple[str | int, ...] = ()  # indices stay below the product of these dimensions
    distinct: bool = False  # no index stands twice in a row
    skip: bool = False  # an index may be -1

    @property
    def is_integer(self) -> bool:
        return self.role in ("size", "indices", "mask")

    @property
    def is_coded(self) -> bool:
        return self.dtype in ("fp8", "fp4") and self.role != "scales"

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[each] if isinstance(each, str) else each for each in self.dims)


def activations(*dims: str | int, dtype: str = "bf16") -> Operand:
    """Declares tokens from the bank. A dimension is a name that the shapes give a size, or a fixed size."""
    return _tensor("activations", dims, dtype)


def weights(*dims: str | int, dtype: str = "bf16") -> Operand:
    """Declares a matrix from the bank, or with one dimension the weights of a norm."""
    return _tensor("weights", dims, dtype)


def scales(of: str, block: Block, dtype: str = "f32") -> Operand:
    """Declares a scale for each block of an FP8 or FP4 operand. A side of None spans and drops its axis."""
    if dtype not in (*WIDE, "fp8", "e8m0"):
        raise ValueError(f"the dtype of scales is one of {', '.join(WIDE)}, fp8 and e8m0, not {dtype!r}")
    if not all(each is None or (isinstance(each, int) and each > 0) for each in block):
        raise ValueError(f"the sides of a block are positive integers or None, not {block}")
    return Operand("scales", dtype=dtype, of=of, block=tuple(block))


def number(least: float, most: float) -> Operand:
    """Declares a Python float in this range, which is used as float32."""
    if not 2.0**-126 <= least <= most < 2.0**127:
        raise ValueError(f"the range of a number is positive and rising, not {least} to {most}")
    return Operand("number", ends=(float(least), float(most)))


def size(dim: str) -> Operand:
    """Declares a Python int with a dimension's size. The formula gets an array with no axis."""
    return Operand("size", dtype="int32", below=_checked("size", (dim,)))


def indices(
    *dims: str | int,
    below: str | int | tuple[str | int, ...],
    distinct: bool = False,
    skip: bool = False,
    dtype: str = "int32",
) -> Operand:
    """Declares integers from 0 to below a dimension, or a product of several. The formula gets an array.

    With `distinct`, none stands twice along the last axis. With `skip`, some are -1.
    """
    if dtype not in ("int32", "int64"):
        raise ValueError(f"the dtype of indices is int32 or int64, not {dtype!r}")
    limit = _checked("indices", below if isinstance(below, tuple) else (below,))
    return Operand("indices", _checked("indices", dims), dtype, below=limit, distinct=distinct, skip=skip)


def mask(*dims: str | int) -> Operand:
    """Declares booleans, which the formula gets as a NumPy array."""
    return Operand("mask", _checked("mask", dims), "bool")


def _tensor(role: Any, dims: tuple[str | int, ...], dtype: str) -> Operand:
    if dtype not in (*WIDE, "fp8", "fp4"):
        raise ValueError(f"dtype is one of {', '.join(WIDE)}, fp8 and fp4, not {dtype!r}")
    return Operand(role, _checked(role, dims), dtype)


def _checked(role: str, dims: tuple[str | int, ...]) -> tuple[str | int, ...]:
    if not dims or not all(each.isidentifier() if isinstance(each, str) else each > 0 for each in dims):
        raise ValueError(f"dimensions are names or positive integers, as in {role}('m', 'k'), not {dims}")
    return dims


@dataclass(frozen=True)
class BankOperands(Operands):
    """Operands from a bank, with what they were before they were quantized."""

    unquantized: Arguments = field(default_factory=dict)  # the same arguments, under scales of one


@dataclass(frozen=True)
class Signature:
    """The declarations of all operands, in the order in which a kernel takes them."""

    operands: Mapping[str, Operand]
    multiple_of: Sizes
    in_place: tuple[str, ...] = ()

    @property
    def tensors(self) -> dict[str, Operand]:
        return {name: each for name, each in self.operands.items() if each.dims and not each.is_integer}

    @property
    def integers(self) -> dict[str, Operand]:
        return {name: each for name, each in self.operands.items() if each.dims and each.is_integer}

    @property
    def dims(self) -> list[str]:
        every = (dim for each in self.operands.values() for dim in (*each.dims, *each.below))
        return list(dict.fromkeys(dim for dim in every if isinstance(dim, str)))

    @property
    def matrices(self) -> list[str]:
        return [name for name, each in self.operands.items() if each.role == "weights" and len(each.dims) > 1]

    @property
    def left_to_the_bank(self) -> tuple[str, ...]:
        """Gives the rows and columns of the first matrix, which a shape need not give."""
        dims = self.operands[self.matrices[0]].dims if self.matrices else ()
        names = tuple(each for each in dims if isinstance(each, str))
        bounding = {
            dim for each in self.integers.values() if each.distinct for dim in (*each.dims, *each.below)
        }
        return names if len(set(names) - bounding) == len(dims) == 2 else ()

    def scales_of(self, name: str) -> str | None:
        return next((key for key, each in self.operands.items() if each.of == name), None)

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        shapes = {name: each.shape(sizes) for name, each in self.operands.items()}
        for name, each in self.operands.items():
            if each.role == "scales":
                blocks = zip(shapes[each.of], each.block, strict=True)
                shapes[name] = tuple(-(-size // side) for size, side in blocks if side) or (1,)
        return shapes

    def typical_integers(self, sizes: Sizes) -> Arguments:
        """Gives the indices and masks for which the formula is traced where only a shape is known."""
        rng = np.random.default_rng(0)
        declared = self.operands.items()
        return {name: integers.draw(each, sizes, rng) for name, each in declared if each.is_integer}

    def arguments(self, real: Arguments, fmt: Format) -> Arguments:
        """Rounds float64 tensors and numbers to arguments, and quantizes any whose scales are not given."""
        real = dict(real)
        for name, each in self.operands.items():
            if each.role == "scales" and name not in real:
                largest = E2M1.max if self.operands[each.of].dtype == "fp4" else fmt.max
                real[name] = _amax_scales(real[each.of], each.block, largest, dtype_named(each.dtype, fmt))
                real[each.of] = real[each.of] / spread(real[name], real[each.of].shape, each.block)
        return {
            name: narrow(np.asarray(real[name], F64), dtype_named(each.dtype, fmt))
            if each.role != "number"
            else float(F32.type(real[name]))
            for name, each in self.operands.items()
        }

    def for_kernel(self, arguments: Arguments) -> Arguments:
        """Gives the arguments with FP4 and E8M0 as bytes, and sizes as Python's integers."""
        declared = self.operands.items()
        in_bytes = {name: to_bytes(arguments[name]) for name, each in declared if each.dtype in IN_BYTES}
        sizes = {name: int(arguments[name]) for name, each in declared if each.role == "size"}
        return arguments | in_bytes | sizes

    def from_bank(self, bank: Bank, draw: Draw, given: Sizes, fmt: Format) -> BankOperands:
        sample, sizes = self._sample(bank, draw, given)
        real: Arguments = {}
        rng = draw.rng(1)
        for name, each in self.operands.items():
            shape = each.shape(sizes)
            rows = math.prod(shape[:-1])
            if each.role == "number":
                real[name] = ordinary_number(each, rng)
            elif each.is_integer:
                real[name] = integers.draw(each, sizes, rng)
            elif each.role == "activations":
                tokens = sample.activations(rows, rng, shape[-1]).reshape(shape)
                real[name] = values.with_random_low_bits(
                    tokens, WIDE.get(each.dtype, tokens.dtype), rng
                ).astype(F64)
            elif name in self.matrices:
                other = replace(draw, seed=draw.seed + self.matrices.index(name))
                weight = sample.weight if other == draw else bank.matrix(other, rows, shape[-1]).weight
                real[name] = weight[:rows].reshape(shape).astype(F64)
            elif each.role == "weights":
                real[name] = np.roll(np.resize(sample.rms_weight(), shape), len(real)).astype(F64)
        arguments = self.arguments(real, fmt)
        unquantized = {name: real[name] for name, each in self.operands.items() if each.is_coded}
        unquantized |= {key: np.ones_like(arguments[key]) for key, each in self.operands.items() if each.of}
        return BankOperands(
            self.for_kernel(arguments), sample.provenance, sample.weight, unquantized=arguments | unquantized
        )

    def _sample(self, bank: Bank, draw: Draw, given: Sizes) -> tuple[Sample, Sizes]:
        if not self.matrices:
            sample = bank.matrix(draw, 1)  # this only chooses the layer
            norms = any(each.role == "weights" for each in self.operands.values())
            provenance = replace(
                sample.provenance,
                source="synthetic" if bank.synthetic else "native",
                weights=f"activations{' and norm weights' * norms} for {sample.input_of}",
            )
            return replace(sample, provenance=provenance), given
        if not self.left_to_the_bank:
            *rows, columns = self.operands[self.matrices[0]].shape(given)
            return bank.matrix(draw, math.prod(rows), columns), given
        n, k = self.left_to_the_bank
        sample = bank.matrix(draw, given.get(n), given.get(k), self.multiple_of.get(k, 1))
        height, step = len(sample.weight), self.multiple_of.get(n, 1)
        if height % step:
            sample = bank.matrix(draw, max(height - height % step, step), sample.weight.shape[1])
        return sample, {**given, n: len(sample.weight), k: sample.weight.shape[1]}


def ordinary_number(operand: Operand, rng: Rng) -> float:
    """Draws a number of two digits, as people choose them. Its quotients often lie beside a tie."""
    least, most = operand.ends
    return min(max(float(f"{least * (most / least) ** rng.random():.1e}"), least), most)


def _amax_scales(x: np.ndarray, block: Block, largest: float, dtype: np.dtype) -> np.ndarray:
    amax = np.abs(x)
    for axis, side in enumerate(block):
        amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], side or x.shape[axis]), axis)
    amax = amax.reshape([size for size, side in zip(amax.shape, block, strict=True) if side] or [1])
    limits = ml_dtypes.finfo(dtype)
    scale = np.where(amax > 0, amax / largest, 1.0).clip(float(limits.smallest_subnormal), float(limits.max))
    return widen(narrow(scale, dtype))
