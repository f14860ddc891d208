"""Running the catalogue of faulty and sound kernels on a contract."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from kernelproof._checks.thresholds import breaches
from kernelproof._execution.backends import in_this_process
from kernelproof._execution.machine import select_device
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.environment import EMULATED
from kernelproof._model.job import Outcome
from kernelproof._model.result import CaseResult
from kernelproof._running.cases import plan
from kernelproof._running.mutants import mutants_of
from kernelproof._running.options import Options
from kernelproof._running.prepared import one_blas_thread
from kernelproof._running.runner import Progress, Runner
from kernelproof._running.scale_rules import keep_to_one_rule
from kernelproof.fixtures._bank import Bank
from kernelproof.kernels._mutants.mutant import ZEROS, Mutant

BANK_CASES = 2  # or one for each shape, if that is more
_OF_ZEROS = {"rrmse": 1.0, "nmse": 1.0, "cosine": 0.0, "snr_db": 0.0, "weight_rrmse": 1.0}


@dataclass
class MutantResult:
    """What became of one kernel of the catalogue."""

    name: str
    kind: str
    outcome: Literal["caught", "survived", "raised", "passed", "false-alarm"]
    check: str | None = None
    case: str | None = None
    message: str | None = None
    by_thresholds: bool = False  # the limits alone, on the bank cases, would have failed it


@dataclass
class CatalogueReport:
    contract: str
    bank: str
    seed: int
    device: str
    mutants: list[MutantResult] = field(default_factory=list)
    sound: list[MutantResult] = field(default_factory=list)
    not_applicable: list[str] = field(default_factory=list)  # the same as a sound kernel at these shapes
    idle_thresholds: list[str] = field(default_factory=list)  # those that a result of zeros passes

    @property
    def problems(self) -> list[MutantResult]:
        return [each for each in self.mutants + self.sound if each.outcome not in ("caught", "passed")]

    @property
    def holds(self) -> bool:
        return not self.problems and not self.idle_thresholds


@dataclass
class _MutantTracker:
    """Tracks one kernel of the catalogue. A mutant is dropped as soon as both scores are settled for it."""

    contract: Contract
    mutant: Mutant
    entry: MutantResult
    breached: set[str] = field(default_factory=set)  # the thresholds, on any bank case
    scale_rules: dict[str, object] = field(default_factory=dict)

    def calls(self, case: Case) -> bool:
        entry = self.entry
        if case.kind == "bank" and (not entry.by_thresholds or entry.name == ZEROS):
            return True
        # A kernel that sees values alone learns nothing from a view or a repeat but what it cost.
        is_idle = case.kind in ("state", "views") and self.mutant.by_value and entry.name != "plain"
        return not is_idle and entry.outcome not in ("caught", "false-alarm")

    takes = calls

    def record(self, case: Case, result: CaseResult, outcome: Outcome) -> CaseResult:
        keep_to_one_rule(self.scale_rules, result)
        _record(self.entry, result)
        if case.kind == "bank" and result.implementation:
            self.breached |= _breached(self.contract, case, result)
            self.entry.by_thresholds = bool(self.breached)
        return result


@one_blas_thread
def mutate(
    contract: Contract, bank: Bank, options: Options, progress: Progress | None = None
) -> CatalogueReport:
    count = max(BANK_CASES, len(contract.shapes)) if options.cases is None else options.cases
    cases = [case for case in plan(contract, count, options.seed, options.large) if not case.stand_in]
    cases = [case for case in cases if not (case.sweep and case.sweep.is_tentative)]
    # The catalogue is plain torch, which an emulated GPU leaves to the CPU.
    device = select_device(options.device)
    report = CatalogueReport(
        contract.name, bank.origin, options.seed, "cpu" if device in EMULATED else device
    )
    # Two of them may have one name.
    trackers = {f"mutant {i}": each for i, each in enumerate(_trackers(contract, cases, report))}
    backends = in_this_process({name: each.mutant.kernel for name, each in trackers.items()})
    with Runner(replace(options, device=report.device), backends, bank) as runner:
        for _ in runner.answers(contract, trackers, cases, progress):
            pass
    by_zeros = next((each.breached for each in trackers.values() if each.entry.name == ZEROS), set())
    report.idle_thresholds = _idle(contract, by_zeros) if count else []
    return report


def _trackers(contract: Contract, cases: list[Case], report: CatalogueReport) -> Iterator[_MutantTracker]:
    shapes = [case.shape.complete() for case in cases]
    stated: dict[str, object] = {"refuses": contract.refuses, "layouts": contract.layouts}
    stated["amax_floor"] = contract.numerics.amax_floor
    stated["propagates_nan"] = any(probe.poisons for probe in contract.operation.probes)
    keys = [s.model_dump(exclude_none=True) | {"elements": s.elements()} | stated for s in shapes]
    for mutant in mutants_of(contract, report.device):
        if not any(map(mutant.needs, keys)):
            report.not_applicable.append(mutant.name)
            continue
        sound = mutant.kind == "sound"
        entry = MutantResult(mutant.name, mutant.kind, "passed" if sound else "survived")
        (report.sound if sound else report.mutants).append(entry)
        yield _MutantTracker(contract, mutant, entry)


def _record(entry: MutantResult, result: CaseResult) -> None:
    """Notes what a case showed. Neither an exception nor the format's own error catches a mutant."""
    if entry.outcome in ("caught", "false-alarm") or not result.findings:
        return
    own = [each for each in result.findings if not each.check.startswith("quantization")]
    seen = [each for each in own if each.check not in ("raised", "refused")]
    if entry.kind == "sound":
        entry.outcome = "false-alarm"
    elif own:
        entry.outcome = "caught" if seen else "raised"
    else:
        return
    finding = (seen or result.findings)[0]
    entry.check, entry.case, entry.message = finding.check, result.id, finding.message


def _breached(contract: Contract, case: Case, result: CaseResult) -> set[str]:
    limits = contract.implementation.limits(case.shape.input_dtype)
    found = {each.check for each in breaches(result.implementation, limits, "implementation")}
    if contract.implementation.byte_identical and any(f.check == "byte_identical" for f in result.findings):
        found.add("implementation.byte_identical")
    return found


def _idle(contract: Contract, by_zeros: set[str]) -> list[str]:
    dtype = contract.shapes[0].input_dtype
    lost = contract.quantization.limits(dtype)
    stated = [f"implementation.{key}" for key in contract.implementation.limits(dtype)]
    stated += [f"quantization.{key}" for key in lost]
    failed = by_zeros | {each.check for each in breaches(_OF_ZEROS, lost, "quantization")}
    return [key for key in stated if key.replace(".atol", ".rtol") not in failed]
