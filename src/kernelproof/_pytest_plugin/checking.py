"""The work behind the plugin's tests. It is imported only once there is some."""

import contextlib
import os
import shlex
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pytest

from kernelproof._execution.backends import in_processes
from kernelproof._execution.names import rebase
from kernelproof._model.contract import Contract
from kernelproof._model.result import Result
from kernelproof._pyproject import find_pyproject
from kernelproof._results import files
from kernelproof._running.jobs import Jobs
from kernelproof._running.options import DEFAULT_TIMEOUT, Options
from kernelproof._running.runner import Runner
from kernelproof._running.selection import Selection, select
from kernelproof._schema.project import chosen_bank, rebase_bank, rebase_contract


class Checking:
    """Runs contracts for tests, in the folder where pytest started, or in the project's if that is elsewhere.

    It enters that folder for each piece of work, since a fixture of the project's may have left it.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._option, self._started_in = config.option, config.invocation_params.dir
        elsewhere = not find_pyproject(self._started_in) and find_pyproject(config.rootpath)
        self.folder = elsewhere.parent if elsewhere else self._started_in
        self._ready: dict[tuple[str, str], Result] = {}
        self._jobs: Jobs | None = None
        self._started: dict[tuple[str, str], Contract] = {}
        named = self._option.kernelproof_contract_json
        self.json_path: Path | None = self._started_in / named if named else None
        if self.json_path:
            files.check_writable(self.json_path)

    @cached_property
    def selection(self) -> Selection:
        with contextlib.chdir(self.folder):
            return select(
                [rebase_contract(each, self._started_in) for each in self._option.kernelproof_contract or ()],
                [rebase(each, self._started_in) for each in self._option.kernelproof_kernel or ()],
            )

    @cached_property
    def runner(self) -> Runner:
        bank, timeout = self._option.kernelproof_bank, self._option.kernelproof_kernel_timeout
        if bank and self.folder != self._started_in:
            bank = rebase_bank(bank, self._started_in)
        with contextlib.chdir(self.folder):
            options = Options(
                bank=chosen_bank(bank),
                device=self._option.kernelproof_device,
                cases=self._option.kernelproof_cases,
                seed=self._option.kernelproof_seed,
                timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
                known_failures=not self._option.kernelproof_no_known_failures,
                large=self._option.kernelproof_large,
            )
            return Runner(options, in_processes)

    def result(self, contract: Contract, kernel: str, to_come: Sequence[tuple[Contract, str]]) -> Result:
        """Gives a pair's result. The first call starts all that are `to_come`, to share oracles and cores."""
        if (contract.name, kernel) not in self._ready:
            with contextlib.chdir(self.folder):
                if not self._jobs or (contract.name, kernel) not in self._started:
                    self._start([*to_come, (contract, kernel)], None if to_come else 1)
                assert self._jobs
                results = self._jobs.results(contract)
            if self.folder != self._started_in:
                for case in (case for result in results for case in result.cases if case.repeat):
                    case.repeat = f"(cd {shlex.quote(str(self.folder))} && {case.repeat})"
            self._ready |= {(result.contract, result.kernel): result for result in results}
        return self._ready[contract.name, kernel]

    def _start(self, pairs: list[tuple[Contract, str]], count: int | None) -> None:
        self._started = {(contract.name, kernel): contract for contract, kernel in pairs}
        by_name: dict[str, tuple[Contract, list[str]]] = {}
        for (name, kernel), contract in self._started.items():
            by_name.setdefault(name, (contract, []))[1].append(kernel)
        asked = self._option.kernelproof_jobs
        selection = Selection(list(by_name.values()), (), ())
        self._jobs = Jobs(self.runner, selection, count if asked is None else asked)
        self._jobs.start()

    @property
    def so_far(self) -> list[Result]:
        """Gives every result of this process, with those that an interruption or bad input cut short."""
        return [*self._ready.values(), *(self.runner.unfinished if "runner" in vars(self) else ())]

    @property
    def notes(self) -> dict[str, list[str]]:
        """Gives the notices and caveats that the summary shows beside the results."""
        return {"notices": self.runner.notices, "caveats": self.runner.options.caveats(self.runner.bank)}

    def mutation(self, contract: Contract) -> tuple[list[str], list[str] | None]:
        """Runs the contract's catalogue. Gives the lines of its summary, and its problems if it has any."""
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        from kernelproof._mutation import catalogue, summary

        with contextlib.chdir(self.folder):
            report = catalogue.mutate(contract, self.runner.bank, self.runner.options)
        return list(summary.lines(report)), None if report.holds else list(summary.problems(report))

    def close(self) -> None:
        if self._jobs:
            self._jobs.close()
