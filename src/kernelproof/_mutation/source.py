"""Finding the small edits of a kernel's own source that its contract lets through."""

import ast
import os
import re
import shlex
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernelproof._execution.worker_executor import WorkerExecutor
from kernelproof._model.case import Case
from kernelproof._model.contract import Contract
from kernelproof._model.result import CaseResult, Result
from kernelproof._running.options import Options
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.runner import Answer, Progress, Runner
from kernelproof._running.selection import FAILED
from kernelproof.fixtures._bank import Bank

from .source_edits import Edit, find_edits
from .source_reach import Module, dotted, reach
from .source_report import EditResult, Fate, SourceReport
from .source_worker import EditWorker

_KEPT_BYTES = 1 << 30  # of operands; cases past this are built again for the edits
# An edit may take this many times as long as the unedited kernel, and on a GPU it must first be compiled.
_SLOWDOWN, _CPU_SECONDS, _GPU_SECONDS = 10, 5, 30
_NO_RESULT: tuple[Fate, ...] = ("raised", "refused", "crashed", "hung")


@dataclass
class _Passed:
    case: Case
    seconds: float
    prepared: PreparedCase | None


def mutate_source(
    contract: Contract, kernel: str, options: Options, progress: Progress | None = None
) -> SourceReport:
    modules = reach(kernel)
    with (
        tempfile.TemporaryDirectory(prefix="kernelproof-") as folder,
        Runner(options, WorkerExecutor) as runner,
    ):
        worker = EditWorker(runner, kernel, [module.path for module in modules], Path(folder))
        trial, lines = runner.trial(kernel, contract), set[tuple[str, int]]()
        order = _in_order(
            _passed(runner.answers(contract, {kernel: trial}, runner.cases(contract), progress), lines)
        )
        result = trial.finish()
        report = _report(contract, result, runner.bank)
        if result.verdict != "pass" or not result.environment:
            return report
        compiled = _compiles(modules)
        edits = {edit: _untried(edit, lines, compiled) for edit in find_edits(modules)}
        least = _GPU_SECONDS if result.emulated or result.environment.device != "cpu" else _CPU_SECONDS
        for done, passed in enumerate(order):
            if progress:
                progress(contract.name, done, len(order))
            alive = [edit for edit, its in edits.items() if its.fate == "survived" and its.ran is not False]
            if not alive:
                break
            prepared = passed.prepared or PreparedCase.of(contract, passed.case, runner.bank)
            worker.executor.timeout = min(options.timeout, least + _SLOWDOWN * passed.seconds)
            for edit in alive:
                _record(edits[edit], worker.run(edit, prepared), folder)
    report.edits = sorted(edits.values(), key=lambda edit: (edit.file, edit.line))
    report.conclude()
    report.summary = " ".join([report.summary, *options.caveats(runner.bank)])
    return report


def _passed(answers: Iterable[Answer], lines: set[tuple[str, int]]) -> list[_Passed]:
    """Gives the cases on which to try edits, and adds the lines that the unedited kernel ran to `lines`."""
    passed, kept = [], 0
    for answer in answers:
        lines |= answer.outcome.lines
        prepared, case = answer.prepared, answer.prepared.case
        if (
            answer.result.verdict == "pass"
            and case.kind != "refusal"
            and not (case.sweep and case.sweep.is_tentative)
        ):
            kept += sum(getattr(each, "nbytes", 0) for each in prepared.operands.arguments.values())
            passed.append(_Passed(case, answer.seconds, prepared if kept < _KEPT_BYTES else None))
    return passed


def _in_order(passed: list[_Passed]) -> list[_Passed]:
    """Puts the first probe first, since it catches most edits, and then the cheapest cases."""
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
    """Says whether torch.compile or TorchScript is used, under which lines act that Python never runs."""
    used = {name for module in modules for node in ast.walk(module.tree) for name in dotted(node)}
    return not used.isdisjoint({"compile", "script"})


def _untried(edit: Edit, lines: set[tuple[str, int]], compiled: bool) -> EditResult:
    path = edit.module.path
    seen = any((str(path), line) in lines for line in edit.lines)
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
