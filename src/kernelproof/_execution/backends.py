"""Where kernels run. Each of these takes a kernel's name, a device and a timeout, and gives its executor."""

from collections.abc import Mapping

from kernelproof._model.job import Backends, Executor
from kernelproof.kernels._registry import Kernel

from .names import is_program
from .program_executor import ProgramExecutor
from .worker_executor import WorkerExecutor


def in_processes(kernel: str, device: str | None, timeout: float) -> Executor:
    """Runs a function in a worker of its own, and a program as itself."""
    return (ProgramExecutor if is_program(kernel) else WorkerExecutor)(kernel, device, timeout)


def in_this_process(functions: Mapping[str, Kernel | str]) -> Backends:
    """Gives backends that run these functions here, under their names and with no timeout."""
    from .local_executor import LocalExecutor  # only now, since it imports torch

    return lambda kernel, device, timeout: LocalExecutor(functions[kernel], device)
