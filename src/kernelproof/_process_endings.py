"""Saying how a process ended."""

import signal


def describe_exit(status: int) -> str:
    """Gives the words for a process's exit status, which is negative if a signal ended it."""
    return f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
