"""Judging a kernel against a torch reference, on an example call and on the probes that follow from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from kernelproof._errors import InputError
from kernelproof._execution.backends import in_this_process
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.result import CaseResult, Result
from kernelproof._running.cases import plan, probe_arguments
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof.fixtures._locate import SYNTHETIC

from .contract import contract_for
from .evidence import Evidence
from .example import Example
from .probes import EXAMPLE, OTHER_NUMBERS


def match(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    strict: bool,
    options: Options,
) -> tuple[Result, list[str]]:
    """Gives the kernel's result and the run's notices. Raises NotFollowed, or another InputError."""
    options = replace(options, device=options.device or _device_of(args, kwargs))
    example, name = Example.of(reference, args, kwargs), _name(kernel)
    if not any(isinstance(each, np.ndarray) and each.size for each in example.arguments.values()):
        raise InputError("the example call has no tensor with any elements")
    contract = contract_for(_name(reference), partial(example.call, reference), example.arguments, strict)
    evidence = Evidence(contract, one_case=options.case is not None)
    adapted = example.adapter(contract)(kernel)
    cases = [
        evidence.marked(each) for each in plan(contract, 0, options.seed) if _can_be_traced(contract, each)
    ]
    with Runner(replace(options, bank=SYNTHETIC), in_this_process({name: adapted})) as runner:
        (result,) = runner.run(evidence.contract, [name], cases=cases)
    all_waived = bool(result.cases) and all(each.waived for each in result.cases)
    # The user chose no probe, so one that can judge no kernel is not worth a warning.
    result.cases = [each for each in result.cases if not (each.waived or _only_refuses_other_numbers(each))]
    for each in result.cases:
        each.repeat = f"add case={each.id!r} to this call"
    if not result.count("fail", "error") and (all_waived or not result.reason):
        result.reason = evidence.shortfall(example.arguments) or result.reason
    return result, runner.notices


def _can_be_traced(contract: Contract, case: Case) -> bool:
    """Says whether the reference accepts a probe's operands, and can be traced on them."""
    try:
        contract.operation.formula.trace(list(probe_arguments(contract, case, 0).values()), contract.numerics)
    except InputError:
        if case.name == EXAMPLE:
            raise
        return False
    return True


def _only_refuses_other_numbers(case: CaseResult) -> bool:
    """Says whether the kernel only refused other Python floats, as it may if built for the example's."""
    checks = {finding.check for finding in case.findings}
    return OTHER_NUMBERS in case.id and bool(checks) and checks <= {"refused", "raised"}


def _device_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Gives the device on which the example lies, if this machine has a GPU."""
    devices = [each.device for each in tree_leaves((list(args), dict(kwargs))) if torch.is_tensor(each)]
    on_gpu = [str(each) for each in devices if each.type == "cuda"]
    return next(iter(on_gpu), "cpu") if devices and torch.cuda.is_available() else None


def _name(function: Callable[..., Any]) -> str:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)
