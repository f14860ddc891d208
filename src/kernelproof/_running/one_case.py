"""Running one case on several kernels, which share its operands and its oracle."""

from kernelproof._checks.figures import quantization_figures
from kernelproof._checks.judge import Standard, conclude, judge, judge_refusal
from kernelproof._execution.messages import Executor, Job, Outcome
from kernelproof._results.model import CaseResult
from kernelproof._schema.contract import Contract
from kernelproof.fixtures._bank import Bank
from kernelproof.operations._operation import Operands

from .cases import Case, build, numerics_of, other_contents


def run_case(
    contract: Contract, case: Case, bank: Bank, executors: dict[str, Executor]
) -> dict[str, tuple[CaseResult, Outcome]]:
    operands = build(contract, case, bank)
    job = Job(
        operands.arguments,
        contract.operation.in_place,
        views=case.kind == "views",
        other_contents=other_contents(contract, case) if case.kind == "state" else None,
        deterministic=contract.deterministic,
    )
    for executor in executors.values():
        executor.submit(job)
    try:
        standard = None if case.kind == "refusal" else _standard(contract, case, operands)
    finally:
        outcomes = {kernel: executor.collect() for kernel, executor in executors.items()}
    results = {}
    for kernel, outcome in outcomes.items():
        result = CaseResult(case.id, "skipped", "probe")
        if origin := operands.provenance:
            result.source, result.weights, result.activations = (
                origin.source,
                origin.weights,
                origin.activations,
            )
        if standard is None:
            judge_refusal(result, outcome, case.name)
        elif outcome.runs or outcome.violations or outcome.status == "refused":
            judge(result, outcome, standard)
        else:
            conclude(result, outcome)
        results[kernel] = result, outcome
    return results


def _standard(contract: Contract, case: Case, operands: Operands) -> Standard:
    operation, numerics, from_bank = contract.operation, numerics_of(contract, case), case.kind == "bank"
    reference = operation.expect(operands.arguments, numerics)
    lost = {}
    if from_bank and operation.quantization:
        gated = contract.quantization.max_weight_rrmse is not None
        lost = quantization_figures(operation.quantization(operands, reference, numerics), gated)
    # Over a stand-in's few outputs, quantization error is too noisy to gate.
    return Standard(
        contract, case.shape.input_dtype, reference, from_bank, lost, from_bank and not case.stand_in
    )
