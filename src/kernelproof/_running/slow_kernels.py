"""The few cases that a slow built-in kernel gets where there is no GPU and nobody named the contract."""

from collections.abc import Callable

from kernelproof._results.model import Result
from kernelproof._schema.contract import Contract
from kernelproof.kernels._registry import BUILTINS

from .cases import Case

_MOST_FOR_EVERY_PROBE = 1 << 18  # elements


def few_cases(contract: Contract, result: Result) -> Callable[[Case], bool] | None:
    """Gives a test of whether a case is among them, or None if the kernel is to have its usual cases.

    They are the bank cases and probes of one small shape, or a single bank case if even that shape is large.
    """
    slow = BUILTINS[result.kernel].slow_to_emulate if result.kernel in BUILTINS else ()
    if not (_is_unasked_on_cpu(contract, result) and contract.operation.name in slow):
        return None
    shape = (contract.interpreter_shapes or contract.shapes)[0]
    if shape.complete().elements() > _MOST_FOR_EVERY_PROBE:
        return lambda case: (case.shape, case.kind, case.entry) == (shape, "bank", 0)
    return lambda case: case.shape == shape and case.kind in ("bank", "probe")


def sweeps_in_full(contract: Contract, result: Result) -> bool:
    """Our Triton kernels get only the sweep's likeliest sizes, since the others cost many compilations."""
    return result.kernel != "triton" or not _is_unasked_on_cpu(contract, result)


def _is_unasked_on_cpu(contract: Contract, result: Result) -> bool:
    return contract.unasked and result.environment is not None and result.environment.device == "cpu"
