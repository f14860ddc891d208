"""The reports of a pytest run, with a row for each contract test and each call of an assertion."""

import contextlib
import shlex
from collections.abc import Generator
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from kernelproof._errors import InputError
from kernelproof._reporting import formats
from kernelproof._reporting.commits import commit_of, place_of
from kernelproof._reporting.single_run import SingleRun
from kernelproof._results import files
from kernelproof._running.assertion import Asserted, observers
from kernelproof._running.selection import BAD_INPUT, NO_EVIDENCE
from kernelproof._text import counted

from .suite import Suite
from .summary import decode, encode

_ASSERTED = pytest.StashKey[list[Asserted]]()


class ReportWriter:
    """Writes the reports. An assertion's result is put on its test's report, which xdist's workers send."""

    def __init__(self, config: pytest.Config, suite: Suite, outputs: dict[str, Path]) -> None:
        self._config, self._suite, self._outputs = config, suite, outputs
        self._run = SingleRun("pytest", shlex.join(["pytest", *config.invocation_params.args]))
        self._asserted: list[Asserted] = []
        self._skipped, self._closing_line = 0, ""
        try:
            files.check_all_writable(list(outputs.values()))
        except InputError as error:
            pytest.exit(str(error), BAD_INPUT)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        observers.append(observer := item.stash.setdefault(_ASSERTED, []).append)
        try:
            return (yield)
        finally:
            observers.remove(observer)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if asserted := item.stash.get(_ASSERTED, []):
            for each in asserted:
                each.result.contract += f" in {item.name}"
            report.kernelproof_asserted = encode(asserted)
            asserted.clear()
        return report

    def pytest_collectreport(self, report: Any) -> None:
        self._skipped += report.skipped

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._skipped += report.skipped and not hasattr(report, "kernelproof_message")
        if hasattr(report, "kernelproof_asserted"):
            self._asserted += decode(report.kernelproof_asserted)

    @pytest.hookimpl(trylast=True)  # after the suite has settled the exit status
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        option, run, summary = self._config.option, self._run, self._suite.summary
        if hasattr(self._config, "workerinput") or option.collectonly or self._suite.had_bad_input:
            return
        for result in summary.results:
            run.add(result, summary.caveats)
        for each in self._asserted:
            run.add(each.result, each.caveats)
        with contextlib.chdir(self._suite.checking.folder) if summary.results else contextlib.nullcontext():
            places = [place_of(result.kernel).absolute() for result in summary.results]
        run.commits = list(map(cache(commit_of), places + [each.place for each in self._asserted]))
        run.omissions += [f"pytest skipped {counted(self._skipped, 'test')}."] * bool(self._skipped)
        is_chosen = option.keyword or option.deselect or getattr(option, "lf", False)
        run.omissions += ["Only some tests were selected."] * bool(is_chosen)
        status = int(session.exitstatus)
        notices = summary.notices + [notice for each in self._asserted for notice in each.notices]
        report = run.report(notices, f"pytest ended with the exit status {status}." if status else None)
        if not status and report.lack:
            self._closing_line, session.exitstatus = report.lack, NO_EVIDENCE
        try:
            formats.write(report, self._outputs)
        except InputError as error:
            self._closing_line, session.exitstatus = f"error: {error}", BAD_INPUT

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._closing_line:
            terminalreporter.write_line(self._closing_line, red=True, bold=True)
