"""Judging a kernel against a torch reference, on an example call and on the probes that follow from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from kernelproof._checks.evidence import LEAST_HELD, held_share, judged_share
from kernelproof._errors import InputError
from kernelproof._execution.backends import in_this_process
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.result import CaseResult, Result
from kernelproof._running.cases import plan, probe_arguments
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof.fixtures._locate import SYNTHETIC
from kernelproof.operations._operation import Arguments, Numerics, Operands, Reference
from kernelproof.oracles._tape.unjudged import why_unjudged

from .contract import contract_for
from .example import Example
from .probes import EXAMPLE, OTHER_NUMBERS

_ORDINARY = (EXAMPLE, "ordinary-values", "unequal-rows", "")  # the last is the case of repeated calls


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
    adapted = example.adapter(contract)(kernel)
    cases = [
        _marked(contract, each) for each in plan(contract, 0, options.seed) if _can_be_traced(contract, each)
    ]
    with Runner(replace(options, bank=SYNTHETIC), in_this_process({name: adapted})) as runner:
        (result,) = runner.run(contract, [name], cases=cases)
    is_void = all(each.waived for each in result.cases)
    # The user chose no probe, so one that can judge no kernel is not worth a warning.
    result.cases = [each for each in result.cases if not (each.waived or _only_refuses_other_numbers(each))]
    for each in result.cases:
        each.repeat = f"add case={each.id!r} to this call"
    if not result.count("fail", "error") and (is_void or not result.reason):
        assert evidence.shares or result.reason, "the oracle must run in this process, where it is watched"
        if names := evidence.unjudged():
            tape = contract.operation.formula.at(contract.shapes[0], contract.numerics)
            cause = why_unjudged(tape, list(example.arguments.values()), contract.numerics.accumulator)
            result.reason = f"most of {' and '.join(sorted(names))} cannot be judged: {cause}"
        elif names := evidence.loose():
            result.reason = f"{' and '.join(sorted(names))} cannot be judged: rounding may change most of it"
    return result, runner.notices


class _Ordinary(dict[str, Any]):
    """The arguments of a case with ordinary values."""


def _marked(contract: Contract, case: Case) -> Case:
    """Gives an ordinary case arguments by which `_Evidence` knows it, in whatever order the oracle runs."""
    if case.name not in _ORDINARY:
        return case
    return replace(case, operands=lambda: Operands(_Ordinary(probe_arguments(contract, case, 0))))


@dataclass
class _Evidence:
    """Keeps a kernel from passing where the envelope would hold nearly anything."""

    plain: Callable[[Arguments, Numerics], Reference]
    # For each case and each output's name: the shares that are judged, and that are held tightly.
    shares: list[dict[str, tuple[float, float]]] = field(default_factory=list)
    ordinary: list[dict[str, tuple[float, float]]] = field(default_factory=list)  # those of ordinary cases

    def expect(self, arguments: Arguments, numerics: Numerics) -> Reference:
        reference = self.plain(arguments, numerics)
        self.shares.append({each.name: (judged_share(each), held_share(each)) for each in reference.outputs})
        self.ordinary += self.shares[-1:] if isinstance(arguments, _Ordinary) else []
        return reference

    def unjudged(self) -> set[str]:
        """Gives the outputs of which little is judged on ordinary values, whatever the other probes show."""
        return _below_the_least(self.ordinary or self.shares, 0)

    def loose(self) -> set[str]:
        return _below_the_least(self.shares, 1)


def _below_the_least(shares: list[dict[str, tuple[float, float]]], which: int) -> set[str]:
    return {name for each in shares[:1] for name in each if max(x[name][which] for x in shares) < LEAST_HELD}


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
