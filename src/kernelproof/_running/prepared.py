"""A case made ready: its operands and its oracle, which all its kernels share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from kernelproof._checks.evidence import LEAST_HELD, held_share
from kernelproof._checks.figures import quantization_figures
from kernelproof._checks.judge import Standard, conclude, judge, judge_refusal
from kernelproof._errors import InputError
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.job import NO_OUT, Executor, Job, Outcome
from kernelproof._model.result import CaseResult
from kernelproof.fixtures._bank import Bank
from kernelproof.operations._operation import Operands
from kernelproof.oracles._tape.unjudged import why_unjudged

from .cases import BROADCAST, build, numerics_of, other_contents
from .memory import check_fits
from .recorded import standard_of_call
from .sweep import excuse

# The oracle's products are small, and it runs beside the kernels: more threads would only spin against them.
one_blas_thread = threadpool_limits.wrap(limits=1, user_api="blas")


@dataclass
class PreparedCase:
    contract: Contract
    case: Case
    operands: Operands
    lost: dict[str, float] | None = None  # the quantization error, where the original weights are not at hand
    _standard: Standard | None = field(default=None, init=False)

    @classmethod
    def of(
        cls, contract: Contract, case: Case, bank: Bank, devices: Sequence[str] = ("cpu",)
    ) -> "PreparedCase":
        """Builds a case's operands. `devices` has that of each kernel that is to run it."""
        contract = case.contract() if case.contract else contract
        check_fits(contract, case, bank, devices)
        return cls(contract, case, build(contract, case, bank))

    @cached_property
    def job(self) -> Job:
        contract, case, own = self.contract, self.case, self.operands.arguments
        return Job(
            own,
            contract.operation.in_place,
            also_returns=contract.operation.also_returns,
            keeps_strides=contract.operation.keeps_strides or self.operands.keeps_strides,
            views=case.kind == "views" and not case.name,
            broadcasts=case.kind == "views" and case.name == BROADCAST,
            other_contents=other_contents(contract, case, own) if case.kind == "state" else None,
            deterministic=contract.deterministic,
            out_may_be=contract.out_may_be,
            layouts=contract.layouts,
            refusal=case.name if case.kind == "refusal" else None,
            has_stand_ins=self._has_stand_ins,
            through=self.operands.through,
        )

    @property
    def standard(self) -> Standard:
        """Gives what kernels are held to. On Python 3.11, `cached_property` would lock out other threads."""
        self._standard = self._standard or self._work_out()
        return self._standard

    def run_oracle(self) -> None:
        if self.case.kind != "refusal":
            _ = self.standard

    def _work_out(self) -> Standard:
        contract, case, from_bank = self.contract, self.case, self.case.kind == "bank"
        operation, numerics = contract.operation, numerics_of(contract, case)
        if case.kind == "call":
            return standard_of_call(contract, case, self.operands)
        reference = operation.expect(self.operands.arguments, numerics)
        if from_bank and any(each.unjudged is not None for each in reference.outputs) and not self._has_ties:
            raise InputError(
                f"{operation.name}: {self._why_unjudged} on {case.id}, so no kernel can be judged"
            )
        lost = self.lost or {}
        if self.lost is None and from_bank and operation.quantization:
            gated = contract.quantization.max_weight_rrmse is not None
            lost = quantization_figures(operation.quantization(self.operands, reference, numerics), gated)
        # Over a stand-in's few outputs, quantization error is too noisy to gate.
        # On weights that were FP4 it tells only how their few values lie on the format's grid.
        origin = self.operands.provenance
        binds = from_bank and not case.stand_in and not (origin and origin.was_fp4)
        return Standard(contract, case.shape.input_dtype, reference, from_bank, lost, binds)

    @property
    def _has_ties(self) -> bool:
        """Says whether the operation has a top-k, whose ties leave some rows of real operands unjudged."""
        formula, operands = self.contract.operation.formula, list(self.operands.arguments.values())
        steps = formula.trace(operands, self.contract.numerics).steps
        return any(step.op == "topk" for step in steps)

    @cached_property
    def _why_unjudged(self) -> str:
        operands, numerics = list(self.operands.arguments.values()), numerics_of(self.contract, self.case)
        tape = self.contract.operation.formula.trace(operands, numerics)
        return why_unjudged(tape, operands, numerics.accumulator)

    @property
    def _loose_outputs(self) -> str:
        """Names the outputs that the envelope hardly holds, unless the contract's limits hold them."""
        outputs = self.standard.reference.outputs
        if any(each.value.size for each in outputs):
            outputs = tuple(
                each
                for each in outputs
                if not self.standard.thresholds_bind and held_share(each) < LEAST_HELD
            )
        return " and ".join(each.name for each in outputs)

    def run(self, *executors: Executor) -> list[tuple[CaseResult, Outcome]]:
        """Calls the kernels and judges them. The oracle works while they do."""
        for executor in executors:
            executor.submit(self.job)
        try:
            self.run_oracle()
        except Exception:  # an interruption does not wait for the kernels
            for executor in executors:
                executor.collect()
            raise
        outcomes = [executor.collect() for executor in executors]
        return [(self.judge(outcome), outcome) for outcome in outcomes]

    def judge(self, outcome: Outcome) -> CaseResult:
        result = CaseResult(self.case.id, "skipped", "call" if self.case.kind == "call" else "probe")
        result.probe = self.case.name if self.case.kind == "probe" else self.case.kind
        result.shape = self._sizes
        if origin := self.operands.provenance:
            result = replace(result, **vars(origin))
        if self.case.kind == "refusal":
            judge_refusal(result, outcome, self.case.name)
        elif outcome.runs or outcome.violations or outcome.status == "refused":
            judge(result, outcome, self.standard)
            unjudged = (e.unjudged is not None and e.unjudged.all() for e in self.standard.reference.outputs)
            if result.verdict == "pass" and all(unjudged):
                result.verdict, result.reason = "skipped", f"no element can be judged: {self._why_unjudged}"
                result.waived = True  # the probe is void for every kernel
            elif result.verdict == "pass" and self.case.kind == "call" and (loose := self._loose_outputs):
                result.verdict, result.reason = "skipped", f"most of {loose} cannot be judged"
                result.waived = True
            elif result.verdict == "pass" and self.case.kind == "state" and NO_OUT in outcome.notes:
                result.verdict, result.reason = "skipped", NO_OUT
        else:
            conclude(result, outcome)
        if self.case.sweep:
            excuse(self.case.sweep, result, outcome)
        result.waived |= result.verdict == "skipped" and outcome.status == "too-large" and self._has_stand_ins
        return result

    @property
    def _sizes(self) -> dict[str, Any]:
        """Gives the case's shape with the sizes that the bank chose, or else that of each tensor."""
        shape, matrix = self.case.shape, self.operands.original
        tensors = {
            name: list(x.shape) for name, x in self.operands.arguments.items() if isinstance(x, np.ndarray)
        }
        if self.case.kind == "call" or not shape.label:
            return tensors
        chosen: dict[str, int] = {}
        if matrix is not None and any(each[:-1] == [len(matrix)] for each in tensors.values()):
            chosen.update(zip(shape.left_to_the_bank, matrix.shape, strict=False))
        sizes = {
            name: chosen.get(name) if size is None else size for name, size in shape.model_dump().items()
        }
        return {name: size for name, size in sizes.items() if size is not None}

    @property
    def _has_stand_ins(self) -> bool:
        """Says whether smaller cases may stand in for this one, to keep a check with no GPU short.

        The contract's `shapes` stand in for its `probe_shapes`, and `interpreter_shapes` for those. Even so,
        each of its `shapes` runs once on the bank, and the foremost sizes of the sweep run.
        """
        contract, case = self.contract, self.case
        if case.kind == "call" or (case.sweep and case.sweep.foremost):
            return False
        if case.further:
            return all(case.shape != shape.complete() for shape in contract.large_shapes)
        is_first = case.kind == "bank" and case.entry < len(contract.shapes)
        return (
            bool(contract.interpreter_shapes)
            and not case.stand_in
            and not is_first
            and case.kind != "refusal"
        )
