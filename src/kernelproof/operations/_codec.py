"""The operations `e4m3_encode` and `e4m3_decode`."""

from functools import partial
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from kernelproof import oracles
from kernelproof.fixtures import _values as values
from kernelproof.fixtures._bank import Bank, Draw, Provenance
from kernelproof.oracles._formats import F64

from . import _formula as kp
from ._formula.definition import placeholder
from ._formula.reference import OutputSpec
from ._operation import Arguments, Numerics, Operands, Probe, Rng, Shape


class DecodeShape(Shape):
    """The size of a tensor. Without `size`, a bank case takes that of its matrix."""

    size: Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1, max_length=6)] | None = None

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(self.size or (257, 259))

    @property
    def rank(self) -> int:
        return len(self.dims)

    def complete(self) -> "DecodeShape":
        return self.model_copy(update={"size": list(self.dims)})

    def elements(self) -> int:
        return int(np.prod(self.dims, dtype=object))


class EncodeShape(DecodeShape):
    """The size and dtype of a tensor of floats."""

    dtype: Literal["f32", "bf16", "f16"]


def _weights(bank: Bank, draw: Draw, shape: DecodeShape, numerics: Numerics) -> tuple[np.ndarray, Provenance]:
    """Gives real weights, stretched so that the largest few saturate."""
    n, k = (shape.elements() // shape.dims[-1], shape.dims[-1]) if shape.size else (None, None)
    sample = bank.matrix(draw, n, k)
    weight = sample.weight.astype(F64).reshape(shape.size or sample.weight.shape)
    return weight * (1.25 * numerics.fmt.max / (np.abs(weight).max() or 1.0)), sample.provenance


def _floats_from_bank(bank: Bank, draw: Draw, shape: EncodeShape, numerics: Numerics) -> Operands:
    weight, provenance = _weights(bank, draw, shape, numerics)
    return Operands(
        {"x": values.with_random_low_bits(weight, values.DTYPES[shape.dtype], draw.rng(1))}, provenance
    )


def _codes_from_bank(bank: Bank, draw: Draw, shape: DecodeShape, numerics: Numerics) -> Operands:
    weight, provenance = _weights(bank, draw, shape, numerics)
    return Operands({"codes": oracles.encode(weight, numerics.fmt.name).view(numerics.fmt.dtype)}, provenance)


def _floats_placeholders(shape: EncodeShape, numerics: Numerics) -> Arguments:
    return {"x": placeholder(shape.dims, values.DTYPES[shape.dtype])}


def _codes_placeholders(shape: DecodeShape, numerics: Numerics) -> Arguments:
    return {"codes": placeholder(shape.dims, numerics.fmt.dtype)}


def _floats(kind: str, shape: EncodeShape, numerics: Numerics, rng: Rng) -> Arguments:
    dtype = values.DTYPES[shape.dtype]
    return {"x": values.fill(values.pool(kind, numerics.fmt, dtype, 1.0, rng), shape.dims, rng)}


def _every_code(shape: DecodeShape, numerics: Numerics, rng: Rng) -> Arguments:
    return {"codes": values.fill(np.arange(256, dtype=np.uint8), shape.dims, rng).view(numerics.fmt.dtype)}


def _special_codes(shape: DecodeShape, numerics: Numerics, rng: Rng) -> Arguments:
    """Repeats zeros, NaNs and the least and largest codes. They are so few that a short tail has each."""
    codes = np.resize(np.array([0x80, 0xFF, 0x7F, 0x81, 0xFE, 0x00, 0x07], np.uint8), shape.elements())[::-1]
    return {"codes": codes.reshape(shape.dims).copy().view(numerics.fmt.dtype)}


@kp.operation({"x": kp.activations("size")})
def e4m3_encode(x: kp.Value) -> kp.Value:
    return kp.fp8(x)


@kp.operation({"codes": kp.activations("size", dtype="fp8")})
def e4m3_decode(codes: kp.Value) -> kp.Value:
    return kp.f32(codes)


OPERATIONS = (
    e4m3_encode._built_in(
        [
            Probe(kind, partial(_floats, kind), everywhere=kind == "specials-and-more")
            for kind in ("ties", "every-pattern", "specials-and-more")
        ],
        [OutputSpec("codes", bitwise=True)],
        _floats_placeholders,
        ieee=True,
        shape=EncodeShape,
        from_bank=_floats_from_bank,
        faults="codec:encoders",
        zeroable={"x": (0, -1)},
    ),
    e4m3_decode._built_in(
        [Probe("every-code", _every_code), Probe("special-codes", _special_codes, everywhere=True)],
        [OutputSpec("result", bitwise=True)],
        _codes_placeholders,
        ieee=True,
        shape=DecodeShape,
        from_bank=_codes_from_bank,
        faults="codec:decoders",
        zeroable={"codes": (0, -1)},
    ),
)
