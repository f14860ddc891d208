"""Finding the installed AITER, and importing its operators."""

import importlib
import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from kernelproof.kernels._aiter import off_rocm
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Unavailable


def locate() -> Path:
    """The folder of the package, which is not imported."""
    spec = find_spec("aiter")
    if spec is None or spec.origin is None:
        raise Unavailable("no AITER: the package amd-aiter is not installed")
    folder = Path(spec.origin).parent
    if not spec.submodule_search_locations or not (folder / "ops").is_dir():
        raise Unavailable(f"no AITER: {spec.origin} is the unrelated package `aiter`; ROCm's is amd-aiter")
    return folder


def operator(target: Target, function: str, *modules: str) -> ModuleType:
    """The module under `aiter.ops` that has the function. AITER has moved some, so there may be several."""
    folder = locate()
    present = [name for name in modules if (folder / "ops" / f"{name.replace('.', '/')}.py").is_file()]
    if present:
        name = f"aiter.ops.{present[0]}"
        try:
            module = importlib.import_module(name) if target.rocm else off_rocm.import_module(folder, name)
        except Exception as error:
            raise Unavailable(f"broken AITER: {name} cannot be imported: {cause(error)}") from None
        if hasattr(module, function):
            return module
    raise Unavailable(f"no such operator: AITER {_version(folder)} has no {function}")


def cause(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def imported() -> dict[str, str]:
    """The version and the folder of the AITER that this process has imported, if any."""
    if "aiter" not in sys.modules:
        return {}
    try:
        folder = locate()
    except Unavailable:
        return {}
    return {"aiter": _version(folder), "aiter_path": str(folder)}


def _version(folder: Path) -> str:
    """Of this very copy, as another may be installed further down the search path."""
    stamp = folder / "_version.py"
    if stamp.is_file() and (found := re.search(r"__version__ = .*?['\"](.+?)['\"]", stamp.read_text())):
        return found[1]
    beside = metadata.distributions(name="amd-aiter", path=[str(folder.parent)])
    return next((each.version for each in beside), "unversioned")
