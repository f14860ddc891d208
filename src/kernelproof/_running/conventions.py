"""Finding the keys of a contract that alone stand between a kernel and a pass, and saying how to add them."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kernelproof._model.contract import Contract
from kernelproof._model.job import Outcome
from kernelproof._model.result import CaseResult
from kernelproof._schema.load import amend_contract
from kernelproof._schema.own_operations import python_file_of
from kernelproof._schema.toml_files import read_toml
from kernelproof.operations._amax_floor import needed_floor

from .prepared import PreparedCase

Keys = dict[str, Any]
_ROUNDS = "is meant to round as that variant does"
_VARIANTS = {  # those that may be advised, the strictest first
    "reciprocal": _ROUNDS,
    "approximate": _ROUNDS,
    "approximate-finite": "may store anything for an infinity",
}
_HABITS = {
    "layouts": "is meant for contiguous operands only",
    "refuses": "need not refuse E5M2 caches",
    "amax_floor": "is meant to keep amax from falling below a floor",
    "ties": "is meant to round ties so",
}
_TIES = ("away", "toward-zero")


@dataclass
class Conventions:
    """The keys under which every failed case of one kernel so far would have passed."""

    contract: Contract
    keys: Keys | None = field(default_factory=dict)  # None once a failure has another cause

    @property
    def amended(self) -> Contract:
        return amend_contract(self.contract, self.keys or {})

    @property
    def values_are_right(self) -> bool:
        """Says whether the keys ask for the same values. A variant or a rule for ties changes them."""
        return self.keys is not None and not self.keys.keys() & {"variant", "ties"}

    def see(self, prepared: PreparedCase, result: CaseResult, outcome: Outcome) -> None:
        """Judges a failed case's own outputs again, so that a fault which comes and goes is not missed."""
        if self.keys is None or not result.findings:
            return
        if prepared.case.kind == "refusal":
            self.keys["refuses"] = []
            return
        if prepared.case.kind == "views" and self.contract.layouts is None:
            if _lost_on_a_view(prepared, outcome):
                self.keys["layouts"] = ["contiguous"]
                return
            if outcome.plain_runs is not None:
                if not self._explain(prepared, outcome):
                    self.keys["layouts"] = ["contiguous"]
                    self._require(prepared, Outcome(runs=outcome.runs[: outcome.plain_runs]))
                return
        self._require(prepared, outcome)

    def advice(self) -> str:
        """Says what is right, and gives the lines to add."""
        assert self.keys
        contract, keys = self.contract, self.keys
        verdict = "Its values are right, and only a convention keeps it from passing."
        if "variant" in keys:
            verdict = f"It passes the variant `{keys['variant']}` of the operation."
        elif "ties" in keys:
            verdict = (
                f"It rounds ties {keys['ties'].replace('-', ' ')}, and not to even, and is otherwise right."
            )
        habits = (_VARIANTS[value] if key == "variant" else _HABITS[key] for key, value in keys.items())
        head = f"{verdict} If it {' and '.join(habits)},"
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        file, _, variant = contract.source.rpartition(":")
        if contract.source in contract.lineage:
            where = f"save these lines as a TOML file, and name that in place of {contract.source}"
            lines.insert(0, f'extends = "{contract.source}"')
        elif not os.path.exists(contract.source) and os.path.isfile(file) and not python_file_of(file):
            where = f"put these lines under [variants.{variant}] in {file}"
            where += _replacing(keys, read_toml(Path(file))["variants"][variant])
        elif python_file_of(contract.source) or not os.path.isfile(contract.source):
            where = f"add these keywords to the @operation of {contract.operation.name}"
            where += _replacing(keys, contract.stated)
            lines = [f"{key}={json.dumps(value)}," for key, value in keys.items()]
        else:
            where = f"put these lines at the top of {contract.source}"
            where += _replacing(keys, read_toml(Path(contract.source)))
        return "\n".join([f"{head} {where}:", "", *lines])

    def _require(self, prepared: PreparedCase, outcome: Outcome) -> None:
        if not self._explain(prepared, outcome):
            self.keys = None

    def _explain(self, prepared: PreparedCase, outcome: Outcome) -> bool:
        """Says whether the outcome passes under the keys so far or further ones, which it then keeps."""
        assert self.keys is not None
        if outcome.status != "done" or outcome.violations:
            return False
        for keys in (self.keys | more for more in self._candidates(prepared, outcome)):
            if keys.keys() - {"layouts", "refuses"}:
                judged = replace(prepared, contract=amend_contract(self.contract, keys)).judge(outcome)
            else:  # the oracle's work stands
                judged = prepared.judge(outcome)
            if not judged.findings:
                self.keys = keys
                return True
        return False

    def _candidates(self, prepared: PreparedCase, outcome: Outcome) -> Iterator[Keys]:
        """Yields further keys to try, the fewest first. What the contract states is never changed."""
        operation, stated = self.contract.operation, self.contract.numerics
        variants = [each for each in _VARIANTS if stated.variant is None and each in operation.variants]
        ties = (
            _TIES
            if "ties" in operation.formula.settings - {*self.contract.stated, *(self.keys or ())}
            else ()
        )
        misfits = any(each.check in ("type", "dtype", "shape") for each in prepared.judge(outcome).findings)
        for keys in ({}, *({"variant": each} for each in variants), *({"ties": each} for each in ties)):
            yield keys
            if operation.takes_amax and not stated.amax_floor and outcome.runs and not misfits:
                numerics = amend_contract(self.contract, (self.keys or {}) | keys).numerics
                floor = needed_floor(
                    operation, prepared.operands.arguments, numerics, outcome.runs[0].outputs
                )
                if floor and floor > numerics.amax_floor:
                    yield keys | {"amax_floor": floor}


def _lost_on_a_view(prepared: PreparedCase, outcome: Outcome) -> bool:
    """Says whether the process was lost on a view, as the name of its last call tells."""
    operands = "|".join(["each operand", "out", *prepared.operands.arguments])
    return outcome.status in ("crashed", "hung") and bool(re.search(rf"\(({operands})[ ,]", outcome.message))


def _replacing(keys: Keys, stated: Keys) -> str:
    both = [f"`{key}`" for key in keys if key in stated]
    return f", in place of its {' and '.join(both)}" if both else ""
