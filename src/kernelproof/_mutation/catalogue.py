"""Running the catalogue of faulty and sound kernels on a contract."""

from dataclasses import dataclass, field
from typing import Literal

from kernelproof._checks.thresholds import breaches
from kernelproof._execution.local_executor import LocalExecutor
from kernelproof._execution.machine import select_device
from kernelproof._execution.messages import EMULATED
from kernelproof._results.model import CaseResult
from kernelproof._running.cases import Case, plan
from kernelproof._running.runner import Options, Progress
from kernelproof._running.selection import request_of
from kernelproof._running.setting import Setting, one_blas_thread
from kernelproof._running.variants import variants_of
from kernelproof._schema.contract import Contract
from kernelproof.fixtures._bank import Bank
from kernelproof.kernels._mutants.variant import ZEROS, Variant

BANK_CASES = 2  # or one for each shape, if that is more
_OF_ZEROS = {"rrmse": 1.0, "nmse": 1.0, "cosine": 0.0, "snr_db": 0.0, "weight_rrmse": 1.0}


@dataclass
class Entry:
    """What became of one kernel of the catalogue."""

    name: str
    kind: str
    outcome: Literal["caught", "survived", "raised", "passed", "false-alarm"]
    check: str | None = None
    case: str | None = None
    message: str | None = None
    by_thresholds: bool = False  # the limits alone, on the bank cases, would have failed it


@dataclass
class Report:
    contract: str
    bank: str
    seed: int
    device: str
    mutants: list[Entry] = field(default_factory=list)
    sound: list[Entry] = field(default_factory=list)
    not_applicable: list[str] = field(default_factory=list)  # the same as a sound kernel at these shapes
    idle_thresholds: list[str] = field(default_factory=list)  # those that a result of zeros passes

    @property
    def problems(self) -> list[Entry]:
        return [each for each in self.mutants + self.sound if each.outcome not in ("caught", "passed")]

    @property
    def holds(self) -> bool:
        return not self.problems and not self.idle_thresholds


@one_blas_thread
def mutate(contract: Contract, bank: Bank, options: Options, progress: Progress | None = None) -> Report:
    """Each oracle runs once. A mutant is dropped as soon as both scores are settled for it."""
    count = max(BANK_CASES, len(contract.shapes)) if options.cases is None else options.cases
    cases = [case for case in plan(contract, count, options.seed, options.large) if not case.stand_in]
    cases = [case for case in cases if not (case.sweep and case.sweep.is_tentative)]
    device = select_device(
        options.device
    )  # the catalogue is plain torch, which an emulated GPU leaves to the CPU
    report = Report(contract.name, bank.origin, options.seed, "cpu" if device in EMULATED else device)
    running = _enter(contract, cases, report)
    by_zeros: set[str] = set()
    for done, case in enumerate(cases):
        if progress:
            progress(contract.name, done, len(cases))
        setting = Setting.of(contract, case, bank)
        for variant, entry, executor in running:
            wanted = case.kind == "bank" and (not entry.by_thresholds or entry.name == ZEROS)
            # A kernel that sees values alone learns nothing from a view or a repeat but what it cost.
            behavioural = case.kind in ("state", "views") and variant.by_value and entry.name != "plain"
            if behavioural or (entry.outcome in ("caught", "false-alarm") and not wanted):
                continue
            result, _ = setting.run(executor)[0]
            _record(entry, result)
            if case.kind == "bank" and result.implementation:
                breached = _breached(contract, case, result)
                entry.by_thresholds |= bool(breached)
                by_zeros |= breached if entry.name == ZEROS else set()
    report.idle_thresholds = _idle(contract, by_zeros) if count else []
    return report


def _enter(
    contract: Contract, cases: list[Case], report: Report
) -> list[tuple[Variant, Entry, LocalExecutor]]:
    shapes = [case.shape.complete() for case in cases]
    stated: dict[str, object] = {"refuses": contract.refuses, "layouts": contract.layouts}
    stated["amax_floor"] = contract.numerics.amax_floor
    stated["propagates_nan"] = any(probe.poisons for probe in contract.operation.probes)
    keys = [s.model_dump(exclude_none=True) | {"elements": s.elements()} | stated for s in shapes]
    running = []
    for variant in variants_of(contract, report.device):
        if not any(map(variant.needs, keys)):
            report.not_applicable.append(variant.name)
            continue
        sound = variant.kind == "sound"
        entry = Entry(variant.name, variant.kind, "passed" if sound else "survived")
        (report.sound if sound else report.mutants).append(entry)
        executor = LocalExecutor(variant.kernel, report.device)
        executor.load(request_of(contract))
        running.append((variant, entry, executor))
    return running


def _record(entry: Entry, result: CaseResult) -> None:
    """Neither raising nor the format's own error shows that a check saw a mutant's fault."""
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
