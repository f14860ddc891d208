"""Running several contracts at once, each in a forked copy of the run loop."""

import os
import signal
import sys
import traceback
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Self, cast

from kernelproof._errors import InputError
from kernelproof._execution.supervisor import end_with_parent
from kernelproof._model.contract import Contract
from kernelproof._model.result import Result

from .runner import Progress, Runner
from .selection import Selection
from .sharing import share


@dataclass
class _Ending:
    """How one contract's run ended."""

    source: str
    results: list[Result]
    notices: list[str] = field(default_factory=list)
    error: BaseException | None = None


class Jobs:
    """Gives each contract's results as `Runner.run` would, and leaves the runner with the same notices."""

    def __init__(self, runner: Runner, selection: Selection, count: int | None) -> None:
        """With no count, it takes the cores that memory allows."""
        if count is not None and count < 1:
            raise InputError(f"--jobs must be at least 1, not {count}")
        self._runner, self._selection, self._count = runner, selection, count
        self._pairs = {contract.source: (contract, kernels) for contract, kernels in selection.pairs}
        self._jobs: dict[Connection, BaseProcess] = {}
        self._endings: dict[str, _Ending] = {}
        self._is_forked = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def start(self) -> None:
        """Finds bad input, and then sets the jobs going."""
        shares = share(self._runner, self._selection, self._count)
        self._runner.threads = shares.threads
        if shares.processes > 1:
            self._runner.close()
            self._fork(shares.processes, shares.groups)

    def results(self, contract: Contract, progress: Progress | None = None) -> list[Result]:
        """Waits for one contract of the selection."""
        if not self._is_forked:
            return self._run(contract.source, progress)
        while contract.source not in self._endings:
            self._receive(progress)
        ending = self._endings.pop(contract.source)
        self._runner.notices += [each for each in ending.notices if each not in self._runner.notices]
        if ending.error:
            self._runner.unfinished = ending.results
            self._endings.clear()  # as those of later contracts depend on the number of jobs
            self._stop()
            raise ending.error
        return ending.results

    def close(self) -> None:
        """Ends the jobs. What they had found and nobody has taken becomes the runner's `unfinished`."""
        self._endings |= self._stop()
        left = (self._endings.pop(source) for source in self._pairs if source in self._endings)
        self._runner.unfinished += [result for ending in left for result in ending.results]
        self._runner.close()

    def _run(self, source: str, progress: Progress | None) -> list[Result]:
        return self._runner.run(*self._pairs[source], progress, self._selection.cases.get(source))

    def _fork(self, count: int, groups: list[list[str]]) -> None:
        context, self._is_forked = get_context("fork"), True
        queue, filler = os.pipe()  # from which each job takes the number of its next group
        os.write(filler, b"".join(number.to_bytes(4) for number in range(len(groups))))
        os.close(filler)
        for _ in range(count):
            ours, theirs = context.Pipe(duplex=False)
            self._jobs[ours] = context.Process(target=self._work, args=(queue, groups, theirs))
            with theirs, warnings.catch_warnings(action="ignore"):  # of idle threads, such as those of BLAS
                self._jobs[ours].start()
        os.close(queue)

    def _work(self, queue: int, groups: list[list[str]], parent: Connection) -> None:
        end_with_parent()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent passes it on, once
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads are not forked, and would be waited for
        numbers = map(int.from_bytes, iter(partial(os.read, queue, 4), b""))
        with self._runner as runner, suppress(KeyboardInterrupt):
            for source in (each for number in numbers for each in groups[number]):
                runner.notices, runner.unfinished = [], []
                parent.send(ending := self._ending(source, lambda *step: parent.send(step)))
                if isinstance(ending.error, KeyboardInterrupt):
                    break
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # only the kernels' processes are left to end

    def _ending(self, source: str, progress: Progress) -> _Ending:
        try:
            return _Ending(source, self._run(source, progress), self._runner.notices)
        except KeyboardInterrupt as error:
            return _Ending(source, self._runner.unfinished, self._runner.notices, error)
        except InputError as error:
            return _Ending(source, self._runner.unfinished, self._runner.notices, InputError(str(error)))
        except MemoryError as error:
            return _Ending(source, [], error=MemoryError(str(error)))
        except Exception:
            return _Ending(source, [], error=RuntimeError(f"a job failed:\n{traceback.format_exc()}"))

    def _receive(self, progress: Progress | None) -> None:
        if not self._jobs:
            raise InputError("the jobs were ended before this contract had run")
        for connection in cast(list[Connection], wait(self._jobs)):
            try:
                message = connection.recv()
            except EOFError:
                (job := self._jobs.pop(connection)).join()
                if job.exitcode:
                    raise InputError(
                        f"a job ended with status {job.exitcode}, perhaps out of memory; try fewer --jobs"
                    ) from None
                continue
            if isinstance(message, _Ending):
                self._endings[message.source] = message
            elif progress:
                progress(*message)

    def _stop(self) -> dict[str, _Ending]:
        """Gives the endings that were still on their way."""
        endings = {}
        for job in self._jobs.values():
            job.terminate()
        for connection, job in self._jobs.items():
            with connection, suppress(Exception):  # the end of the stream, or a message that was cut short
                while True:
                    if isinstance(message := connection.recv(), _Ending):
                        endings[message.source] = message
            job.join()
        self._jobs = {}
        return endings
