"""Checking and writing a command's output files."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._text_files import replace_whole

_SOURCES = (".py", ".toml")  # of kernels and contracts


def check_writable(path: Path, suffix: str = "") -> None:
    """Raises InputError if a file cannot be written, so that this shows before a long run.

    It refuses to replace a user's source, unless that has the `suffix` of what is to be written.
    """
    try:
        if path.suffix in _SOURCES and path.suffix != suffix and path.is_file():
            raise InputError(f"cannot write {path}: it would overwrite a {path.suffix} file")
        _check_writable(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_all_writable(paths: Sequence[Path]) -> None:
    """Checks each path, and refuses one file for two outputs. A stream such as /dev/stdout takes several."""
    taken = set()
    for path in paths:
        check_writable(path)
        if (real := os.path.realpath(path)) in taken and (path.is_file() or not path.exists()):
            raise InputError(f"cannot write {path}: it is named for two formats")
        taken.add(real)


def _check_writable(path: Path) -> None:
    if path.is_file() and os.access(path, os.R_OK):
        with path.open("rb") as file:
            if file.read(16) == b"SQLite format 3\0":
                raise InputError(f"cannot write {path}: it would overwrite a store or another database")
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def write(path: Path, content: bytes) -> None:
    """Writes a file. A regular one is replaced whole or not at all."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(content)
        else:
            replace_whole(path.resolve(), content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
