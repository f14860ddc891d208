"""Reading a user's text file, however it was saved, and writing a file whole."""

import io
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from ._errors import InputError
from ._text import size_in_words

MOST_NESTING = 64
_MOST_IN_A_LINE = 256 << 20
_LFS_POINTER = b"version https://git-lfs"
_ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz"}
_UNDECODED = re.compile(r"[\x00\udc80-\udcff]")


@contextmanager
def open_regular(path: Path, most_bytes: int | None = None) -> Iterator[BinaryIO]:
    """Opens a regular file. A pipe or a device may never end, and cannot be read again to repeat a result."""
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
        raise InputError(f"{path} is {kind}, not a regular file")
    if most_bytes is not None and status.st_size > most_bytes:
        raise InputError(f"{path}: larger than the limit of {size_in_words(most_bytes)}")
    try:
        with path.open("rb") as file:
            if file.peek().startswith(_LFS_POINTER):
                raise InputError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def replace_whole(path: Path, content: bytes) -> None:
    """Writes a file by way of a draft, so that nobody ever sees a part of it. Raises OSError."""
    draft = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_lines(path: Path, most_bytes: int) -> Iterator[tuple[int, str]]:
    """Yields numbered lines of UTF-8, UTF-16 or UTF-32, with no byte-order marks and plain newlines."""
    with open_regular(path, most_bytes) as file:
        start = file.read(8)
        file.seek(0)
        for magic, archive in _ARCHIVES.items():
            if start.startswith(magic):
                raise InputError(f"{path} is a {archive} archive, not text; unpack it first")
        encoding = json.detect_encoding(start)  # by its mark, or else by the zeros in a first ASCII character
        text = io.TextIOWrapper(file, encoding, "surrogateescape" if "8" in encoding else "strict")
        for number in count(1):
            try:
                line = text.readline(_MOST_IN_A_LINE + 1)
            except UnicodeError:
                raise InputError(f"{path}: truncated or damaged {encoding[:6].upper()} text") from None
            if not line:
                return
            if len(line) > _MOST_IN_A_LINE:
                raise InputError(f"{path}: line {number} is longer than the limit of 2^28 characters")
            if ("\0" in line or not line.isascii()) and (found := _UNDECODED.search(line)):
                raise InputError(
                    f"{path}: line {number}: the byte 0x{ord(found[0]) & 0xFF:02x} is not text in "
                    f"{encoding.removesuffix('-sig').upper()}; save the file as UTF-8"
                )
            yield number, line.lstrip("\ufeff")  # files that were joined have a mark at each seam


def read_text(path: Path, most_bytes: int) -> str:
    text = io.StringIO()
    text.writelines(line for _, line in read_lines(path, most_bytes))
    return text.getvalue()


def parse_json(text: str, where: str) -> Any:
    try:
        content = json.loads(text, object_pairs_hook=_unambiguous)
    except RecursionError:
        raise too_deep(where) from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        cause = error.msg.removesuffix(" at")
        raise InputError(f"{where}: not valid JSON: {cause} at {line}column {error.colno}") from None
    except ValueError as error:
        raise InputError(f"{where}: not valid JSON: {str(error).split(';')[0]}") from None
    if text.count("[") + text.count("{") > MOST_NESTING:
        check_nesting(content, where)
    return content


def check_nesting(content: Any, where: str) -> None:
    level = [content]
    for _ in range(MOST_NESTING + 1):
        groups = [each.values() if isinstance(each, dict) else each for each in level if _is_nest(each)]
        if not groups:
            return
        level = [each for group in groups for each in group]
    raise too_deep(where)


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: nested deeper than the limit of {MOST_NESTING} levels")


def _is_nest(value: Any) -> bool:
    return isinstance(value, dict | list)


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content = dict(pairs)
    if len(content) < len(pairs):
        for key, value in pairs:
            if repr(value) != repr(content[key]):
                raise ValueError(f"the key {key[:80]!r} comes twice, with different values")
    return content
