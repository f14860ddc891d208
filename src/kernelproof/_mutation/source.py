"""Mutating a kernel's own source: which small edits does its contract let through?"""

import ast
import os
import re
import shlex
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kernelproof._execution.worker_executor import WorkerExecutor
from kernelproof._results.model import CaseResult, Result
from kernelproof._running.cases import Case, plan
from kernelproof._running.runner import Options, Progress
from kernelproof._running.selection import FAILED, request_of
from kernelproof._running.setting import Setting
from kernelproof._running.trial import Trial
from kernelproof._schema.contract import Contract
from kernelproof.fixtures._bank import Bank
from kernelproof.fixtures._locate import open_bank

from .source_edits import Edit, find_edits
from .source_reach import Module, dotted, reach
from .source_report import EditResult, Fate, SourceReport, show
from .source_worker import EditWorker

__all__ = ["SourceReport", "mutate_source", "show"]

_KEPT_BYTES = 1 << 30  # of operands; cases past this are built again for the edits
# An edit may take this many times as long as the unedited kernel, and on a GPU it must first be compiled.
_SLOWDOWN, _CPU_SECONDS, _GPU_SECONDS = 10, 5, 30
_NO_RESULT: tuple[Fate, ...] = ("raised", "refused", "crashed", "hung")


@dataclass
class _Passed:
    case: Case
    seconds: float
    setting: Setting | None


@dataclass
class _Baseline:
    """What the unedited kernel did."""

    result: Result
    passed: list[_Passed] = field(default_factory=list)
    lines: set[tuple[str, int]] = field(default_factory=set)


def mutate_source(
    contract: Contract, kernel: str, options: Options, progress: Progress | None = None
) -> SourceReport:
    modules, bank = reach(kernel), open_bank(options.bank)
    progress = progress or (lambda name, done, total: None)
    with (
        tempfile.TemporaryDirectory(prefix="kernelproof-") as folder,
        closing(WorkerExecutor(kernel, options.device, options.timeout)) as executor,
    ):
        worker = EditWorker(executor, request_of(contract), [module.path for module in modules], Path(folder))
        result = Result(contract.name, kernel, contract.digest, bank.origin, options.seed)
        result.environment = worker.load_traced()
        baseline = _run_unedited(contract, bank, options, result, executor, progress)
        report = _report(contract, result, bank)
        if result.verdict != "pass":
            return report
        compiled = _compiles(modules)
        edits = {edit: _untried(edit, baseline, compiled) for edit in find_edits(modules)}
        least = _GPU_SECONDS if result.emulated or result.environment.device != "cpu" else _CPU_SECONDS
        for done, passed in enumerate(order := _in_order(baseline.passed)):
            progress(contract.name, done, len(order))
            alive = [edit for edit, its in edits.items() if its.fate == "survived" and its.ran is not False]
            if not alive:
                break
            setting = passed.setting or Setting.of(contract, passed.case, bank)
            executor.timeout = min(options.timeout, least + _SLOWDOWN * passed.seconds)
            for edit in alive:
                _record(edits[edit], worker.run(edit, setting), folder)
    report.edits = sorted(edits.values(), key=lambda edit: (edit.file, edit.line))
    report.conclude()
    report.summary = " ".join([report.summary, *options.caveats(bank)])
    return report


def _run_unedited(
    contract: Contract,
    bank: Bank,
    options: Options,
    result: Result,
    executor: WorkerExecutor,
    progress: Progress,
) -> _Baseline:
    trial, baseline, kept = Trial(result, False), _Baseline(result), 0
    for done, case in enumerate(cases := plan(contract, options.cases, options.seed, options.large)):
        progress(contract.name, done, len(cases))
        if not trial.takes(case):
            continue
        setting = Setting.of(contract, case, bank)
        start = time.monotonic()
        [(judged, outcome)] = setting.run(executor)
        trial.record(case, judged, outcome)
        baseline.lines |= outcome.lines
        if (
            judged.verdict == "pass"
            and case.kind != "refusal"
            and not (case.sweep and case.sweep.is_tentative)
        ):
            kept += sum(np.asarray(each).nbytes for each in setting.operands.arguments.values())
            baseline.passed.append(
                _Passed(case, time.monotonic() - start, setting if kept < _KEPT_BYTES else None)
            )
    trial.finish()
    return baseline


def _in_order(passed: list[_Passed]) -> list[_Passed]:
    """The first probe catches most edits, so it leads. The rest go cheapest first."""
    first = next((each for each in passed if each.case.kind == "probe"), None)
    return sorted(passed, key=lambda each: (each is not first, each.seconds))


def _report(contract: Contract, result: Result, bank: Bank) -> SourceReport:
    report = SourceReport(
        result.contract,
        result.kernel,
        result.contract_hash,
        result.bank,
        result.seed,
        result.environment,
        emulated=result.emulated,
        cases=result.count("pass"),
        skipped_cases=result.count("skipped"),
        notices=[bank.notice] if bank.notice else [],
    )
    if result.verdict == "skipped":
        report.summary = f"No evidence: the unedited kernel was not checked in full: {result.unchecked}"
    elif bad := next((case for case in result.cases if case.findings), None):
        command = ["kernelproof", "check", contract.source, "--kernel", result.kernel, "--bank", bank.name]
        report.status = FAILED
        report.summary = (
            f"The unedited kernel does not pass, so no edit was tried.\n{bad.id}: {bad.findings[0].message}\n"
            f"See: {shlex.join([*command, '--seed', str(result.seed)])}"
        )
    return report


def _compiles(modules: list[Module]) -> bool:
    """Under torch.compile or TorchScript, any line may take effect without Python running it."""
    used = {name for module in modules for node in ast.walk(module.tree) for name in dotted(node)}
    return not used.isdisjoint({"compile", "script"})


def _untried(edit: Edit, baseline: _Baseline, compiled: bool) -> EditResult:
    path = edit.module.path
    seen = any((str(path), line) in baseline.lines for line in edit.lines)
    hidden = compiled or edit.decorated
    file = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    ran = None if hidden and not seen else seen
    return EditResult(file, edit.node.lineno, edit.kind, edit.before, edit.after, ran)


def _record(edit: EditResult, result: CaseResult, folder: str) -> None:
    if not result.findings:  # a case that was skipped has not caught it either
        return
    edit.case = result.id
    finding = min(result.findings, key=lambda finding: finding.check in _NO_RESULT)
    edit.fate = next((fate for fate in _NO_RESULT if fate == finding.check), "caught")
    edit.check, edit.message = finding.check, re.sub(rf" at {re.escape(folder)}.*?:\d+", "", finding.message)
