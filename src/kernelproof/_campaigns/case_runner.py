"""Handing a campaign's tasks to the run loop: in this process, or on Ray in one worker for each GPU."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelproof._execution.watched_executor import in_watched_processes, take_footprint
from kernelproof._model.contract import Contract
from kernelproof._model.environment import Environment
from kernelproof._model.job import Attempt, Outcome
from kernelproof._model.result import CaseResult
from kernelproof._running.diagnosis import Leads, Suspects, diagnose, passing
from kernelproof._running.options import Options
from kernelproof._running.prepared import PreparedCase, one_blas_thread
from kernelproof._running.runner import Answer, Runner
from kernelproof.fixtures._bank import Bank

from .rotation import find_planned

# For a contract's source and a kernel: where the kernel runs, or why it cannot.
Loaded = dict[tuple[str, str], Environment | str]


@dataclass(frozen=True)
class Task:
    """One case with the kernels that are to run it, as plain data that can go to another machine."""

    contract: str  # its source
    case: str
    bank: str | None  # None for a probe
    kernels: dict[str, Leads]  # each with what its failures have shown
    in_full: bool = False  # it is to be emulated, however large it is


@dataclass(frozen=True)
class Reply:
    """What a campaign keeps of a kernel's answer."""

    result: CaseResult
    outcome: Outcome  # without its outputs
    environment: Environment
    suspects: Suspects
    footprint: dict[str, str]  # what the kernel has loaded since its last answer
    host: str


Promise = Callable[[], dict[str, Reply]]  # waits for a task's answers


class Stopped(Exception):
    """The run cannot go on now, and stays unfinished."""


class CaseRunner:
    window = 1  # how many tasks it can usefully be given ahead

    def __init__(self, pairs: list[tuple[Contract, list[str]]], banks: list[Bank], options: Options) -> None:
        self._pairs, self._contracts = pairs, {contract.source: contract for contract, _ in pairs}
        self._banks: dict[str | None, Bank] = {None: banks[0], **{bank.name: bank for bank in banks}}
        self._runner = Runner(options, in_watched_processes, banks[0])

    def load(self) -> Loaded:
        """Starts the kernels' processes side by side."""
        pairs = [(contract, kernel) for contract, kernels in self._pairs for kernel in kernels]
        for _, kernel in pairs:
            self._runner.executor(kernel)
        blanks = {
            (contract.source, kernel): self._runner.load(kernel, contract) for contract, kernel in pairs
        }
        return {pair: blank.environment or str(blank.reason) for pair, blank in blanks.items()}

    def submit(self, task: Task) -> Promise:
        return lambda: self.run(task)

    @one_blas_thread
    def run(self, task: Task) -> dict[str, Reply]:
        prepared = self._build(task)
        if is_forced := task.in_full and prepared.job.has_stand_ins:
            prepared.job = replace(prepared.job, has_stand_ins=False)
        answers = self._runner.call(prepared, list(task.kernels))
        return {answer.kernel: self._reply(task, answer, is_forced) for answer in answers}

    @one_blas_thread
    def passing(self, task: Task, suspects: list[str]) -> list[str]:
        """Gives the suspected faults that pass the task's case. No kernel is called."""
        return passing(suspects, self._build(task))

    def footprint(self, pair: tuple[str, str], keys: list[str]) -> dict[str, str]:
        """Gives what a kernel has loaded so far, and the present value of these keys, without calling it."""
        return take_footprint(self._runner.executor(pair[1]), keys)

    def close(self) -> None:
        self._runner.close()

    def _build(self, task: Task) -> PreparedCase:
        contract, bank = self._contracts[task.contract], self._banks[task.bank]
        return self._runner.build(contract, find_planned(contract, task.case), list(task.kernels), bank)

    def _reply(self, task: Task, answer: Answer, is_forced: bool) -> Reply:
        kernel, result, outcome = answer.kernel, answer.result, answer.outcome
        contract, case, bank = answer.prepared.contract, answer.prepared.case, self._banks[task.bank]
        # By default `check` would skip a forced case, so its command names the emulated device.
        device = result.emulated if is_forced and result.emulated else answer.environment.device
        result.repeat = self._runner.options.repeat_command(contract, kernel, case, bank, device)
        return Reply(
            result,
            replace(outcome, runs=[Attempt(run.how, []) for run in outcome.runs]),
            answer.environment,
            diagnose(task.kernels[kernel], answer.prepared, result, outcome).suspects,
            take_footprint(self._runner.executor(kernel)),
            socket.gethostname(),
        )
