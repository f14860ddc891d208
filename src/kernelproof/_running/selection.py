"""Which kernels run on which contracts, and what the results mean for the exit status."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelproof._errors import InputError
from kernelproof._execution.names import check_name
from kernelproof._results.model import Result
from kernelproof._schema.contract import Contract
from kernelproof._schema.load import builtin_names, load_contract
from kernelproof.kernels._registry import BUILTINS, Request

HOLDS, FAILED, BAD_INPUT, NO_EVIDENCE = 0, 1, 2, 3


@dataclass(frozen=True)
class Selection:
    pairs: list[tuple[Contract, list[str]]]
    named_contracts: tuple[str, ...]
    named_kernels: tuple[str, ...]

    def status(self, results: list[Result]) -> tuple[int, str]:
        """The exit status, and a line that says why."""
        counts = Counter(result.status for result in results)
        summary = ", ".join(
            f"{counts[v]} {v}" for v in ("pass", "fail", "error", "known", "skipped") if counts[v]
        )
        if counts["fail"] or counts["error"]:
            return FAILED, f"Failed: {summary}."
        if lack := self.lacks_evidence([(r.contract, r.kernel) for r in results if r.verdict != "skipped"]):
            return NO_EVIDENCE, lack
        return HOLDS, f"All that ran holds: {summary}."

    def lacks_evidence(self, ran: list[tuple[str, str]], done: str = "checked") -> str | None:
        """Says so if nothing ran, or nothing for a contract or kernel that was named."""
        if not ran:
            return f"No evidence: nothing was {done}."
        contracts, kernels = zip(*ran, strict=True)
        silent = [f"contract {name}" for name in self.named_contracts if name not in contracts]
        silent += [f"kernel {name}" for name in self.named_kernels if name not in kernels]
        return f"No evidence: nothing was {done} for {', '.join(silent)}." if silent else None


def request_of(contract: Contract) -> Request:
    numerics = contract.numerics
    return Request(
        contract.operation.name, numerics.fmt.name, numerics.variant, contract.lineage, numerics.largest
    )


def select(contract_names: Sequence[str], kernel_names: Sequence[str]) -> Selection:
    kernels = list(dict.fromkeys(kernel_names))
    for kernel in kernels:
        check_name(kernel)
        if kernel not in BUILTINS and not contract_names and kernel.rpartition(":")[2] not in builtin_names():
            raise InputError(f"name the contract that kernel {kernel} is to be held to")
    contracts = [load_contract(name) for name in dict.fromkeys(contract_names or builtin_names())]
    stems = Counter(contract.name for contract in contracts)
    contracts = [replace(each, name=each.source) if stems[each.name] > 1 else each for each in contracts]

    def runs(kernel: str, contract: Contract) -> bool:
        if contract_names and kernels:
            return True
        if kernel in BUILTINS:
            return BUILTINS[kernel].has(request_of(contract))
        return kernel.rpartition(":")[2] == contract.name

    pairs = [(each, [kernel for kernel in kernels or BUILTINS if runs(kernel, each)]) for each in contracts]
    named = tuple(contract.name for contract in contracts) if contract_names else ()
    return Selection([pair for pair in pairs if pair[1]], named, tuple(kernels))
