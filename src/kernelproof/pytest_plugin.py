"""The pytest plugin. Load it with `-p kernelproof.pytest_plugin`; nothing in this module is for importing.

A test that takes the fixture `check_contract` runs once for each contract and kernel, and one that takes
`check_mutation` once for each contract.
"""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console

from kernelproof._cli import files
from kernelproof._errors import InputError
from kernelproof._results import terminal
from kernelproof._results.json_report import to_json
from kernelproof._results.model import Result
from kernelproof._running.runner import DEFAULT_TIMEOUT, Options, Runner
from kernelproof._running.selection import BAD_INPUT, NO_EVIDENCE, Selection, select
from kernelproof._schema.contract import Contract

__all__: list[str] = []
_FIXTURE, _MUTATION = "check_contract", "check_mutation"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kernelproof").addoption
    add("--contract", action="append", default=[], help="a built-in contract or a TOML file; repeatable")
    add(
        "--kernel", action="append", default=[], help="a built-in kernel, FILE.py:FUNCTION or MODULE:FUNCTION"
    )
    add("--bank", help="a safetensors file or folder, a hub id, or `synthetic`")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--cases", type=int, help="how many bank cases for each contract")
    add("--seed", type=int, default=0, help="another seed takes other weights and other probes")
    add(
        "--kernel-timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        help="seconds that one call of a kernel may take",
    )
    add("--no-known-failures", action="store_true", help="count known failures as failures")
    add("--large", action="store_true", help="also try offsets past 2^31; needs tens of GB of memory")
    add("--contract-json", metavar="OUT", help="also write the results as JSON")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "contract: holds a kernel to a kernelproof contract")
    config.addinivalue_line(
        "markers", "mutation: runs faulty and sound kernels on a contract; only when selected"
    )
    config.pluginmanager.register(_Suite(config), "kernelproof-suite")


@contextmanager
def _bad_input_ends_the_run() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        pytest.exit(terminal.printable(str(error)), BAD_INPUT)


class _Suite:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._selection: Selection | None = None
        self._runner: Runner | None = None
        self._ready: dict[tuple[str, str], Result] = {}
        self._reported: list[Result] = []
        self._mutation_lines: list[str] = []
        self._selected = False
        self._passed: list[tuple[str, str]] = []
        self._no_evidence: str | None = None

    @property
    def selection(self) -> Selection:
        if self._selection is None:
            with _bad_input_ends_the_run():
                self._selection = select(self._config.option.contract, self._config.option.kernel)
        return self._selection

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            option = self._config.option
            if option.contract_json:
                files.check_writable(self._json_path())
            known = not option.no_known_failures
            self._runner = Runner(
                Options(
                    option.bank,
                    option.device,
                    option.cases,
                    option.seed,
                    None,
                    option.kernel_timeout,
                    known,
                    option.large,
                )
            )
        return self._runner

    def pytest_sessionstart(self) -> None:
        option = self._config.option
        if option.kernel or (option.contract and "mutation" not in option.markexpr):
            self._selected = bool(self.selection.pairs)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if _FIXTURE in metafunc.fixturenames:
            pairs = [
                pytest.param((contract, kernel), id=f"{contract.name}-{kernel}", marks=pytest.mark.contract)
                for contract, kernels in self.selection.pairs
                for kernel in kernels
            ]
            metafunc.parametrize(_FIXTURE, pairs, indirect=True)
        if _MUTATION in metafunc.fixturenames:
            marked = [pytest.param(c, id=c.name, marks=pytest.mark.mutation) for c, _ in self.selection.pairs]
            metafunc.parametrize(_MUTATION, marked, indirect=True)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Mutation takes many minutes, so it waits to be asked for."""
        if "mutation" not in self._config.option.markexpr:
            left_out = [item for item in items if _MUTATION in getattr(item, "fixturenames", ())]
            self._config.hook.pytest_deselected(items=left_out)
            items[:] = [item for item in items if _MUTATION not in getattr(item, "fixturenames", ())]

    @pytest.fixture
    def check_mutation(self, request: pytest.FixtureRequest) -> Callable[[], None]:
        """Call it to run the catalogue of faulty and sound kernels on this test's contract."""
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        from kernelproof._mutation import catalogue, summary

        def check() -> None:
            __tracebackhide__ = True
            with _bad_input_ends_the_run():
                report = catalogue.mutate(request.param, self.runner.bank, self.runner.options)
            self._mutation_lines += summary.lines(report)
            if not report.holds:
                pytest.fail(terminal.printable("\n".join(summary.problems(report))), pytrace=False)

        return check

    @pytest.fixture
    def check_contract(self, request: pytest.FixtureRequest) -> Callable[[], None]:
        """Call it to hold this test's kernel to this test's contract."""

        def check() -> None:
            __tracebackhide__ = True
            with _bad_input_ends_the_run():
                result = self._result(request.param[0], request.param[1], request.session)
            self._reported.append(result)
            if result.verdict == "skipped":
                pytest.skip(terminal.printable(result.reason or "no case ran"))
            if result.known:
                pytest.xfail(next(case.reason or "" for case in result.cases if case.known))
            if result.verdict != "pass":
                pytest.fail(f"{result.verdict}: {terminal.explain(result)}", pytrace=False)

        return check

    def _result(self, contract: Contract, kernel: str, session: pytest.Session) -> Result:
        """A contract's first test runs all its selected kernels, so that they share the oracle's work."""
        if (contract.name, kernel) not in self._ready:
            pairs: list[Any] = [
                item.callspec.params.get(_FIXTURE) for item in session.items if hasattr(item, "callspec")
            ]
            kernels = list(dict.fromkeys(pair[1] for pair in pairs if pair and pair[0] is contract))
            self.runner.prepare(Selection([(contract, kernels)], (), ()))
            self._ready |= {(r.contract, r.kernel): r for r in self.runner.run(contract, kernels)}
        return self._ready[contract.name, kernel]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Counted from reports, which also arrive from the workers of pytest-xdist."""
        pair: Any = dict(report.user_properties).get("kernelproof")
        if pair:
            self._selected = True
            if report.when == "call" and (report.passed or hasattr(report, "wasxfail")):
                self._passed.append(tuple(pair))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if _FIXTURE in getattr(item, "fixturenames", ()):
            contract, kernel = item.callspec.params[_FIXTURE]  # type: ignore[attr-defined]
            item.user_properties.append(("kernelproof", [contract.name, kernel]))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._runner:
            self._runner.close()
            if self._config.option.contract_json and self._reported:
                files.write(self._json_path(), to_json(self._reported, self._runner.notices).encode())
        only_looking = self._config.option.collectonly or self._config.option.setuponly
        if self._selected and session.exitstatus == 0 and not only_looking:
            self._no_evidence = self.selection.lacks_evidence(self._passed)
            if self._no_evidence:
                session.exitstatus = NO_EVIDENCE

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._runner and self._reported:
            text = io.StringIO()
            terminal.show(Console(file=text), self._reported, self._runner.notices, failures=False)
            terminalreporter.section("kernelproof")
            terminalreporter.write(text.getvalue())
        if self._runner and self._mutation_lines:
            terminalreporter.section("kernelproof mutation")
            terminalreporter.write_line(
                terminal.printable("\n".join(self._mutation_lines + self._runner.notices))
            )
        if self._no_evidence:
            terminalreporter.write_line(terminal.printable(self._no_evidence), red=True, bold=True)

    def _json_path(self) -> Path:
        return self._config.invocation_params.dir / self._config.option.contract_json
