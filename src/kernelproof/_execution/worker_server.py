"""The main program of the process that has torch imported, and forks a worker whenever it is asked to.

It never touches a GPU or a kernel, so each worker begins as a fresh process would. Between it and each worker
stands a supervisor, which clears up after that worker.
"""

import gc
import json
import os
import signal
import socket
import sys

from . import supervisor

_MOST_BYTES = 1 << 20


def main(requests: socket.socket) -> None:
    gc.disable()  # collections take a third of the time of torch's import, and find nothing
    from . import worker

    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that supervisors leave no zombies
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, _MOST_BYTES, 4)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            break
        for each in descriptors:
            os.close(each)
    requests.close()
    connection, lifeline, errors, folder = descriptors
    kernel, device, environment = json.loads(request)
    os.fchdir(folder)
    for standard in (1, 2):  # what a kernel prints must not mix with the results
        os.dup2(errors, standard)
    os.close(folder)
    os.close(errors)
    os.environ.clear()
    os.environ.update(environment)
    supervisor.fork_worker(lifeline, connection)
    worker.main(connection, kernel, device)
    os._exit(0)  # frozen objects are never collected, and at exit nanobind would report Triton's as leaks


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
