"""The commit of the repository that a kernel lies in."""

import inspect
import os
import subprocess
from collections.abc import Callable
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kernelproof._execution.names import is_program, kernel_files
from kernelproof._execution.user_kernels import search_folders, split
from kernelproof._text import counted
from kernelproof.kernels._registry import BUILTINS

# An untracked file counts as a change if a kernel could be made of it, so that a report or a log does not.
_SOURCES = (".py", ".toml", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip", ".s", ".co", ".hsaco")
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def place_of(kernel: Callable[..., Any] | str) -> Path:
    """Gives a kernel's file or package, with no import. A built-in one goes by the current folder."""
    if isinstance(kernel, partial):
        return place_of(kernel.func)
    if not isinstance(kernel, str):
        function = inspect.unwrap(kernel)
        code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
        return Path(code.co_filename) if code else Path.cwd()
    if kernel in BUILTINS:
        return Path.cwd()
    if is_program(kernel):
        return next(reversed(kernel_files(kernel)), Path.cwd())
    if (place := split(kernel)[0]).endswith(".py"):
        return Path(place).expanduser()
    package = place.partition(".")[0]
    spec = PathFinder.find_spec(package, search_folders()) or find_spec(package)
    found = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
    return Path(found or package)


def commit_of(place: Path) -> str:
    """Says which commit holds this file or folder, and whether the checkout differs from it."""
    place = place.resolve()
    folder = place if place.is_dir() else place.parent
    if not place.exists() or not (found := _git(folder, "rev-parse", "--show-toplevel", "HEAD")):
        return f"none, as git knows of no commit for {place.name}"
    root, _, commit = found.rstrip("\n").rpartition("\n")
    named = f"{commit[:12]} of {Path(root).name}"
    if place.is_file() and not _git(folder, "--literal-pathspecs", "ls-files", "--", place.name):
        return f"{named}, dirty: {place.name} is not committed"
    if (
        status := _git(folder, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    ) is None:
        return f"{named}, perhaps dirty: git status failed"
    changes = [each for each in status.split("\0") if each and (each[0] != "?" or each.endswith(_SOURCES))]
    return f"{named}, dirty: {counted(len(changes), 'changed file')}" if changes else f"{named}, clean"


def _git(folder: Path, *arguments: str) -> str | None:
    """Gives git's output, or None. It drops git's variables, which in a hook name that hook's repository."""
    environment = {key: value for key, value in os.environ.items() if key not in _OF_A_HOOK}
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, timeout=60, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)
