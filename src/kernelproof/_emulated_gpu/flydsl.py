"""Compiles FlyDSL's kernels for an emulated GPU, and launches them there.

FlyDSL compiles a launcher for the host too, which calls MLIR's GPU runtime, the C functions named `mgpu…`.
Here that launcher is linked against callbacks into the emulator.
"""

import ctypes
import hashlib
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int32, c_size_t, c_ssize_t, c_void_p
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

from kernelproof._emulator import code_object
from kernelproof._emulator.errors import Unsupported
from kernelproof._imports import once_imported

_JIT = "flydsl.compiler.jit_function"
# A launch has ended when it returns, so there is nothing to wait for.
_IDLE = (
    "mgpuModuleUnload",
    "mgpuSetDefaultDevice",
    *(f"mgpuStream{verb}" for verb in ("Create", "Destroy", "Synchronize", "WaitEvent")),
    *(f"mgpuEvent{verb}" for verb in ("Create", "Destroy", "Synchronize", "Record")),
)
_NOT_EMULATED = (
    "mgpuLaunchClusterKernel",
    "mgpuModuleLoadJIT",
    *(f"mgpuMem{verb}" for verb in ("Alloc", "Free", "cpy", "set16", "set32")),
)
# MLIR runs `ld.lld -shared OBJECT -o RESULT`.
_LINK = "import sys; from triton._C.libtriton import amd; amd.link_hsaco(sys.argv[2], sys.argv[4])"


@contextmanager
def hooked(architecture: str) -> Iterator[None]:
    """Sends FlyDSL's kernels to the emulator, whether FlyDSL has been imported or is imported meanwhile."""
    with _environment(FLYDSL_GPU_ARCH=architecture), once_imported(_JIT, partial(_patched, architecture)):
        yield


@contextmanager
def _patched(architecture: str, jit: ModuleType) -> Iterator[None]:
    # Before 0.5 a function keeps its first target, and would take gfx950's binary for gfx942's too.
    target = property(
        lambda function: jit.get_backend().target,
        lambda function, value: vars(function).update(_backend_target=value),
    )
    with (
        _environment(ARCH=architecture, ROCM_PATH=str(_toolkit())),
        patch.object(jit.CompiledArtifact, "_get_func_exe", _emulated_entry),
        patch.object(jit.JitFunction, "_backend_target", target, create=True),
    ):
        yield


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    """Sets these variables, and afterwards restores them alone, as a kernel may have set others."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@cache
def _toolkit() -> Path:
    """Gives a ROCM_PATH with all that FlyDSL's compiler needs: Triton's linker and device libraries."""
    if find_spec("triton") is None:
        raise Unsupported("FlyDSL needs Triton's linker and device libraries here: pip install triton")
    import triton

    package = Path(triton.__file__).parent
    words = ["env", f"PYTHONPATH={package.parent}", sys.executable, "-c", _LINK]
    script = f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n'
    root = Path(triton.knobs.cache.dir, f"flydsl-toolkit-{hashlib.sha256(script.encode()).hexdigest()[:16]}")
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            draft = Path(scratch, "toolkit")
            linker = draft / "llvm" / "bin" / "ld.lld"
            linker.parent.mkdir(parents=True)
            linker.write_text(script)
            linker.chmod(0o755)
            (draft / "amdgcn").mkdir()
            (draft / "amdgcn" / "bitcode").symlink_to(package / "backends" / "amd" / "lib")
            with suppress(OSError):  # another worker was first
                draft.rename(root)
    return root


@cache
def _emulated_entry(artifact: Any) -> "_Launcher":
    return _Launcher(artifact)


class _Launcher:
    """One of FlyDSL's compiled host functions, with the runtime that it calls."""

    def __init__(self, artifact: Any) -> None:
        from flydsl._mlir import ir
        from flydsl.compiler import jit_executor, jit_function

        if artifact._post_load_processors:
            raise Unsupported("this FlyDSL kernel sets variables on the device when it is loaded")
        self._modules: list[bytes] = []
        self._kernels: list[tuple[bytes, str]] = []
        self._error: BaseException | None = None
        self._runtime = self._callbacks()
        # The first library is the runtime for real GPUs.
        libraries = jit_executor._resolve_runtime_libs()[1:]
        self._context = jit_function._create_mlir_context()
        with self._context:
            self._engine = jit_executor.ExecutionEngine(ir.Module.parse(artifact.ir), shared_libs=libraries)
            for name, function in self._runtime.items():
                self._engine.raw_register_runtime(name, ctypes.cast(function, c_void_p))
            self._engine.initialize()
        if artifact._uses_explicit_module:
            jit_executor._load_gpu_modules(self._engine)
        self._entry = CFUNCTYPE(None, c_void_p)(self._engine.raw_lookup(artifact._entry))

    def __call__(self, packed_arguments: Any) -> None:
        self._entry(packed_arguments)
        error, self._error = self._error, None
        if error:
            raise error

    def _callbacks(self) -> dict[str, Any]:
        launch = CFUNCTYPE(None, c_void_p, *[c_ssize_t] * 6, c_int32, c_void_p, POINTER(c_void_p))
        refuse = CFUNCTYPE(c_void_p)
        return {
            "mgpuModuleLoad": CFUNCTYPE(c_void_p, c_void_p, c_size_t)(self._load_module),
            "mgpuModuleGetFunction": CFUNCTYPE(c_void_p, c_void_p, c_char_p)(self._get_function),
            "mgpuLaunchKernel": launch(partial(self._keeping_errors, self._launch)),
            **{name: refuse(partial(self._keeping_errors, _refuse, name)) for name in _NOT_EMULATED},
            # Any harmless C function will do, but no callback, since modules unload after Python has ended.
            **dict.fromkeys(_IDLE, ctypes.CDLL(None).getpid),
        }

    def _keeping_errors(self, function: Callable[..., None], *arguments: Any) -> None:
        """Calls a function from C code, and keeps its first exception until the host function returns."""
        if self._error is None:
            try:
                function(*arguments)
            except BaseException as error:
                self._error = error

    def _load_module(self, address: int, size: int) -> int:
        self._modules.append(ctypes.string_at(address, size))
        return len(self._modules)  # handles start from 1, since 0 is a null pointer

    def _get_function(self, module: int, name: bytes) -> int:
        kernel = self._modules[module - 1], name.decode()
        if kernel not in self._kernels:
            self._kernels.append(kernel)
        return self._kernels.index(kernel) + 1

    def _launch(self, handle: int, *configuration: Any) -> None:
        from kernelproof import amd  # which imports this package

        *sizes, shared_memory, _stream, pointers = configuration
        code, name = self._kernels[handle - 1]
        explicit = code_object.load(code).kernel(name).explicit_arguments
        arguments = [ctypes.string_at(pointers[index], each.size) for index, each in enumerate(explicit)]
        amd.launch(code, name, tuple(sizes[:3]), tuple(sizes[3:]), arguments, shared_memory)


def _refuse(name: str) -> NoReturn:
    raise Unsupported(f"FlyDSL's launcher calls {name}, which is not emulated")
