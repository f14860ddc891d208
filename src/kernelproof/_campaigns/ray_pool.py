"""Case runners on a Ray cluster: one for each GPU, or a few on each node of a cluster that has none."""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from kernelproof._errors import InputError
from kernelproof._model.environment import AUTO, Environment

from . import ray_cluster
from .case_runner import CaseRunner, Loaded, Promise, Stopped, Task
from .remote import RayWorker, WorkerSetup

_DEPTH = 2  # calls that a worker holds, so that it does not wait while its last answer is saved
_MOST_CPU_WORKERS = 4  # on a node: each has an oracle, and a process for each kernel
_MOST_LOSSES = 3  # of workers that held one case, and of a node's workers as they start
_STRAGGLER_SECONDS, _EMPTY_SECONDS, _SURVEY_SECONDS = 30, 60, 5
_UNCOUNTED = "Ray counts AMD GPUs only where amdsmi is installed: install it, or give `ray start` --num-gpus"


@dataclass(eq=False)
class _Call:
    method: str
    arguments: tuple[Any, ...]
    needs: frozenset[tuple[str, str]] = frozenset()  # what its worker must have loaded
    architecture: str | None = None  # on which it must have loaded that, if it matters
    losses: int = 0
    answers: list[Any] = field(default_factory=list)  # one, once it is done


@dataclass(eq=False)
class _Worker:
    node: str
    actor: Any
    calls: dict[Any, _Call] = field(default_factory=dict)  # by Ray's reference, oldest first
    loaded: Loaded | None = None

    def can(self, call: _Call) -> bool:
        if self.loaded is None:
            return False
        places = [self.loaded[key] for key in call.needs]
        return not any(
            isinstance(p, str) or call.architecture not in (None, _architecture(p)) for p in places
        )


class RayPool:
    def __init__(self, address: str, setup: WorkerSetup, tell: Callable[[str], None]) -> None:
        device = setup.options.device
        self._wants_gpus = device in (None, AUTO, "cuda")  # an emulated GPU needs only a CPU
        self._ray, self._tell = ray_cluster.connect(address, self._wants_gpus), tell
        self._on_gpus = self._wants_gpus and bool(self._ray.cluster_resources().get("GPU"))
        if device == "cuda" and not self._on_gpus:
            self.close()
            raise InputError(f"--device is cuda, but the Ray cluster has no GPU. {_UNCOUNTED}")
        self._setup = replace(
            setup, options=replace(setup.options, device="cuda" if self._on_gpus else device)
        )
        self._workers: list[_Worker] = []
        self._loaded: Loaded = {}
        self._queue: deque[_Call] = deque()
        self._failed_starts: Counter[str] = Counter()
        self._surveyed, self._last_able = -float("inf"), time.monotonic()

    @property
    def window(self) -> int:
        return 4 * _DEPTH * max(len(self._workers), 1)

    def load(self) -> Loaded:
        """Says where each kernel runs, if any worker has it. A worker whose GPU is taken may join later."""
        while not self._ready():
            self._turn()
        deadline = time.monotonic() + _STRAGGLER_SECONDS
        while not self._ready() or (len(self._ready()) < len(self._workers) and time.monotonic() < deadline):
            self._turn()
        # On a mixed cluster a kernel is said to be on the same kind of GPU each time.
        self._loaded = {
            key: max(
                (each[key] for each in self._ready()),
                key=lambda p: (not isinstance(p, str), _architecture(p)),
            )
            for key in self._ready()[0]
        }
        nodes = len({worker.node for worker in self._workers})
        self._tell(f"Ray nodes: {nodes}; {'GPU' if self._on_gpus else 'CPU'} workers: {len(self._workers)}.")
        return self._loaded

    def submit(self, task: Task) -> Promise:
        calls = [_Call("run", (task,), _needs(task))]
        if not any(worker.can(calls[0]) for worker in self._workers):  # each kernel may have its own GPUs
            parts = [replace(task, kernels={kernel: each}) for kernel, each in task.kernels.items()]
            calls = [_Call("run", (part,), _needs(part)) for part in parts]
        self._queue += calls
        self._hand_out()
        return lambda: {kernel: answer for call in calls for kernel, answer in self._wait(call).items()}

    def passing(self, task: Task, suspects: list[str]) -> list[str]:
        self._queue.append(call := _Call("passing", (task, suspects)))
        return self._wait(call)

    def footprint(self, pair: tuple[str, str], keys: list[str]) -> dict[str, str]:
        """Asks one worker what a kernel has loaded. What the others load comes with their answers."""
        architecture = _architecture(self._loaded[pair])
        self._queue.append(call := _Call("footprint", (pair, keys), frozenset([pair]), architecture))
        return self._wait(call)

    def close(self) -> None:
        self._ray.shutdown()  # which ends this process's workers

    def _ready(self) -> list[Loaded]:
        return [worker.loaded for worker in self._workers if worker.loaded is not None]

    def _wait(self, call: _Call) -> Any:
        while not call.answers:
            self._turn(call)
        return call.answers[0]

    def _turn(self, awaited: _Call | None = None) -> None:
        if time.monotonic() - self._surveyed > _SURVEY_SECONDS:
            self._start_workers()
        if any(worker.loaded is None or not awaited or worker.can(awaited) for worker in self._workers):
            self._last_able = time.monotonic()
        elif time.monotonic() - self._last_able > _EMPTY_SECONDS:
            raise Stopped(f"for {_EMPTY_SECONDS} s the Ray cluster has had no worker that could go on")
        self._hand_out()
        holders = {reference: worker for worker in self._workers for reference in worker.calls}
        if not holders:
            time.sleep(1)
        for reference in self._ray.wait(list(holders), timeout=1)[0] if holders else ():
            self._receive(holders[reference], reference)

    def _start_workers(self) -> None:
        """Fills the places of lost workers, and those of nodes that have joined."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self._surveyed = time.monotonic()
        for node in self._ray.nodes():
            name, has = node["NodeID"], node["Resources"]
            if not node["Alive"] or self._failed_starts[name] >= _MOST_LOSSES:
                continue
            places = (
                has.get("GPU", 0) if self._on_gpus else min((has.get("CPU", 0) + 1) // 2, _MOST_CPU_WORKERS)
            )
            for _ in range(int(places) - sum(worker.node == name for worker in self._workers)):
                options = {"num_gpus": int(self._on_gpus), "num_cpus": int(not self._on_gpus)}
                on_node = NodeAffinitySchedulingStrategy(name, soft=False)
                actor = self._ray.remote(RayWorker).options(scheduling_strategy=on_node, **options).remote()
                self._workers.append(worker := _Worker(name, actor))
                _give(worker, _Call("load", (self._setup,)))

    def _hand_out(self) -> None:
        for call in list(self._queue):
            free = [worker for worker in self._workers if len(worker.calls) < _DEPTH and worker.can(call)]
            if free:
                self._queue.remove(call)
                _give(min(free, key=lambda worker: len(worker.calls)), call)

    def _receive(self, worker: _Worker, reference: Any) -> None:
        errors = self._ray.exceptions
        try:
            answer = self._ray.get(reference)
        except errors.RayTaskError as error:
            if isinstance(error.cause, InputError):
                raise InputError(str(error.cause)) from None
            raise Stopped(f"a Ray worker raised {error.cause!r}") from None
        except errors.RayError as error:
            self._lose(worker, error)
            return
        call = worker.calls.pop(reference)
        call.answers.append(answer)
        if call.method == "load":
            worker.loaded = answer
            gpus = [p for p in answer.values() if not isinstance(p, str) and p.device.startswith("cuda")]
            if gpus and self._wants_gpus and not self._on_gpus:
                raise InputError(
                    f"a Ray node has a GPU, {gpus[0].device_name}, that Ray does not know. {_UNCOUNTED}"
                )

    def _lose(self, worker: _Worker, error: Exception) -> None:
        self._workers.remove(worker)
        self._ray.kill(worker.actor)
        cause = str(error).strip().splitlines()[-1][:300]
        if worker.loaded is None:
            self._failed_starts[worker.node] += 1
            self._tell(f"A Ray worker could not start: {cause}")
            return
        calls = list(worker.calls.values())
        calls[0].losses += 1
        if calls[0].losses == _MOST_LOSSES:
            task = calls[0].arguments[0]
            where = f" on the case {task.case}" if isinstance(task, Task) else ""
            raise Stopped(f"{_MOST_LOSSES} workers were lost{where}: {cause}")
        self._queue.extendleft(reversed(calls))
        self._tell(f"A Ray worker was lost; its {len(calls)} cases are run again.")


Pool = CaseRunner | RayPool  # what runs a campaign's tasks


def _architecture(place: Environment | str) -> str:
    return "" if isinstance(place, str) else place.architecture or ""


def _needs(task: Task) -> frozenset[tuple[str, str]]:
    return frozenset((task.contract, kernel) for kernel in task.kernels)


def _give(worker: _Worker, call: _Call) -> None:
    worker.calls[worker.actor.call.remote(call.method, *call.arguments)] = call
