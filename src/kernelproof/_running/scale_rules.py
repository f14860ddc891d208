"""Holding a kernel to one scale rule across its cases, where its contract allows several."""

import shlex
from dataclasses import replace
from typing import Any

from kernelproof._errors import InputError
from kernelproof._model.contract import Contract
from kernelproof._model.result import SWITCHED, CaseResult, Finding
from kernelproof._schema.load import amend_contract

from .selection import Selection


def pinned(selection: Selection, rule: str) -> Selection:
    """Gives the selection with this rule required in each contract whose operation has rules."""
    if not any(contract.operation.formula.scale_rules for contract, _ in selection.pairs):
        raise InputError("--scale-rule: none of these contracts has a scale rule")
    pairs = [
        (amend_contract(each, {"scale_rule": rule}) if each.operation.formula.scale_rules else each, kernels)
        for each, kernels in selection.pairs
    ]
    return replace(selection, pairs=pairs)


def failing_alone(contract: Contract, result: CaseResult) -> Contract:
    """Gives the contract under which a failed case also fails with no other before it."""
    return amend_contract(contract, {"scale_rule": result.broken_rule}) if result.broken_rule else contract


def keep_to_one_rule(kept: dict[str, Any], result: CaseResult) -> None:
    """Narrows the rules in `kept` to those that a passing case fits too, or else fails that case.

    Alone the case would still pass, so its repeat command pins a rule of the earlier ones.
    """
    if result.verdict != "pass" or not result.scale_rules:
        return
    earlier = kept.get("rules", result.scale_rules)
    if both := [each for each in earlier if each in result.scale_rules]:
        if both != kept.get("rules"):
            kept.update(rules=both, since=result.id)
        return
    message = (
        f"it follows the scale rule {' or '.join(result.scale_rules)} here, "
        f"but {' or '.join(earlier)} on {kept['since']}"
    )
    result.verdict, result.broken_rule = "fail", earlier[0]
    result.findings.append(Finding(SWITCHED, message))
    result.repeat += f" --scale-rule {shlex.quote(earlier[0])}"
