"""Running a program in the foreground, so that it gets each signal once, whoever it was sent to."""

import os
import signal
import socket

from kernelproof._errors import InputError

_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def run(command: list[str], environment: dict[str, str]) -> int:
    """Gives the exit status as a shell does. The signals that it passes on stay blocked in this process."""
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    with _start_group_listener() as listener:
        try:
            child = os.posix_spawnp(
                command[0], command, environment, setsigmask=mask, setsigdef=_IGNORED_BY_PYTHON
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}") from None
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if (number := signal.sigwait(awaited)) in _PASSED_ON:
                listener.send(bytes([number]))
                if listener.recv(1) != b"y" or os.getpgid(child) != os.getpgrp():
                    os.kill(child, number)
    code = os.waitstatus_to_exitcode(ended[1])
    return code if code >= 0 else 128 - code


def _start_group_listener() -> socket.socket:
    """Starts a process that says whether it got a signal too, which shows that the whole group did.

    Ctrl-C is such a signal, and a second one would make a server give up its orderly shutdown.
    """
    ours, its = socket.socketpair()
    if os.fork():
        its.close()
        return ours
    try:
        ours.close()
        while asked := its.recv(1):
            its.send(b"y" if signal.sigtimedwait({asked[0]}, 0.05) else b"n")
    finally:
        os._exit(0)
