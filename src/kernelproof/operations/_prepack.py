"""The operations `prepack_row` and `prepack_group64`, which quantize weights to FP8."""

from functools import partial
from typing import Any

import numpy as np

from kernelproof.fixtures._bank import Bank, Draw
from kernelproof.oracles._formats import BF16, get_format
from kernelproof.oracles._quantizers import GROUP, packed
from kernelproof.oracles._tape.packed import Packed

from . import _formula as kp
from ._amax_probes import FILLERS, UNDERFLOWING, RunFiller
from ._formula.reference import OutputSpec
from ._operation import Arguments, Numerics, Operands, Operation, Probe, Quantization, Reference, Rng

_MOST_RUNS = 8191  # a larger probe repeats, with this odd period


def _from_bank(group: int | None, bank: Bank, draw: Draw, shape: Any, numerics: Numerics) -> Operands:
    sample = bank.matrix(draw, shape.n, shape.k, group or 1)
    return Operands({"weight": sample.weight}, sample.provenance)


def _quantization(operands: Operands, reference: Reference, numerics: Numerics) -> Quantization:
    codes, scale = (output.value for output in reference.outputs)
    return Quantization(operands.arguments["weight"], Packed(codes, scale.reshape(len(codes), -1)))


def _probe(fill: RunFiller, group: int | None, shape: Any, numerics: Numerics, rng: Rng) -> Arguments:
    length = group or shape.k
    runs = min(shape.n * shape.k // length, _MOST_RUNS, max((1 << 22) // length, 4) - 1)
    return {"weight": np.resize(fill(runs, length, numerics.fmt, rng).astype(BF16), (shape.n, shape.k))}


def _operation(name: str, group: int | None) -> Operation:
    @kp.operation({"weight": kp.weights("n", "k")}, multiple_of={"k": group or 1}, variants=["reciprocal"])
    def prepack(weight: kp.Value, *, fmt: str, variant: str | None) -> tuple[kp.Value, kp.Value]:
        return packed(weight, group, get_format(fmt).max, approximate=bool(variant))

    probes = [
        Probe(
            kind,
            partial(_probe, fill, group),
            everywhere=kind == "zero-rows-ties-and-range",
            underflows=kind in UNDERFLOWING,
        )
        for kind, fill in FILLERS.items()
    ]
    return prepack._built_in(
        probes,
        [
            OutputSpec("codes", bitwise=True, enveloped=("reciprocal",)),
            OutputSpec("scale", ("row", "group") if group else ()),
        ],
        name=name,
        from_bank=partial(_from_bank, group),
        quantization=_quantization,
        faults=f"quantizers:{name}",
    )


OPERATIONS = (
    _operation("prepack_row", None),
    _operation("prepack_group64", GROUP),
)
