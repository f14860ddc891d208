"""The process that starts a kernel's program or worker, and clears up after it.

As a main program it makes a folder, and prints its path. For each line of input it then runs a program once,
and prints how that ended. When its input closes, as it does even if the runner is killed, it leaves no
process and no file. It imports nothing of kernelproof, so that it starts at once.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = (sys.executable, "-I", "-S", __file__)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_KEPT_BYTES = 2000  # of the end of standard error
DYING_SECONDS = 10  # a wedged driver can hold a process


def fork_worker(lifeline: int, connection: int) -> None:
    """Returns in a new process. This one ends it when the lifeline closes, or sends its status there."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if (worker := os.fork()) == 0:
        os.close(lifeline)
        os.setsid()
        end_with_parent()
        return
    os.close(connection)
    signals = _signals()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):  # none may cut the clearing short
        signal.signal(number, lambda *_: None)
    while not (ended := os.waitpid(worker, os.WNOHANG))[0]:
        ready = select.select([lifeline, signals], [], [])[0]
        if lifeline in ready or set(os.read(signals, 1 << 16)) != {signal.SIGCHLD}:
            break
    _kill_all(worker)
    with contextlib.suppress(OSError):
        os.write(lifeline, b"%d" % (os.waitstatus_to_exitcode(ended[1]) if ended[0] else -signal.SIGKILL))
    os._exit(0)


def end_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _signals() -> int:
    """Gives a descriptor from which the number of each signal can be read, that of a child's end too."""
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return signals


def main() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a child that leaves the program's session is still found
    signals = _signals()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt, BrokenPipeError),
        tempfile.TemporaryDirectory(prefix="kernelproof-", ignore_cleanup_errors=True) as folder,
    ):
        _say(folder)
        for line in sys.stdin:
            command, timeout = json.loads(line)
            _say(_run(command, timeout, signals))


def _run(command: list[str], timeout: float, signals: int) -> tuple[int | str, str]:
    """Gives the exit status, `hung` or `unstarted`, and the end of standard error."""
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a kernel prints must not mix with the results
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
    except OSError as error:
        return "unstarted", str(error.strerror)
    assert process.stderr
    errors, said, deadline = process.stderr.fileno(), b"", time.monotonic() + timeout
    os.set_blocking(errors, False)
    watched = [0, signals, errors]
    with process.stderr:
        try:
            while (status := process.poll()) is None and (left := deadline - time.monotonic()) > 0:
                for ready in select.select(watched, [], [], left)[0]:
                    if ready == 0:  # the runner is gone
                        raise KeyboardInterrupt
                    if not (more := os.read(ready, 1 << 16)):
                        watched.remove(ready)
                    elif ready == errors:
                        said = (said + more)[-_KEPT_BYTES:]
        finally:
            _kill_all(process.pid)
        said += process.stderr.read() or b""
    return "hung" if status is None else status, said[-_KEPT_BYTES:].decode(errors="replace").strip()


def _kill_all(leader: int) -> None:
    deadline = time.monotonic() + DYING_SECONDS
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                _kill_children()
                time.sleep(0.001)


def _kill_children() -> None:
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(path.name), signal.SIGKILL)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, int(value), 0, 0, 0)


def _say(message: object) -> None:
    os.write(1, json.dumps(message).encode() + b"\n")


if __name__ == "__main__":
    main()
