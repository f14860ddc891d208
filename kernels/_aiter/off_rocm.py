"""Importing AITER's Triton and plain torch operators where `import aiter` fails. No kernel is changed."""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

# Their `__init__` imports much else, down to HIP builds.
_BYPASSED = ("aiter", "aiter.ops", "aiter.ops.flydsl", "aiter.ops.triton", "aiter.ops.triton.quant")
# What the Kimi-K3 modules import for their launches, and their quantizers never use.
_LAUNCH_ONLY = (
    "aiter.jit.utils.chip_info",
    "aiter.ops.flydsl.utils",
    "aiter.ops.flydsl.kernels.tensor_shim",
    "aiter.ops.flydsl.kernels.kimi_k3_kda_input_group64_gfx950",
)
_AMD_OPTIONS = {"waves_per_eu", "matrix_instr_nonkdim", "kpack"}
_ARCHITECTURE = "gfx950"


def import_module(folder: Path, name: str) -> ModuleType:
    """`folder` holds the package `aiter`'s files."""
    for package in _BYPASSED:
        _register_without_running(package, folder.joinpath(*package.split(".")[1:]))
    if not name.startswith("aiter.ops.triton."):
        for absent in _LAUNCH_ONLY:
            sys.modules.setdefault(absent, _Absent(absent))
        return importlib.import_module(name)
    _answer_for_the_device()
    _trust_assumptions()
    # The default of an argument that the adapters always pass.
    vars(sys.modules["aiter"]).setdefault("dtypes", SimpleNamespace(fp8=torch.float8_e4m3fn))
    module = importlib.import_module(name)
    _drop_amd_options(module)
    return module


def _register_without_running(name: str, folder: Path) -> None:
    if name not in sys.modules and folder.is_dir():
        spec = spec_from_file_location(name, folder / "__init__.py")
        assert spec
        sys.modules[name] = module_from_spec(spec)
        if "." in name:
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, sys.modules[name])


def _answer_for_the_device() -> None:
    import triton

    # Later versions ask the driver on import.
    active = SimpleNamespace(get_current_target=lambda: SimpleNamespace(arch=_ARCHITECTURE))
    with patch.object(triton.runtime, "driver", SimpleNamespace(active=active)):
        arch_info: Any = importlib.import_module("aiter.ops.triton.utils._triton.arch_info")
    arch_info.get_arch = lambda: _ARCHITECTURE
    if triton.knobs.runtime.interpret or not torch.cuda.is_available():
        device_info: Any = importlib.import_module("aiter.ops.triton.utils.device_info")
        device_info.get_num_sms = lambda: 1


def _trust_assumptions() -> None:
    """Some of AITER's `tl.assume` are false. A GPU never checks one, but the interpreter would stop there."""
    from triton.runtime.interpreter import interpreter_builder

    interpreter_builder.create_assume = lambda condition: None


def _drop_amd_options(module: ModuleType) -> None:
    """NVIDIA's compiler rejects them, unless a kernel takes them as parameters of its own."""
    from triton.runtime import KernelInterface

    def launch(run: Callable[..., Any], unknown: set[str], *args: Any, **kwargs: Any) -> Any:
        return run(*args, **{key: value for key, value in kwargs.items() if key not in unknown})

    for kernel in vars(module).values():
        if isinstance(kernel, KernelInterface) and "run" not in vars(kernel):
            kernel.run = functools.partial(launch, kernel.run, _AMD_OPTIONS - set(kernel.arg_names))


class _Absent(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise NotImplementedError(f"{self.__name__}.{name} needs ROCm")

        return refuse
