"""The main program of the process that starts a kernel's program or worker, and clears up after it.

With no arguments it makes a folder, and prints its path. For each line of input it then runs a program once,
and prints how that ended. Given a descriptor and a command, it runs that worker, and ends as the worker does.
When its input closes, as it does even if the runner is killed, it leaves no process and no file.
It imports nothing of kernelproof, so that it starts at once.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

COMMAND = (sys.executable, "-I", "-S", __file__)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_KEPT_BYTES = 2000  # of the end of standard error
_DYING_SECONDS = 10  # a wedged driver can hold a process


def main() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a child that leaves the program's session is still found
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if sys.argv[1:]:
        _end_with(_keep_worker(int(sys.argv[1]), sys.argv[2:], signals))
    else:
        _serve_program(signals)


def _keep_worker(descriptor: int, command: list[str], signals: int) -> int:
    """Gives the worker's exit status, once nothing is left that it started."""
    # A second one must not cut the clearing short.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    process = _start(command, pass_fds=[descriptor])
    os.close(descriptor)
    try:
        while process.poll() is None:
            if 0 in select.select([0, signals], [], [])[0] or set(os.read(signals, 1 << 16)) != {
                signal.SIGCHLD
            }:
                break
    finally:
        _kill_all(process)
    return -signal.SIGKILL if process.returncode is None else process.returncode


def _end_with(status: int) -> None:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def _start(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=2,  # what a kernel prints must not mix with the results
        start_new_session=True,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        **options,
    )


def _serve_program(signals: int) -> None:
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
    """The exit status, `hung` or `unstarted`, and the end of standard error."""
    try:
        process = _start(command, stderr=subprocess.PIPE)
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
            _kill_all(process)
        said += process.stderr.read() or b""
    return "hung" if status is None else status, said[-_KEPT_BYTES:].decode(errors="replace").strip()


def _kill_all(process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _DYING_SECONDS
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError, subprocess.TimeoutExpired):
        process.wait(_DYING_SECONDS)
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
