"""The plugin's hooks and fixtures. A run with none of its tests imports nothing heavy."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from kernelproof._errors import InputError
from kernelproof._pyproject import find_pyproject

from . import options
from .collection import DefaultTests

if TYPE_CHECKING:
    from .checking import Checking
    from .summary import Summary

_CONTRACT, _MUTATION = "check_contract", "check_mutation"
_MESSAGE, _ON_SYNTHETIC = pytest.StashKey[str](), pytest.StashKey[bool]()


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._is_worker = config, hasattr(config, "workerinput")
        self._pyproject = find_pyproject(config.invocation_params.dir) or find_pyproject(config.rootpath)
        self._named = bool(config.option.kernelproof_kernel or config.option.kernelproof_contract)
        self._written: set[str] = set()  # the fixtures that a collected test takes
        self._selected: list[tuple[str, str]] = []
        self._closing_line: str | None = None
        self._stopped = self._bad_input = False

    @cached_property
    def checking(self) -> "Checking":
        from .checking import Checking

        return Checking(self._config)

    @cached_property
    def summary(self) -> "Summary":
        from .summary import Summary

        return Summary()

    @property
    def had_bad_input(self) -> bool:
        return self._bad_input or bool(self.summary.bad_input)

    def pytest_sessionstart(self) -> None:
        """Finds bad input before any worker of xdist starts."""
        if self._wants("contract") or self._wants("mutation"):
            with self._bad_input_ends_the_run():
                _ = self.checking.selection

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> DefaultTests | None:
        """Collects the default tests when one is run by its id."""
        if file_path == self._pyproject and parent.session.isinitpath(file_path):
            return DefaultTests.from_parent(parent, path=file_path, wanted=lambda kind: True)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Session) and report.passed:
            report.result.append(
                DefaultTests.from_parent(
                    collector,
                    path=self._pyproject or self._config.rootpath / "pyproject.toml",
                    nodeid="pyproject.toml" if self._pyproject else "kernelproof",
                    wanted=lambda kind: f"check_{kind}" not in self._written and self._wants(kind),
                )
            )
        return report

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        for fixture in {_CONTRACT, _MUTATION}.intersection(metafunc.fixturenames):
            self._written.add(fixture)
            with self._bad_input_ends_the_run():
                selection = self.checking.selection
            pairs = [
                pytest.param((contract, kernel), id=f"{contract.name}-{kernel}", marks=pytest.mark.contract)
                for contract, kernels in selection.pairs
                for kernel in kernels
            ]
            contracts = [pytest.param(c, id=c.name, marks=pytest.mark.mutation) for c in selection.contracts]
            metafunc.parametrize(fixture, pairs if fixture == _CONTRACT else contracts, indirect=True)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Deselects the mutation tests unless they were asked for, since they take many minutes."""
        if not self._wants("mutation") and (left_out := [each for each in items if _param(each, _MUTATION)]):
            self._config.hook.pytest_deselected(items=left_out)
            items[:] = [item for item in items if not _param(item, _MUTATION)]

    @pytest.fixture
    def check_mutation(self, request: pytest.FixtureRequest) -> Callable[[], None]:
        """Call it to run the catalogue of faulty and sound kernels on this test's contract."""
        from kernelproof._results.terminal import printable

        def check() -> None:
            __tracebackhide__ = True
            with self._bad_input_ends_the_run(request.node):
                lines, problems = self.checking.mutation(request.param)
            _attach(request.node, mutation_lines=lines, **self.checking.notes)
            if problems is not None:
                pytest.fail(printable("\n".join(problems)), pytrace=False)

        return check

    @pytest.fixture
    def check_contract(self, request: pytest.FixtureRequest) -> Callable[[], None]:
        """Call it to hold this test's kernel to this test's contract."""
        from kernelproof._results.terminal import explain, printable

        def check() -> None:
            __tracebackhide__ = True
            contract, kernel = request.param
            items = [] if self._is_worker else request.session.items  # other workers may be given them
            to_come = [
                pair for item in items if (pair := _param(item, _CONTRACT)) and not _is_marked_off(item)
            ]
            with self._bad_input_ends_the_run(request.node):
                result = self.checking.result(contract, kernel, to_come)
            _attach(request.node, result=result, **self.checking.notes)
            if result.status == "skipped":
                pytest.skip(printable(str(result.unchecked)))
            if result.known:
                pytest.xfail(printable(next(case.reason or "" for case in result.cases if case.known)))
            if result.verdict != "pass":
                pytest.fail(f"{result.verdict}: {explain(result)}", pytrace=False)

        return check

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "setup" and (pair := _param(item, _CONTRACT)):
            report.kernelproof_pair = [pair[0].name, pair[1]]
        if report.when == "call" and _MESSAGE in item.stash:
            report.kernelproof_message = item.stash[_MESSAGE]
            report.kernelproof_synthetic = item.stash[_ON_SYNTHETIC]
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any) -> tuple[str, str, str] | None:
        """Makes pytest's last line count the passes on synthetic weights that nobody asked for."""
        if report.passed and getattr(report, "kernelproof_synthetic", False):
            return "passed on synthetic weights", ".", "PASSED"
        return None

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Notes an interruption. Pytest also calls this when bad input ends the run."""
        self._stopped = excinfo.type is KeyboardInterrupt

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, "kernelproof_pair"):
            self._selected.append(tuple(report.kernelproof_pair))
        if hasattr(report, "kernelproof_message") and not self._is_worker:
            self.summary.add(report.kernelproof_message)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if "checking" in vars(self):
            self.checking.close()
        option = self._config.option
        owed = self._selected or option.kernelproof_kernel or (self._named and not self._wants("mutation"))
        if self._is_worker or option.collectonly or option.setuponly or not (owed or "summary" in vars(self)):
            return
        from kernelproof._running.selection import BAD_INPUT, FAILED, NO_EVIDENCE

        if self._stopped or self._bad_input:
            self.summary.add_cut_short(self.checking.so_far)
        if self._stopped:
            self._closing_line = "Stopped before the end."
            if self.summary.results:
                pairs = self.checking.selection.pairs
                self.summary.add_cut_short(self.checking.runner.not_begun(pairs, self.summary.results))
        elif self.summary.bad_input:
            self._closing_line, session.exitstatus = f"error: {self.summary.bad_input}", BAD_INPUT
        elif session.exitstatus == 0 and any(r.status in ("fail", "error") for r in self.summary.results):
            self._closing_line = "A kernel failed. No mark excuses that, but an entry of known_failures can."
            session.exitstatus = FAILED
        elif owed and session.exitstatus == 0:
            self._closing_line = self.summary.lacks_evidence(
                self.checking.selection, self._selected, self._named
            )
            session.exitstatus = NO_EVIDENCE if self._closing_line else 0
        if self.checking.json_path and not self.had_bad_input:
            self.summary.write_json(self.checking.json_path, int(session.exitstatus))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if "summary" not in vars(self):
            return
        from kernelproof._results.terminal import printable

        for title, text in self.summary.sections().items():
            terminalreporter.section(title)
            terminalreporter.write(text)
        for name in self._config.stash.get(options.TAKEN, ()):
            line = f"{name} is this project's option, so it was ignored: use {options.PREFIX}{name[2:]}."
            terminalreporter.write_line(line, yellow=True)
        for caveat in self.summary.caveats:
            terminalreporter.write_line(caveat, yellow=True, bold=True)
        if self._closing_line:
            terminalreporter.write_line(printable(self._closing_line), red=True, bold=True)

    def _wants(self, kind: str) -> bool:
        """Says whether these tests run. A whole project's run, or a named kernel, takes contract tests."""
        config = self._config
        if options.mentions(config.option.markexpr, kind):
            return True
        if kind == "mutation":
            return False
        paths = config.args if config.args_source == config.ArgsSource.ARGS else ["."]
        folders = [(config.invocation_params.dir / each).resolve() for each in paths]
        whole = self._pyproject and self._pyproject.parent.resolve() in folders
        return self._named or bool(whole and self._has_kernels)

    @cached_property
    def _has_kernels(self) -> bool:
        from kernelproof._schema.project import current_project

        with self._bad_input_ends_the_run():
            return bool(current_project().kernels)

    @contextmanager
    def _bad_input_ends_the_run(self, item: pytest.Item | None = None) -> Iterator[None]:
        from kernelproof._results.terminal import printable
        from kernelproof._running.selection import BAD_INPUT

        try:
            yield
        except InputError as error:
            if self._is_worker and item:  # xdist would take an exit for a crash
                _attach(item, bad_input=str(error))
                raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
            self._bad_input = True
            pytest.exit(printable(str(error)), BAD_INPUT)


def _param(item: pytest.Item, fixture: str) -> Any:
    return item.callspec.params.get(fixture) if hasattr(item, "callspec") else None


def _is_marked_off(item: pytest.Item) -> bool:
    return any(item.get_closest_marker(name) for name in ("skip", "skipif"))


def _attach(item: pytest.Item, **found: Any) -> None:
    """Keeps what a test found, to go on its report and from there to the summary."""
    from kernelproof._running.options import ON_SYNTHETIC

    from .summary import Message, encode

    item.stash[_ON_SYNTHETIC] = ON_SYNTHETIC in found.get("caveats", ())
    item.stash[_MESSAGE] = encode(Message(**found))
