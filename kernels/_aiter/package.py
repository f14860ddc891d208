"""Finding the installed AITER, and importing its operators."""

import importlib
import re
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelproof.kernels._aiter import off_rocm
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Broken, Kernel, Unavailable

_used: set[Path] = set()  # the packages whose modules, binaries or sources this process has loaded


def locate() -> Path:
    """Gives the folder of the package, which is not imported."""
    spec = find_spec("aiter")
    if spec is None or spec.origin is None:
        raise Unavailable("no AITER: the package amd-aiter is not installed")
    folder = Path(spec.origin).parent
    is_package = bool(spec.submodule_search_locations)
    if is_package and (folder / "ops" / "triton").is_dir():
        return folder
    if is_package and ((folder / "ops").is_dir() or _distribution(folder)):
        raise Broken(f"broken AITER: {folder} has no ops/triton; install amd-aiter again")
    raise Unavailable(f"no AITER: {spec.origin} is the unrelated package `aiter`; ROCm's is amd-aiter")


def find(function: str, *modules: str) -> str:
    """Gives the first of these modules under `aiter.ops` that is there. AITER has moved some."""
    folder = locate()
    for name in modules:
        if (folder / "ops" / f"{name.replace('.', '/')}.py").is_file():
            return f"aiter.ops.{name}"
    raise _lacks(function)


def operator(target: Target, function: str, *modules: str, absent: Sequence[str] = ()) -> Kernel:
    """Gives AITER's function from the first of these modules under `aiter.ops` that is there."""
    return getattr(module_with(target, function, *modules, absent=absent), function)


def triton_modules(folder: str, name: str) -> tuple[str, str]:
    """Gives both places of a Triton module: in the folder to which a later AITER has moved it, and above."""
    return f"triton.{folder}.{name}", f"triton.{name}"


def module_with(target: Target, function: str, *modules: str, absent: Sequence[str] = ()) -> ModuleType:
    """Imports the module that has the function. Off ROCm, the modules named as `absent` are left out."""
    found = module(target, find(function, *modules), absent)
    if not hasattr(found, function):
        raise _lacks(function)
    return found


def module(target: Target, name: str, absent: Sequence[str] = ()) -> ModuleType:
    """Imports one of AITER's modules by its full name."""
    folder = locate()
    if name.startswith("aiter.ops.triton.") and find_spec("triton") is None:
        raise Unavailable("no Triton: the package triton is not installed")
    _used.add(folder)
    try:
        if target.rocm:
            return importlib.import_module(name)
        return off_rocm.import_module(folder, name, target, absent)
    except (Exception, SystemExit) as error:  # AITER exits when a build fails
        raise Broken(f"broken AITER in {folder}: {name} cannot be imported: {cause(error)}") from None


def _lacks(function: str) -> Unavailable:
    return Unavailable(f"no such operator: AITER {version(locate())} has no {function}")


def shipped(*parts: str) -> Path:
    """Gives a source or binary of AITER's. A wheel has them in aiter_meta, and a checkout at its root."""
    folder = locate()
    root = folder.parent if (folder.parent / "csrc").is_dir() else folder.parent / "aiter_meta"
    if not (path := root.joinpath(*parts)).exists():
        raise Broken(f"broken AITER in {folder}: {path} is missing")
    _used.add(folder)
    return path


def warmed_up(kernel: Kernel, *smallest: Any) -> Kernel:
    """Calls the kernel once, so that AITER's build, which takes minutes, counts as loading."""
    try:
        kernel(*smallest)
    except (Exception, SystemExit) as error:
        raise Broken(f"broken AITER: it could not build or launch its kernel: {cause(error)}") from None
    return kernel


def cause(error: BaseException) -> str:
    """Gives an error's type and the first line of its message."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def imported() -> dict[str, str]:
    """Gives the version and folder of any AITER that this process has loaded, and FlyDSL's version."""
    flydsl = getattr(sys.modules.get("flydsl"), "__version__", None)
    versions = {"flydsl": str(flydsl)} if flydsl else {}
    if not _used and "aiter" not in sys.modules:
        return versions
    try:
        folder = locate()
    except (Unavailable, Broken):
        return versions
    if folder in _used or "aiter" in sys.modules:
        versions |= {"aiter": version(folder), "aiter_path": str(folder)}
    return versions


def version(folder: Path) -> str:
    """Gives the version of this very copy, as another may be installed further down the search path."""
    stamp = folder / "_version.py"
    if stamp.is_file() and (found := re.search(r"__version__ = .*?['\"](.+?)['\"]", stamp.read_text())):
        return found[1]
    return each.version if (each := _distribution(folder)) else "unversioned"


def _distribution(folder: Path) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name="amd-aiter", path=[str(folder.parent)])), None)
