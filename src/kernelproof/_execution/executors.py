"""From the name of a kernel to the executor that calls it."""

from .messages import Executor
from .worker_executor import WorkerExecutor

OWN_KERNEL = "FILE.py:FUNCTION or MODULE:FUNCTION"


def is_own(kernel: str) -> bool:
    """Whether this has the form of a user's kernel."""
    return all(kernel.rpartition(":"))


def open_executor(kernel: str, device: str | None, timeout: float) -> Executor:
    return WorkerExecutor(kernel, device, timeout)
