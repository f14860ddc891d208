"""The main program of a kernel's process."""

import faulthandler
import os
import socket
import sys

from kernelproof._errors import InputError
from kernelproof._model.job import Job
from kernelproof.kernels._registry import Unavailable

from . import channel
from .footprint import Footprint, Survey
from .local_executor import LocalExecutor


def main(descriptor: int, kernel: str, device: str) -> None:
    faulthandler.enable()
    sys.stdout = sys.stderr
    os.set_inheritable(descriptor, False)
    connection = socket.socket(fileno=descriptor)
    executor = LocalExecutor(kernel, device or None, announce=lambda how: channel.send(connection, how))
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
        elif isinstance(message, Survey):
            reply = footprint.survey(message)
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
    """Edited kernels are expected to warn and to crash, and their dumps would bury the report."""
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3])
