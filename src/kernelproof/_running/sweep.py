"""The sweep: one probe at sizes around the edges of tiles, along each dimension that a contract lets vary."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import ValidationError

from kernelproof._errors import InputError
from kernelproof._execution.messages import Outcome
from kernelproof._results.model import CaseResult
from kernelproof._schema.contract import Contract
from kernelproof.operations._operation import Shape
from kernelproof.operations._sweep import Dimension, Sizes, dimensions

_SCOUT = 149  # past the usual single tile, and far from the edge of any
_MOST_ELEMENTS = 1 << 25  # unless the contract has a larger shape


@dataclass(frozen=True)
class Sweep:
    """A case's place in the sweep.

    A kernel must take a `required` size, and may refuse any other. Where a contract's sizes are all aligned,
    or it has one batch size, a kernel may be made for those alone. A `scout` finds that out, and the
    `scouted` sizes run only on a kernel that is right at it.
    """

    dimension: str
    role: Literal["required", "optional", "scout", "scouted"]

    @property
    def is_tentative(self) -> bool:
        """Whether a kernel that is wrong at this size may still pass."""
        return self.role in ("scout", "scouted")


# Finding a case by its id plans all of them, and a campaign does so for each.
_PLANNED: dict[tuple[object, ...], list[tuple[Shape, Sweep]]] = {}


def swept_shapes(contract: Contract) -> list[tuple[Shape, Sweep]]:
    key = contract.digest, contract.operation.shape, repr((contract.shapes, contract.probe_shapes))
    if key not in _PLANNED:
        _PLANNED[key] = list(_plan(contract))
    return _PLANNED[key]


def excuse(sweep: Sweep, result: CaseResult, outcome: Outcome) -> None:
    """Turns a failure into a skip where the kernel only showed that it is not made for an undeclared size."""
    if sweep.role == "required" or not result.findings:
        return
    if sweep.role == "scout":
        result.reason = f"it is made for no other kind of `{sweep.dimension}` than the contract's shapes have"
    elif outcome.status in ("refused", "raised") and not (
        outcome.runs or outcome.violations or outcome.spoiled
    ):
        result.reason = f"it refuses some sizes of `{sweep.dimension}` that the contract does not declare"
    else:
        result.notes.append(
            "The contract's shapes do not list this size. If the kernel is not meant for it, make it refuse, "
            f"or give the contract `sweep = {{ {sweep.dimension} = LARGEST }}`."
        )
        return
    result.notes.append(outcome.message or result.findings[0].message)
    result.verdict, result.waived, result.findings, result.wrong = "skipped", True, [], None


def _plan(contract: Contract) -> Iterator[tuple[Shape, Sweep]]:
    if contract.sweep is False:
        return
    declared = [shape.complete() for shape in (*contract.shapes, *contract.probe_shapes)]
    seen, most = {shape.label for shape in declared}, max(_MOST_ELEMENTS, *(s.elements() for s in declared))
    for dimension in dimensions(contract.shapes[0], contract.shapes, contract.probe_shapes):
        for sweep, sizes in _stages(contract, dimension):
            for shape in dimension.shapes(sizes) if sizes.edges else ():
                if shape.label not in seen and shape.elements() <= most and _is_valid(contract, shape):
                    seen.add(shape.label)
                    yield shape, sweep


def _stages(contract: Contract, dimension: Dimension) -> Iterator[tuple[Sweep, Sizes]]:
    name, limits = dimension.name, contract.sweep if isinstance(contract.sweep, dict) else {}
    most, grid = limits.get(name, math.inf), math.gcd(*dimension.declared)
    varies = len(dimension.declared) > 1 or name in limits
    if not (varies or (dimension.counts_tokens and grid > 1)):
        return
    if varies:
        role: Literal["required", "optional"] = "required" if contract.sweep is True else "optional"
        yield Sweep(name, role), Sizes.in_steps(grid, lambda size: size <= most)
    for step in (each for each in range(1, grid + (not varies)) if grid % each == 0):
        finer = Sizes.in_steps(step, lambda size: size <= most and not (varies and size % grid == 0))
        scout = -(-int(min(_SCOUT, most // 2)) // step) * step
        while scout % grid == 0 and step < grid:
            scout += step
        scouts = dimension.shapes(Sizes((scout,))) if 0 < scout <= most else []
        if scouts and all(_is_valid(contract, shape) for shape in scouts):
            yield Sweep(name, "scout"), Sizes((scout,))
            yield Sweep(name, "scouted"), finer
            return


def _is_valid(contract: Contract, shape: Shape) -> bool:
    """Whether the operation is defined at this shape. A formula may need an unstated multiple."""
    try:
        contract.operation.shape.model_validate(shape.model_dump(exclude_none=True))
        if formula := contract.operation.formula:
            formula.at(shape, contract.numerics)
    except (ValidationError, InputError):
        return False
    return True
