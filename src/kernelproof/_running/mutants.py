"""The faulty and sound kernels of a contract. Importing this imports torch."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from kernelproof._execution.buffers import numpy_dtype, to_numpy
from kernelproof._model.contract import Contract
from kernelproof.kernels._mutants import catalogue, formula
from kernelproof.kernels._mutants.mutant import CatalogueRequest, Mutant
from kernelproof.operations._formula.definition import placeholder
from kernelproof.oracles._tape.model import Tape

from .selection import request_of


def mutants_of(contract: Contract, device: str) -> list[Mutant]:
    defined, numerics = contract.operation.formula, contract.numerics
    tapes = [defined.at(shape, numerics) for shape in contract.shapes]

    def trace(*operands: Any, rule: str | None = numerics.scale_rule) -> Tape:
        outlines = [_outline(x) if torch.is_tensor(x) else x for x in operands]
        return defined.trace(outlines, replace(numerics, scale_rule=rule))

    derived = list(formula.mutants(trace, tapes))
    for rule in () if numerics.scale_rule else defined.scale_rules[1:]:
        kernel = replace(derived[0].kernel, trace=partial(trace, rule=rule))  # type: ignore[type-var]
        derived.append(Mutant("sound", f"follows the scale rule {rule}", kernel))
    asked, sums = vars(request_of(contract)), numerics.accumulator
    request = CatalogueRequest(
        **asked, bits=sums.bits, run=sums.run, out_may_be=contract.out_may_be, plain=derived[0].kernel
    )
    added = [Mutant(*each) for each in defined.kernels(numerics)]
    found = catalogue(request, device, [*derived, *added], tapes[0], contract.operation.faults)
    harmless = set(defined.harmless)
    return [
        replace(each, needs=lambda shape: False)
        if harmless & {each.name, f"{numerics.variant}: {each.name}"}
        else each
        for each in found
    ]


def _outline(tensor: torch.Tensor) -> np.ndarray:
    """Gives a tensor as a tape needs it: integers with their contents, and floats with none."""
    if tensor.is_floating_point():
        return placeholder(tuple(tensor.shape), numpy_dtype(tensor.dtype))
    return to_numpy(tensor)
