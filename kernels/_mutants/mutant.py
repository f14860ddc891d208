"""The entries of the catalogue, and the ways to make one from a sound kernel."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from kernelproof.kernels._mutants.needs import Needs, always
from kernelproof.kernels._registry import Kernel, Request

Kind = Literal["sound", "format", "scale", "precision", "indexing", "nonlinear", "state", "vacuous", "own"]
Step = Callable[..., Any]
Fault = tuple[Kind, str, Step]  # the words for it, and what takes the place of a formula's step
ZEROS = "gives zeros"


@dataclass(frozen=True)
class Mutant:
    """A changed kernel. It must fail, unless its kind is sound, as for a change that a contract allows."""

    kind: Kind
    name: str
    kernel: Kernel
    needs: Needs = always  # says whether it differs from a sound kernel at a shape
    by_value: bool = True  # its outputs depend on its operands' values alone, so that they can identify it


class Change:
    """A fault or a sound habit, given as the fields to replace in a record of steps."""

    def __init__(self, kind: Kind, name: str, needs: Needs = always, **steps: Any) -> None:
        self.kind, self.name, self.needs, self.steps = kind, name, needs, steps


def with_changes(base: Any, changes: Iterable[Change]) -> Iterator[Mutant]:
    """Yields the kernels that these changes make of a record of steps. The formula gives the plain one."""
    for change in changes:
        yield Mutant(change.kind, change.name, replace(base, **change.steps), change.needs)


@dataclass(frozen=True, kw_only=True)
class CatalogueRequest(Request):
    """What a contract asks of a kernel, with the keys that only the catalogue is told."""

    bits: int  # of the accumulator
    run: int | None
    out_may_be: str | None
    plain: Any  # the formula's sound kernel, from which `changing` makes others


def same(x: Any, *rest: Any) -> Any:
    """Gives its first input, as the step that changes nothing."""
    return x


def misreading(kernel: Kernel, position: int, change: Step) -> Kernel:
    """Gives a kernel that first changes the operand at this position."""
    return lambda *operands: kernel(*replacing(operands, position, change(operands[position])))


def replacing(operands: tuple[Any, ...], position: int, value: Any) -> tuple[Any, ...]:
    return (*operands[:position], value, *operands[position + 1 :])
