"""From the name of a kernel to the executor that calls it."""

from .messages import Executor
from .names import is_program, kernel_files
from .program_executor import ProgramExecutor
from .worker_executor import WorkerExecutor

__all__ = ["kernel_files", "open_executor"]


def open_executor(kernel: str, device: str | None, timeout: float) -> Executor:
    return (ProgramExecutor if is_program(kernel) else WorkerExecutor)(kernel, device, timeout)
