"""Importing a user's FILE.py:FUNCTION or MODULE:FUNCTION."""

import importlib
import json
import os
import sys
import traceback
import types
from collections.abc import Iterator
from functools import cache, reduce
from itertools import islice
from pathlib import Path

from kernelproof._errors import InputError, suggestion
from kernelproof._pyproject import find_pyproject
from kernelproof.kernels._registry import Kernel

from . import copies


def split(name: str) -> tuple[str, str]:
    place, _, function = name.rpartition(":")
    return place, function


def package_of(path: Path) -> tuple[Path, str]:
    """Gives the folder above a file's outermost package, and the name of its innermost."""
    root, package = path.parent, list[str]()
    while (root / "__init__.py").exists():
        package.insert(0, root.name)
        root = root.parent
    return root, ".".join(package)


def search_folders() -> list[str]:
    """Gives the project's root first, so that a module's name means the same in all its folders."""
    pyproject = find_pyproject(Path.cwd())
    return [*([str(pyproject.parent)] if pyproject else []), os.getcwd()]


def reload(name: str, files: dict[str, str]) -> Kernel:
    """Imports the kernel anew, with copies in the place of these files."""
    copies.use(files)
    load.cache_clear()
    sys.path[:] = dict.fromkeys(sys.path)
    return load(name)


@cache
def load(name: str) -> Kernel:
    place, attribute = split(name)
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise InputError(f"kernel {name}: the file {place} does not exist")
    try:
        module = import_file(Path(place).expanduser().absolute()) if place.endswith(".py") else _import(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"kernel {name}: importing {place} raised {describe(error)}") from None
    try:
        function = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        functions = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(
            f"kernel {name}: {place} has no {attribute!r}; {suggestion(attribute, functions)}"
        ) from None
    if not callable(function):
        raise InputError(f"kernel {name}: {attribute} is not a function")
    return function


def describe(error: BaseException) -> str:
    """Gives the exception, with the innermost line that is neither a library's nor this package's."""
    here = os.path.dirname(__file__)
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((here, "<")) and "-packages" not in frame.filename
    ]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    words = f"{type(error).__name__}{where}: {str(error).strip()[:2000]}".removesuffix(": ")
    *_, cause = islice(_causes(error), 32)
    if (reason := str(cause).strip()[:2000]) not in words:  # Triton's own error may give only the place
        words += f" (caused by {type(cause).__name__}: {reason})"
    if "source code string cannot contain null bytes" in words:  # Python does not say of which module
        words += ", as a file in UTF-16 or UTF-32 does; save the imported file as UTF-8"
    return words


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _import(name: str) -> types.ModuleType:
    sys.path[:0] = search_folders()
    return importlib.import_module(name)


def import_file(path: Path) -> types.ModuleType:
    if not (encoding := json.detect_encoding(path.read_bytes())).startswith("utf-8"):
        raise SyntaxError(f"Python cannot read {encoding[:6].upper()}; save the file as UTF-8")
    root, package = package_of(path)
    sys.path[:0] = [str(root), *search_folders()]
    sys.path.append(str(path.parent))
    module = types.ModuleType(f"_kernel_{path.stem}")
    module.__file__, module.__package__ = str(path), package
    sys.modules[module.__name__] = module
    exec(copies.code_of(path), vars(module))
    return module
