"""Imports AITER's operators for an emulated or an NVIDIA GPU, where `import aiter` fails for want of ROCm.

No kernel is changed.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from kernelproof.kernels._aiter.target import Target, native_fp8

# The `__init__` of these packages is never run, since it imports much else, down to HIP builds.
_BYPASSED = (
    "aiter",
    "aiter.jit",
    "aiter.jit.utils",
    "aiter.ops",
    "aiter.ops.flydsl",
    "aiter.ops.triton",
    "aiter.ops.triton._triton_kernels",
    "aiter.ops.triton._triton_kernels.flash_attn_triton_amd",  # Triton 3.9 refuses its autotuners' keys
    "aiter.ops.triton.quant",
)
_AMD_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}
_ON_NVIDIA = "gfx950"  # whose FP8 is NVIDIA's too
_set_aside: dict[tuple[Path, str], dict[str, ModuleType]] = {}


def import_module(folder: Path, name: str, target: Target, absent: Sequence[str] = ()) -> ModuleType:
    """Imports from the package in `folder`. Modules named as `absent` may be imported, but never used."""
    _switch_to(folder, target.architecture)
    if "aiter" not in sys.modules:
        for package in _BYPASSED:
            _register_without_running(package, folder.joinpath(*package.split(".")[1:]))
        _answer_for_rocm(folder, target.architecture)
    for each in absent:
        sys.modules.setdefault(each, _Absent(each))
    if target.amd or not name.startswith("aiter.ops.triton."):
        return importlib.import_module(name)
    _pose_as_amd()
    module = importlib.import_module(name)
    _drop_amd_options(module)
    return module


def _switch_to(folder: Path, architecture: str) -> None:
    """Gives each GPU its own copy of AITER's modules, which keep one GPU's FP8 type and configs."""
    present = getattr(sys.modules.get("aiter"), "_imported_for", None)
    if present != (folder, architecture):
        others = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "aiter"}
        if present:
            _set_aside[present] = others
        sys.modules.update(_set_aside.pop((folder, architecture), {}))


def _register_without_running(name: str, folder: Path) -> None:
    if folder.is_dir():
        spec = spec_from_file_location(name, folder / "__init__.py")
        assert spec
        sys.modules[name] = module_from_spec(spec)
        if "." in name:
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, sys.modules[name])


def _answer_for_rocm(folder: Path, architecture: str) -> None:
    """Stands in for the parts of AITER that ask ROCm's tools, or that wrap a function for torch.compile."""
    dtypes = SimpleNamespace(fp8=native_fp8(architecture))
    vars(sys.modules["aiter"]).update(dtypes=dtypes, _imported_for=(folder, architecture))
    answers: dict[str, dict[str, Any]] = {
        "aiter.jit.utils.chip_info": {
            "get_gfx": lambda: architecture,
            "get_gfx_runtime": lambda: architecture,
            "get_cu_num": lambda: torch.cuda.get_device_properties(None).multi_processor_count,
        },
        "aiter.jit.utils.torch_guard": {"torch_compile_guard": lambda *_, **__: lambda function: function},
    }
    for name, functions in answers.items():
        sys.modules[name] = _Absent(name)
        vars(sys.modules[name]).update(functions)


def _pose_as_amd() -> None:
    """Tells AITER that the GPU is a gfx950, since it ships configs for AMD's GPUs alone."""
    import triton

    # Later versions ask the driver on import.
    active = SimpleNamespace(get_current_target=lambda: SimpleNamespace(arch=_ON_NVIDIA))
    with patch.object(triton.runtime, "driver", SimpleNamespace(active=active)):
        arch_info: Any = importlib.import_module("aiter.ops.triton.utils._triton.arch_info")
    arch_info.get_arch = lambda: _ON_NVIDIA


def _drop_amd_options(module: ModuleType) -> None:
    """Drops AMD's launch options, which NVIDIA's compiler rejects unless a kernel takes them itself."""
    from triton.runtime import KernelInterface

    def launch(run: Callable[..., Any], unknown: set[str], *args: Any, **kwargs: Any) -> Any:
        return run(*args, **{key: value for key, value in kwargs.items() if key not in unknown})

    for kernel in vars(module).values():
        if isinstance(kernel, KernelInterface) and "run" not in vars(kernel):
            kernel.run = functools.partial(launch, kernel.run, _AMD_OPTIONS - set(kernel.arg_names))


class _Absent(ModuleType):
    """A module from which any name can be imported, as a function that raises when it is called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"{self.__name__}.{name} needs ROCm")

        return refuse
