"""What the name of a kernel stands for: a built-in one, a Python function or a program."""

import os
import re
import shlex
import shutil
from pathlib import Path

from kernelproof._errors import InputError, suggestion
from kernelproof.kernels._registry import BUILTINS

_HERE = Path()


def check_name(kernel: str, folder: Path = _HERE) -> None:
    if kernel in BUILTINS or _is_function(kernel, folder) or _words(kernel, folder):
        return
    raise InputError(
        f"no kernel is named {kernel!r}; {suggestion(kernel, BUILTINS)} "
        "(a kernel of your own is FILE.py:FUNCTION, MODULE:FUNCTION or the path of a program)"
    )


def is_program(kernel: str) -> bool:
    return bool(_words(kernel, _HERE))


def command_of(kernel: str) -> list[str]:
    """Gives a program's executable, by its absolute path, and its arguments."""
    first, *arguments = _words(kernel, _HERE)
    path = _executable(first)
    if not os.path.exists(path):
        raise InputError(f"kernel {kernel}: the program {first} does not exist")
    if not os.path.isfile(path) or not os.access(path, os.X_OK):
        hint = "; a Python kernel is FILE.py:FUNCTION" if first.endswith(".py") else ""
        raise InputError(f"kernel {kernel}: {first} is not an executable file{hint}")
    return [path, *arguments]


def kernel_files(kernel: str) -> list[Path]:
    """Gives a program's executable and its arguments that are files, and none for any other kernel."""
    if not (words := _words(kernel, _HERE)):
        return []
    paths = [_executable(words[0]), *(_option(word)[1] for word in words[1:])]
    return list(dict.fromkeys(Path(path).absolute() for path in paths if os.path.isfile(path)))


def rebase(kernel: str, folder: Path) -> str:
    """Gives a kernel's name relative to the working directory, from its name relative to `folder`."""
    if folder.resolve() == Path.cwd():
        return kernel
    if words := _words(kernel, folder):
        first, *arguments = words
        if "/" in first or not shutil.which(first):
            first = _with_slash(rebase_path(first, folder))
        return shlex.join([first, *(_rebase_argument(each, folder) for each in arguments)])
    place, _, function = kernel.rpartition(":")
    return f"{rebase_path(place, folder)}:{function}" if place.endswith(".py") else kernel


def rebase_path(path: str, folder: Path) -> str:
    if os.path.isabs(path) or path.startswith("~") or folder.resolve() == Path.cwd():
        return path
    relative = os.path.relpath(folder.resolve() / path)
    return f"./{relative}" if relative.startswith(("-", "~")) else relative


def identity(kernel: str) -> tuple[str, ...]:
    """Gives a key that is equal for two spellings of one kernel."""
    if words := _words(kernel, _HERE):
        arguments = [
            option + os.path.realpath(value) if _is_path(value, _HERE) else option + value
            for option, value in map(_option, words[1:])
        ]
        return os.path.realpath(_executable(words[0])), *arguments
    place, _, function = kernel.rpartition(":")
    return os.path.realpath(os.path.expanduser(place)) if place.endswith(".py") else place, function


def _is_function(kernel: str, folder: Path) -> bool:
    place, _, function = kernel.rpartition(":")
    if not place or not re.fullmatch(r"[\w.-]+", function):
        return False
    if not place.endswith(".py"):
        return bool(re.fullmatch(r"[\w.-]+", place))
    # With a space, it is either a path or a program whose last argument names a function.
    first = next(iter(place.split()))
    runs = shutil.which(folder.absolute() / first if "/" in first else first)
    return first == place or os.path.isfile(folder / os.path.expanduser(place)) or not runs


def _words(kernel: str, folder: Path) -> list[str]:
    """Splits a program's command as a shell would, though none is run. Any other kernel has no words."""
    if kernel in BUILTINS or "\0" in kernel:
        return []
    if os.path.isfile(folder / os.path.expanduser(kernel)):
        return [_with_slash(kernel)]
    if _is_function(kernel, folder):
        return []
    try:
        words = shlex.split(kernel)
    except ValueError as error:
        raise InputError(f"kernel {kernel}: {str(error).lower()}") from None
    return words if len(words) > 1 or "/" in kernel else []


def _with_slash(path: str) -> str:
    """Gives the path with a slash in it, so that it is not looked for on PATH."""
    return path if "/" in path else f"./{path}"


def _executable(word: str) -> str:
    found = None if "/" in word else shutil.which(word)
    return str(Path(found or os.path.expanduser(word)).absolute())


def _option(word: str) -> tuple[str, str]:
    """Splits `--table=a.bin` into `--table=` and `a.bin`."""
    option, equals, value = word.partition("=")
    return (option + equals, value) if word.startswith("-") and equals else ("", word)


def _is_path(word: str, folder: Path) -> bool:
    return os.path.isfile(folder / word) or ("/" in word and os.path.isdir(folder / word))


def _rebase_argument(word: str, folder: Path) -> str:
    option, value = _option(word)
    return option + _with_slash(rebase_path(value, folder)) if _is_path(value, folder) else word
