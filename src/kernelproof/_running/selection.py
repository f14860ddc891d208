"""Which kernels run on which contracts, and what the results mean for the exit status."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kernelproof._errors import InputError
from kernelproof._execution.names import check_name, is_program
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.result import Result
from kernelproof._schema.choices import every_choice, matching_choices, names_choices
from kernelproof._schema.known_failures import failures_of
from kernelproof._schema.load import builtin_names, load_contract, means_builtin
from kernelproof._schema.own_operations import find_own, operations_in
from kernelproof._schema.project import Project, current_project
from kernelproof.kernels._registry import BUILTINS, Request

HOLDS, FAILED, BAD_INPUT, NO_EVIDENCE = 0, 1, 2, 3
INTERRUPTED = 130  # as a shell reports Ctrl-C
_MOST_NAMED = 4


@dataclass(frozen=True)
class Selection:
    pairs: list[tuple[Contract, list[str]]]
    named_contracts: tuple[str, ...]
    named_kernels: tuple[str, ...]
    contracts: tuple[Contract, ...] = ()  # to list or mutate, which needs no kernel
    cases: Mapping[str, list[Case]] = field(default_factory=dict)  # by source, in place of a contract's own

    def status(self, results: list[Result]) -> tuple[int, str]:
        """Gives the exit status, and a line that says why."""
        summary = tally(results)
        if any(result.status in ("fail", "error") for result in results):
            return FAILED, f"Failed: {summary}."
        if lack := self.left_unchecked(results):
            return NO_EVIDENCE, lack
        return HOLDS, f"All that ran holds: {summary}."

    def left_unchecked(self, results: list[Result]) -> str | None:
        """Says what was asked for and not checked in full."""
        if owed := [each for each in results if each.status == "skipped" and self._is_owed(each)]:
            pairs = ", ".join(f"{each.kernel} on {each.contract}" for each in owed[:_MOST_NAMED])
            more = f", and {len(owed) - _MOST_NAMED} more" if len(owed) > _MOST_NAMED else ""
            return f"No evidence: all or part was left unchecked of {pairs}{more}."
        if not (ran := [each for each in results if each.status != "skipped"]):
            return "No evidence: nothing was checked."
        contracts, kernels = {each.contract for each in ran}, {each.kernel for each in ran}
        silent = [f"contract {name}" for name in self.named_contracts if name not in contracts]
        silent += [f"kernel {name}" for name in self.named_kernels if name not in kernels]
        return f"No evidence: nothing was checked for {', '.join(silent)}." if silent else None

    def _is_owed(self, result: Result) -> bool:
        """Says whether a skip counts. Only a built-in kernel that does not load here may be left out.

        Nobody may have named it, or else it is for another architecture, on a contract that nobody named.
        """
        if result.environment:
            return True
        elsewhere = (result.reason or "").startswith("wrong architecture")
        return result.kernel in self.named_kernels and (
            result.contract in self.named_contracts or not elsewhere
        )


def tally(results: list[Result]) -> str:
    counts = Counter(result.status for result in results)
    return ", ".join(f"{counts[v]} {v}" for v in ("pass", "fail", "error", "known", "skipped") if counts[v])


def request_of(contract: Contract) -> Request:
    numerics = contract.numerics
    shapes = tuple(each for key, its in contract.stated.items() if key.endswith("shapes") for each in its)
    asked = numerics.fmt.name, numerics.variant, shapes, numerics.largest
    chosen = contract.choice, numerics.scale_rule, numerics.ties
    return Request(contract.operation.name, *asked, *chosen, is_own=contract.is_own)


def select(
    contract_names: Sequence[str],
    kernel_names: Sequence[str],
    project: Project | None = None,
    references: Mapping[str, Contract] | None = None,
) -> Selection:
    """Pairs contracts with kernels. What is not named comes from the project, or else is built in."""
    project = project or current_project()
    failures_of(project)  # a fault in them is to show before any case runs
    kernels = list(dict.fromkeys(kernel_names))
    for kernel in kernels:
        check_name(kernel)
    catalogue = _Catalogue(project, references or {})
    if contract_names:
        wanted = {
            catalogue.source(name): its
            for given in contract_names
            for name, its in _expanded(given, kernels).items()
        }
        wanted = {source: its or catalogue.kernels_for(source) for source, its in wanted.items()}
    elif kernels := kernels or list(project.kernels):
        wanted = {}
        for kernel in kernels:
            for source in catalogue.contracts_for(kernel):
                wanted.setdefault(source, []).append(kernel)
    else:
        wanted = {each: catalogue.kernels_for(each) for each in catalogue.builtin_sources()}
    for source, its in wanted.items():
        if catalogue.loaded[source].choice and (own := set(its) - BUILTINS.keys()):
            raise InputError(f"{source} pins a binary or tile of AITER's, so {min(own)} cannot be held to it")
    stems = Counter(catalogue.loaded[source].name for source in wanted)
    pairs = [
        (replace(contract, name=contract.source) if stems[contract.name] > 1 else contract, its)
        for contract, its in ((catalogue.loaded[source], its) for source, its in wanted.items())
    ]
    if not contract_names:
        pairs = [(catalogue.unnamed(c, its), its) for c, its in pairs]
    # What a project names is owed evidence, as what a command line names is.
    is_named = contract_names or any(map(project.contracts_of, kernels))
    owed = kernels or [kernel for _, its in pairs for kernel in its if kernel in project.kernels]
    contracts = [contract for contract, _ in pairs]
    named = tuple(contract.name for contract in contracts) if is_named else ()
    if project.operations and not (contract_names or kernel_names):
        contracts = contracts if kernels else []
        covered = {contract.operation.name for contract in contracts if contract.is_own}
        others = [name for name in operations_in(project.operations) if name not in covered]
        contracts += [catalogue.loaded[catalogue.source(name)] for name in others]
    return Selection(
        [pair for pair in pairs if pair[1]],
        named,
        tuple(dict.fromkeys(owed)),
        tuple(contracts),
    )


def _expanded(name: str, kernels: list[str]) -> dict[str, list[str]]:
    """Gives the contracts that a name stands for, with their kernels. A choice is for its own kernel."""
    if not names_choices(name):
        return {name: kernels}
    own = {each: every_choice()[each].kernel for each in matching_choices(name)}
    named = {each: [kernel] for each, kernel in own.items() if kernel in (kernels or [kernel])}
    return named or dict.fromkeys(own, kernels)


def _operation_of(contract: Contract) -> tuple[str, bool]:
    return contract.operation.name, contract.is_own


def _builtins_of(contract: Contract) -> list[str]:
    return [name for name in contract.kernels if BUILTINS[name].has(request_of(contract))]


class _Catalogue:
    """Loads each contract once, however it is spelt, and knows it by the `source` that it was first given."""

    def __init__(self, project: Project, references: Mapping[str, Contract]) -> None:
        self._project, self._references = project, references
        self._sources: dict[str, str] = {}
        self.loaded = dict(references)

    def source(self, name: str) -> str:
        if name in self._references:
            return name
        key = os.path.realpath(name) if "." in name or "/" in name else name
        if own := find_own(name, self._project.operations):
            key = f"{os.path.realpath(own.path)}:{own.operation.name}"
        if key not in self._sources:
            self.loaded[name] = load_contract(name, self._project.operations)
            self._sources[key] = name
        return self._sources[key]

    def builtin_sources(self) -> list[str]:
        return [
            self.source(name) for name in builtin_names() if means_builtin(name, self._project.operations)
        ]

    def contracts_for(self, kernel: str) -> list[str]:
        if declared := self._declared(kernel):
            return declared
        if kernel in BUILTINS:
            return [each for each in self.builtin_sources() if kernel in _builtins_of(self.loaded[each])]
        function = "" if is_program(kernel) else kernel.rpartition(":")[2]
        if function in builtin_names() or function in operations_in(self._project.operations):
            return [self.source(function)]
        raise InputError(f"name the contract that kernel {kernel} is to be held to")

    def kernels_for(self, source: str) -> list[str]:
        """Gives the project's kernels for this contract, or else for its operation, or the built-in ones."""
        contract = self.loaded[source]
        declared = {each: self._declared(each) for each in self._project.kernels}
        operations = {each: {_operation_of(self.loaded[s]) for s in its} for each, its in declared.items()}
        return (
            [kernel for kernel, its in declared.items() if source in its]
            or [kernel for kernel, its in operations.items() if _operation_of(contract) in its]
            or [name for name in _builtins_of(contract) if not BUILTINS[name].only_when_named]
        )

    def unnamed(self, contract: Contract, kernels: list[str]) -> Contract:
        """Marks a contract that has built-in kernels alone, none of which the project declares."""
        return replace(contract, unasked=all(k in BUILTINS and not self._declared(k) for k in kernels))

    def _declared(self, kernel: str) -> list[str]:
        with self._project.blamed("kernels"):
            return list(dict.fromkeys(map(self.source, self._project.contracts_of(kernel))))
