"""Asking the worker server for a process, and waiting for that process to end."""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
from multiprocessing.connection import wait

from .supervisor import DYING_SECONDS

# Spinning threads would starve the oracle, and large buffers are quicker to touch in huge pages.
_DEFAULTS = {"OMP_WAIT_POLICY": "PASSIVE", "THP_MEM_ALLOC_ENABLE": "1"}


class WorkerProcess:
    def __init__(self, kernel: str, device: str | None) -> None:
        self.connection, theirs = socket.socketpair()
        # The supervisor sees this close, even if this process is killed, and sends the exit status over it.
        self._lifeline, held = socket.socketpair()
        folder, environment = os.open(".", os.O_PATH), _DEFAULTS | dict(os.environ)
        with theirs, held:
            request = json.dumps([kernel, device, environment]).encode()
            socket.send_fds(_server(environment), [request], [theirs.fileno(), held.fileno(), 2, folder])
        os.close(folder)

    def status(self, seconds: float) -> int | None:
        """Gives the exit status, if the worker and all that it started end within this time."""
        self._lifeline.settimeout(seconds)
        with contextlib.suppress(OSError, ValueError):
            return int(self._lifeline.recv(16))
        return None

    def end(self) -> None:
        with contextlib.suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        self.status(DYING_SECONDS)
        self._lifeline.close()
        self.connection.close()


_servers: dict[str, socket.socket] = {}  # at most one, by the environment in which it imported torch


def _server(environment: dict[str, str]) -> socket.socket:
    key = json.dumps(environment | {"PYTEST_CURRENT_TEST": ""}, sort_keys=True)
    if key not in _servers or _has_ended(_servers[key]):
        for earlier in list(_servers):
            _servers.pop(earlier).close()
        _servers[key], theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # -P keeps the working directory from shadowing a library.
            command = [sys.executable, "-P", "-m", f"{__package__}.worker_server", str(theirs.fileno())]
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(_end, process)
    return _servers[key]


def _has_ended(server: socket.socket) -> bool:
    """Says whether the server has ended. It sends nothing, so its socket is readable only once closed."""
    return bool(wait([server], 0))


def _end(server: subprocess.Popen[bytes]) -> None:
    server.kill()
    server.wait()
