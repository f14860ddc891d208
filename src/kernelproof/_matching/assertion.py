"""Judging a kernel against a torch reference, on an example call and on the probes that follow from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from kernelproof._checks.evidence import LEAST_HELD, held_share
from kernelproof._errors import InputError
from kernelproof._execution.backends import in_this_process
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.result import CaseResult, Result
from kernelproof._running.cases import plan, probe_arguments
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof.fixtures._locate import SYNTHETIC
from kernelproof.operations._operation import Arguments, Numerics, Reference
from kernelproof.oracles._tape.unjudged import why_unfair

from .contract import contract_for
from .example import Example
from .likely_fault import likely_fault, most_telling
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
    evidence = _Evidence(contract.operation.expect)
    contract = replace(contract, operation=replace(contract.operation, expect=evidence.expect))
    tape = contract.operation.formula.trace(list(example.arguments.values()), contract.numerics)
    adapted = example.adapter(contract)(kernel)
    cases = [case for case in plan(contract, 0, options.seed) if _is_fair(contract, case)]
    with Runner(replace(options, bank=SYNTHETIC), in_this_process({name: adapted})) as runner:
        (result,) = runner.run(contract, [name], cases=cases)
        if not result.diagnosis and (worst := most_telling(result, cases)):
            result.advice = likely_fault(result, *runner.call(runner.build(contract, worst, [name]), [name]))
    is_void = all(each.waived for each in result.cases)
    # A probe that is void for every kernel was nobody's choice, so it is not worth a warning.
    result.cases = [each for each in result.cases if not (each.waived or _balks_at_other_numbers(each))]
    for each in result.cases:
        each.repeat = f"add case={each.id!r} to this call"
    if (
        not result.count("fail", "error")
        and (is_void or not result.reason)
        and (lacking := evidence.lacking())
    ):
        operands, accumulator = list(example.arguments.values()), contract.numerics.accumulator
        cause = (
            why_unfair(tape, operands, accumulator)
            if evidence.has_unfair
            else "it is too sensitive to rounding"
        )
        result.reason = f"most of {lacking} cannot be judged: {cause}"
    return result, runner.notices


@dataclass
class _Evidence:
    """Keeps a kernel from passing where the envelope would hold nearly anything."""

    plain: Callable[[Arguments, Numerics], Reference]
    shares: dict[str, float] = field(default_factory=dict)  # by output: the most that any case has held
    has_unfair: bool = False

    def expect(self, arguments: Arguments, numerics: Numerics) -> Reference:
        reference = self.plain(arguments, numerics)
        self.has_unfair |= not self.shares and any(each.unfair is not None for each in reference.outputs)
        for each in reference.outputs:
            self.shares[each.name] = max(self.shares.get(each.name, 0), held_share(each))
        return reference

    def lacking(self) -> str:
        return " and ".join(name for name, share in self.shares.items() if share < LEAST_HELD)


def _is_fair(contract: Contract, case: Case) -> bool:
    """A reference may refuse a probe, or take a path on it that cannot be followed."""
    try:
        contract.operation.formula.trace(list(probe_arguments(contract, case, 0).values()), contract.numerics)
    except InputError:
        if case.name == EXAMPLE:
            raise
        return False
    return True


def _balks_at_other_numbers(case: CaseResult) -> bool:
    """A kernel may be made for one value of a number, if it says so."""
    checks = {finding.check for finding in case.findings}
    return OTHER_NUMBERS in case.id and bool(checks) and checks <= {"refused", "raised"}


def _device_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """With a GPU at hand, a kernel runs where its example lies."""
    devices = [each.device for each in tree_leaves((list(args), dict(kwargs))) if torch.is_tensor(each)]
    on_gpu = [str(each) for each in devices if each.type == "cuda"]
    return next(iter(on_gpu), "cpu") if devices and torch.cuda.is_available() else None


def _name(function: Callable[..., Any]) -> str:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)
