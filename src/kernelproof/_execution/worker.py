"""What a kernel's process does: it loads the kernel, and answers one job after another."""

import faulthandler
import os
import socket
import sys

import torch

from kernelproof._errors import InputError
from kernelproof._model.job import Job
from kernelproof.kernels._registry import BUILTINS, Unavailable

from . import channel
from .footprint import Footprint, FootprintQuery
from .local_executor import LocalExecutor


def main(descriptor: int, kernel: str, device: str | None) -> None:
    if kernel in BUILTINS and "OMP_NUM_THREADS" not in os.environ:  # several of these run side by side
        torch.set_num_threads(max((os.cpu_count() or 1) // 4, 1))
    faulthandler.enable()
    sys.stdout = sys.stderr
    os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=descriptor)
    executor = LocalExecutor(kernel, device, announce=lambda how: channel.send(connection, how))
    footprint = Footprint(kernel)
    while True:
        try:
            message = channel.receive(connection)
        except (EOFError, OSError):
            return
        reply: object
        if isinstance(message, Job):
            executor.submit(message)
            reply = executor.collect()
        elif isinstance(message, FootprintQuery):
            reply = footprint.report(message)
        elif message == channel.FREE_ON_GPU:
            reply = torch.cuda.mem_get_info()[0]
        else:
            request, copies, search_path = message
            if copies and not copies.traced:
                _silence()
            sys.path += [path for path in search_path if path not in sys.path]
            try:
                reply = executor.load(request, copies)
            except (InputError, Unavailable) as error:
                reply = error
        channel.send(connection, reply)
        del message, reply


def _silence() -> None:
    """Discards all output, since edited kernels warn and crash, and their dumps would bury the report."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
