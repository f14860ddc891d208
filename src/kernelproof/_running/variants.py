"""The faulty and sound kernels of a contract. Importing this imports torch."""

from dataclasses import replace
from functools import partial

from kernelproof._model.contract import Contract
from kernelproof.kernels._mutants import catalogue, formula
from kernelproof.kernels._mutants.variant import Variant, fp8_dtype

from .selection import request_of


def variants_of(contract: Contract, device: str) -> list[Variant]:
    request, defined, numerics = request_of(contract), contract.operation.formula, contract.numerics
    if defined is None:
        return catalogue(replace(request, out_may_be=contract.out_may_be), device)
    request = replace(request, bits=numerics.accumulator.bits, run=numerics.accumulator.run)
    request = replace(request, out_may_be=contract.out_may_be)
    tapes = [defined.at(shape, numerics) for shape in contract.shapes]
    derived = formula.variants(partial(defined.trace, numerics=numerics), tapes, fp8_dtype(request))
    added = [Variant(*each) for each in defined.kernels(numerics)]
    found = catalogue(request, device, [*derived, *added], len(tapes[0].outputs), contract.operation.faults)
    return [
        replace(each, needs=lambda shape: False) if each.name in defined.harmless else each for each in found
    ]
