"""The contract that a torch reference and its operands make."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kernelproof._errors import InputError
from kernelproof._model.contract import Contract, ImplementationLimits, QuantizationLimits
from kernelproof._tracing.formula import TorchFormula
from kernelproof.operations._operation import Arguments, Numerics, Operands, Operation, Shape
from kernelproof.oracles._envelope import ACCUMULATORS
from kernelproof.oracles._formats import FORMATS
from kernelproof.oracles._tape.model import Tape

from .probes import Probes


class ExampleShape(Shape):
    """The shape of an example call, which has no named sizes."""

    largest: int  # the elements of the largest step

    @property
    def label(self) -> str:
        return ""

    def elements(self) -> int:
        return self.largest


@dataclass(eq=False)
class ExampleFormula(TorchFormula):
    """A torch reference that has one example call in place of shapes, and no kernels of its own."""

    example: Arguments = field(default_factory=dict)
    settings: set[str] = field(default_factory=set)
    harmless: tuple[str, ...] = ()
    scale_rules: tuple[str, ...] = ()

    def at(self, shape: Shape, numerics: Numerics) -> Tape:
        return self.trace(list(self.example.values()), numerics)

    def kernels(self, numerics: Numerics) -> list[tuple[Any, str, Callable[..., Any]]]:
        return []

    def inputs(self) -> str:
        return ""


def contract_for(
    name: str, reference: Callable[..., Any], example: Arguments, strict: bool = False
) -> Contract:
    """Makes the contract of a reference that takes the example's operands in order, or raises InputError."""
    formula = ExampleFormula(name, reference, list(example), strict, example=example)
    numerics = Numerics(FORMATS["e4m3"], None, ACCUMULATORS["float32"])
    tape = formula.trace(list(example.values()), numerics)
    if not tape.outputs:
        raise InputError(f"the reference {name} returns nothing, and writes to no argument")
    if any(step.dtype == FORMATS["e4m3fnuz"].dtype for step in tape.steps):
        numerics = replace(numerics, fmt=FORMATS["e4m3fnuz"])
    formula.in_place = tuple(list(example)[each] for each in tape.in_place)
    probes = Probes(example, tape)
    operation = Operation(
        name,
        ExampleShape,
        lambda *_: Operands(example),
        formula.expect,
        tuple(probes),
        in_place=formula.in_place,
        also_returns=len(tape.outputs) > len(tape.in_place),
        keeps_strides=True,
        sums=any(step.op in ("dot", "sum", "softmax") for step in tape.steps),
        formula=formula,
        for_behaviour=probes.ordinary(),
    )
    return Contract(
        name=name,
        source=name,
        lineage=(),
        stated={"sweep": False, "layouts": ["contiguous"]},  # which leaves the example's own strides alone
        digest="",
        summary="",
        kernels=(),
        operation=operation,
        numerics=numerics,
        cases=0,
        shapes=(ExampleShape(largest=max(int(np.prod(step.shape)) for step in tape.steps)),),
        probe_shapes=(),
        interpreter_shapes=(),
        large_shapes=(),
        refuses=(),
        deterministic=False,  # sums may be made by atomics
        out_may_be=None,
        implementation=ImplementationLimits(),
        quantization=QuantizationLimits(),
    )
