"""Writing a command's output files, so that nothing is lost."""

import os
from pathlib import Path

from kernelproof._errors import InputError
from kernelproof._text import replace_whole


def check_writable(path: Path) -> None:
    """Before a long run rather than after it."""
    try:
        _check_writable(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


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
    """A regular file is replaced whole or not at all."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(content)
        else:
            replace_whole(path.resolve(), content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
