"""Keeping a kernel from passing where its reference's envelope would hold nearly anything."""

from dataclasses import replace
from typing import Any

from kernelproof._checks.evidence import LEAST_HELD, held_share, judged_share
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._running.cases import probe_arguments
from kernelproof.operations._operation import Arguments, Numerics, Operands, Reference
from kernelproof.oracles._tape.unjudged import why_unjudged

from .probes import EXAMPLE

_ORDINARY = (EXAMPLE, "ordinary-values", "unequal-rows", "")  # the last is the case of repeated calls
_Shares = dict[str, float]  # of each output's elements on one case, by the output's name


class _OrdinaryArguments(dict[str, Any]):
    """The arguments of a case with ordinary values."""


class Evidence:
    """Watches the oracle during a run, and then says whether a pass would mean anything."""

    def __init__(self, contract: Contract, one_case: bool) -> None:
        """Makes `self.contract`, which the run must use. With `one_case`, any case counts as ordinary."""
        self._plain, self._one_case = contract, one_case
        self.contract = replace(contract, operation=replace(contract.operation, expect=self._expect))
        self._judged: list[_Shares] = []  # on the ordinary cases alone, whatever the other probes show
        self._held: list[_Shares] = []  # on every case

    def marked(self, case: Case) -> Case:
        """Gives an ordinary case arguments by which it is known, in whatever order the oracle runs."""
        if case.name not in _ORDINARY:
            return case
        return replace(
            case, operands=lambda: Operands(_OrdinaryArguments(probe_arguments(self._plain, case, 0)))
        )

    def shortfall(self, example: Arguments) -> str | None:
        """Gives the reason why the cases that ran are no evidence, or None if they are."""
        if not self._judged:
            return "the oracle was not seen on ordinary values, so it is unknown how much it judges"
        if names := _always_below_the_least(self._judged):
            contract = self._plain
            tape = contract.operation.formula.at(contract.shapes[0], contract.numerics)
            cause = why_unjudged(tape, list(example.values()), contract.numerics.accumulator)
            return f"most of {names} cannot be judged: {cause}"
        if names := _always_below_the_least(self._held):
            return f"{names} cannot be judged: rounding may change most of it"
        return None

    def _expect(self, arguments: Arguments, numerics: Numerics) -> Reference:
        reference = self._plain.operation.expect(arguments, numerics)
        self._held.append({each.name: held_share(each) for each in reference.outputs})
        if self._one_case or isinstance(arguments, _OrdinaryArguments):
            self._judged.append({each.name: judged_share(each) for each in reference.outputs})
        return reference


def _always_below_the_least(shares: list[_Shares]) -> str:
    """Names the outputs whose share reaches `LEAST_HELD` on no case."""
    return " and ".join(sorted(name for name in shares[0] if max(each[name] for each in shares) < LEAST_HELD))
