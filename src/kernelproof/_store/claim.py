"""Keeping a run to one process at a time, with a lock that ends with the process, however it ends."""

import errno
import fcntl
import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelproof._errors import InputError

_FIRST_BYTE = 1 << 40  # far from the bytes that SQLite locks


@contextmanager
def claim(path: Path, run_id: str) -> Iterator[None]:
    """Locks a run. Close the store first, since closing this file drops the process's SQLite locks."""
    with path.open("r+b") as file:
        byte = _FIRST_BYTE + zlib.crc32(run_id.encode())
        try:  # the lock of an open file, since SQLite clears those of the process after each transaction
            fcntl.fcntl(
                file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
            )
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InputError(
                    f"run {run_id} is going on in another process; this one did nothing"
                ) from None
            raise InputError(f"cannot lock the store {path}: {error.strerror}") from None
        yield
