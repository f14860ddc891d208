"""Removing the result files of an earlier run, so that none is taken for this run's, however that ends."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ._errors import InputError

# How kernelproof's JSON, JUnit, Markdown and HTML begin. Any other file may be a user's own work.
_OURS = re.compile(
    rb"""\{\s*"format":\s*\d+\s*,"""
    rb"""|<\?xml[^>]*>\s*<testsuites\ name="kernelproof"""
    rb"""|\#\#\ kernelproof:"""
    rb"""|\s*<!doctype\ html>.*<title>[^<]*\ kernelproof\ """,
    re.DOTALL,
)
_HEAD_BYTES = 4096
_STREAMS = ("/dev/std", "/dev/fd/", "/proc/")  # which lead to a file that the shell has opened


def discard(arguments: Sequence[str], options: Sequence[str]) -> None:
    """Removes the results that these options name, but no input. Call it before parsing, which may fail."""
    if "--help" in arguments:
        return
    outputs, others, words = list[str](), list[str](), iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        if name in options:
            outputs.append(value if equals else next(words, ""))
        else:
            others += [word, value]
    inputs = set(map(os.path.realpath, others))
    for path in (Path(os.path.realpath(each)) for each in outputs if not each.startswith(_STREAMS)):
        if str(path) not in inputs and _is_ours(path):
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise InputError(f"cannot remove the earlier result {path}: {error.strerror}") from None


def _is_ours(path: Path) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return bool(_OURS.match(file.read(_HEAD_BYTES)))
