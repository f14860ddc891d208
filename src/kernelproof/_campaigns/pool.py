"""What runs a campaign's tasks."""

from collections.abc import Callable
from typing import Protocol

from .case_runner import CaseRunner, Loaded, Reply, Task

Promise = Callable[[], dict[str, Reply]]  # waits for a task's answers


class Stopped(Exception):
    """The run cannot go on now, and stays unfinished."""


class Pool(Protocol):
    @property
    def window(self) -> int:
        """How many tasks it can usefully be given ahead."""

    def load(self) -> Loaded: ...

    def submit(self, task: Task) -> Promise: ...

    def passing(self, task: Task, suspects: list[str]) -> list[str]: ...

    def footprint(self, pair: tuple[str, str], keys: list[str]) -> dict[str, str]: ...

    def close(self) -> None: ...


class LocalPool(CaseRunner):
    window = 1

    def submit(self, task: Task) -> Promise:
        return lambda: self.run(task)
