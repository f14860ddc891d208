"""Which cases a kernel gets. On a CPU, built-in kernels get fewer of a contract that nobody named."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.result import Result
from kernelproof._schema.load import load_contract
from kernelproof.kernels._registry import BUILTINS

_MOST_FOR_EVERY_PROBE = 1 << 18  # elements


@dataclass(frozen=True)
class Scope:
    # Takes a case, and whether an earlier one was too large to emulate.
    includes: Callable[[Case, bool], bool]
    notice: str | None = None  # says what is left out
    is_sample: bool = False  # its cases are too few to show that a known failure is mended


EVERY_CASE = Scope(lambda case, too_large: too_large or not case.stand_in)


def scope_of(contract: Contract, result: Result) -> Scope:
    """Gives the scope of the result's kernel, on the device where it has been loaded."""
    if not (contract.unasked and result.environment and result.environment.device == "cpu"):
        return EVERY_CASE
    kernel, builtin = result.kernel, BUILTINS[result.kernel]
    if contract.operation.name in builtin.slow_to_emulate:
        notice = (
            f"With no GPU, slow kernels of {kernel} run a few cases at one shape. Name a contract for more."
        )
        return Scope(lambda case, _: _is_among_few(contract, case), notice, is_sample=True)
    if contract.interpreter_shapes and _repeats_shapes(*contract.lineage[:2]):
        notice = "On a CPU, built-in kernels run a variant of a contract at a few small shapes."
        return Scope(lambda case, _: case.stand_in, f"{notice} Name it for all of them.")
    if builtin.compiles_each_size:
        notice = (
            f"With no GPU, {kernel} gets only the likeliest sizes of the sweep. Name a contract for more."
        )
        return Scope(
            lambda case, large: case.sweep.foremost if case.sweep else EVERY_CASE.includes(case, large),
            notice,
        )
    return EVERY_CASE


def _is_among_few(contract: Contract, case: Case) -> bool:
    """Says whether a case is a bank case or probe of one small shape, or a large one's first bank case."""
    shape = (contract.interpreter_shapes or contract.shapes)[0]
    if shape.complete().elements() > _MOST_FOR_EVERY_PROBE:
        return (case.shape, case.kind, case.entry) == (shape, "bank", 0)
    return case.shape == shape and case.kind in ("bank", "probe")


@cache
def _repeats_shapes(name: str, parent: str | None = None) -> bool:
    return parent is not None and load_contract(name).shapes == load_contract(parent).shapes
