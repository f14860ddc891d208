"""A station runs cases: one in a local campaign, and one for each GPU on Ray."""

import socket
from dataclasses import dataclass, replace
from typing import Any

from kernelproof._errors import InputError
from kernelproof._execution.messages import Environment, Executor, Outcome, Run
from kernelproof._execution.watched_executor import open_executor, take_footprint
from kernelproof._results.model import CaseResult, Result
from kernelproof._running.cases import Case
from kernelproof._running.diagnosis import Suspects, narrow, passing
from kernelproof._running.runner import Options, repeat_command
from kernelproof._running.selection import request_of
from kernelproof._running.setting import Setting, one_blas_thread
from kernelproof._schema.contract import Contract
from kernelproof.fixtures._bank import Bank
from kernelproof.kernels._registry import Unavailable

from .rotation import find_planned

# For a contract's source and a kernel: where the kernel runs, or why it cannot.
Loaded = dict[tuple[str, str], Environment | str]


@dataclass(frozen=True)
class Task:
    """One case, as plain data."""

    contract: str  # its source
    case: str
    bank: str | None  # None for a probe
    kernels: dict[str, Suspects]  # each with the faults that still fit its failures
    in_full: bool = False  # it is to be emulated, however large it is


@dataclass(frozen=True)
class Answer:
    result: CaseResult
    outcome: Outcome  # without its outputs
    environment: Environment
    limits: dict[str, dict[str, float]]
    suspects: Suspects
    footprint: dict[str, str]  # what the kernel has loaded since its last answer
    host: str


class Station:
    def __init__(self, pairs: list[tuple[Contract, list[str]]], banks: list[Bank], options: Options) -> None:
        self._pairs, self._options = pairs, options
        self._contracts = {contract.source: contract for contract, _ in pairs}
        self._banks: dict[str | None, Bank] = {None: banks[0], **{bank.name: bank for bank in banks}}
        self._executors: dict[str, Executor] = {}
        self._serving: dict[str, tuple[str, Environment]] = {}  # by kernel: the contract that it has loaded

    def load(self) -> Loaded:
        """Starts the kernels' processes side by side."""
        for kernel in dict.fromkeys(kernel for _, kernels in self._pairs for kernel in kernels):
            self._executors[kernel] = open_executor(kernel, self._options.device, self._options.timeout)
        loaded: Loaded = {}
        for contract, kernels in self._pairs:
            for kernel in kernels:
                try:
                    loaded[contract.source, kernel] = self._serve(kernel, contract)
                except Unavailable as reason:
                    loaded[contract.source, kernel] = str(reason)
        return loaded

    @one_blas_thread
    def run(self, task: Task) -> dict[str, Answer]:
        setting = self._setting(task)
        try:
            environments = [self._serve(kernel, setting.contract) for kernel in task.kernels]
        except Unavailable as reason:
            raise InputError(
                f"a kernel of {setting.contract.name} can no longer be loaded: {reason}"
            ) from None
        is_forced = task.in_full and setting.job.has_stand_ins
        if is_forced:
            setting.job = replace(setting.job, has_stand_ins=False)
        judged = setting.run(*(self._executors[kernel] for kernel in task.kernels))
        answers = {}
        for kernel, environment, (result, outcome) in zip(task.kernels, environments, judged, strict=True):
            # By default `check` would skip a forced case, so its command names the emulated device.
            place = (
                replace(environment, device=result.emulated) if is_forced and result.emulated else environment
            )
            named = Result(setting.contract.name, kernel, "", "", 0, place)
            bank = self._banks[task.bank]
            result.repeat = repeat_command(setting.contract, named, setting.case, bank, self._options)
            answers[kernel] = Answer(
                result,
                replace(outcome, runs=[Run(run.how, []) for run in outcome.runs]),
                environment,
                _limits(setting.contract, setting.case),
                narrow(task.kernels[kernel], setting, result, outcome),
                take_footprint(self._executors[kernel]),
                socket.gethostname(),
            )
        return answers

    @one_blas_thread
    def passing(self, task: Task, suspects: list[str]) -> list[str]:
        """Those that pass the task's case. No kernel is called."""
        return passing(suspects, self._setting(task))

    def footprint(self, pair: tuple[str, str], keys: list[str]) -> dict[str, str]:
        """Gives what the pair's kernel has loaded so far, and how these keys stand now. It is not called."""
        return take_footprint(self._executors[pair[1]], keys)

    def close(self) -> None:
        for executor in self._executors.values():
            executor.close()

    def _setting(self, task: Task) -> Setting:
        contract = self._contracts[task.contract]
        devices = [self._serving[kernel][1].device for kernel in task.kernels if kernel in self._serving]
        return Setting.of(contract, find_planned(contract, task.case), self._banks[task.bank], devices)

    def _serve(self, kernel: str, contract: Contract) -> Environment:
        if kernel not in self._serving or self._serving[kernel][0] != contract.source:
            self._serving.pop(kernel, None)
            self._serving[kernel] = contract.source, self._executors[kernel].load(request_of(contract))
        return self._serving[kernel][1]


def _limits(contract: Contract, case: Case) -> dict[str, dict[str, float]]:
    """By kind of figure, then by the figure's name."""
    stated: dict[str, Any] = {"implementation": contract.implementation}
    if not case.stand_in:
        stated["quantization"] = contract.quantization
    limits: dict[str, dict[str, float]] = {"envelope": {"outside": 0}}
    for kind, section in stated.items():
        limits[kind] = {
            key.partition("_")[2] or "tolerance_ratio": limit if "_" in key else 1.0
            for key, limit in section.limits(case.shape.input_dtype).items()
        }
    if contract.implementation.byte_identical:
        limits["implementation"]["code_distance"] = 0
    return limits
