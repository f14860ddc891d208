"""Compiles HIP device code without ROCm: by Clang, with the HIP headers in Triton's wheel."""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from kernelproof.kernels._registry import Broken, Unavailable

_OLDEST = 20  # the first Clang that knows gfx950
_INSTALL = "apt install clang-22 lld-22"
_DEVICE_CODE = (
    *("-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib", "-w"),
    *("-include", "__clang_hip_runtime_wrapper.h", "-include", "hip/hip_runtime.h"),
    *("-D__HIP_PLATFORM_AMD__=1", "-mcode-object-version=5"),
)
# threadIdx, blockIdx and blockDim call these functions of ROCm's device library, each of which is a builtin.
_INDICES = {"local_id": "workitem_id", "group_id": "workgroup_id", "local_size": "workgroup_size"}
_PRELUDE = "".join(
    f'extern "C" __device__ inline size_t __ockl_get_{name}(unsigned axis) {{'
    f"  return axis == 0 ? __builtin_amdgcn_{builtin}_x()"
    f"       : axis == 1 ? __builtin_amdgcn_{builtin}_y() : __builtin_amdgcn_{builtin}_z(); }}\n"
    for name, builtin in _INDICES.items()
)
# Triton's wheel lacks these. AITER's headers include them, and its cache write uses nothing of theirs.
_EMPTY_HEADERS = ("hip_fp16.h", "hip_bf16.h", "hip_bfloat16.h")


@cache
def find() -> tuple[str, str]:
    """Gives the newest Clang on the PATH that can compile and link for both GPUs, and its version."""
    names = {each.name for folder in os.get_exec_path() for each in Path(folder).glob("*clang++*")}
    found = []
    for path in (shutil.which(name) for name in names if re.fullmatch(r"(amd)?clang\+\+(-\d+)?", name)):
        version = re.search(r"clang version ((\d+)[\d.]*)", _output(path, "--version")) if path else None
        if path and version and int(version[2]) >= _OLDEST:
            linker = _output(path, "-print-prog-name=lld").strip()
            found += [(int(version[2]), path, version[1])] if shutil.which(linker) else []
    if not found:
        raise Unavailable(f"no HIP compiler: it needs Clang {_OLDEST} or later with its lld: {_INSTALL}")
    return max(found)[1:]


def build(source: str, architecture: str, flags: Sequence[str]) -> bytes:
    """Gives the code object, kept in Triton's cache until the source, a header or the compiler changes."""
    if find_spec("triton") is None:
        raise Unavailable("no Triton: its HIP headers are needed, and the package triton is not installed")
    import triton
    from triton.runtime.cache import get_cache_manager

    clang, version = find()
    headers = Path(triton.__file__).parent / "backends" / "amd" / "include"
    command = [
        clang,
        *_DEVICE_CODE,
        f"--offload-arch={architecture}",
        *flags,
        f"-I{headers}",
        "-I.",
        "kernel.hip",
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.hip").write_text(_PRELUDE + source)
        Path(folder, "hip").mkdir()
        for name in _EMPTY_HEADERS:
            Path(folder, "hip", name).touch()
        preprocessed = _run([*command, "-E", "-o", "-"], folder)
        store = get_cache_manager(hashlib.sha256(repr((command, version, preprocessed)).encode()).hexdigest())
        if not (path := store.get_file("kernel.hsaco")):
            _run([*command, "-o", "kernel.hsaco"], folder)
            path = store.put(Path(folder, "kernel.hsaco").read_bytes(), "kernel.hsaco")
    return Path(path).read_bytes()


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def _run(command: list[str], folder: str) -> bytes:
    done = subprocess.run(command, cwd=folder, capture_output=True)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines() or [f"exit status {done.returncode}"]
        first = next((line for line in lines if "error" in line), lines[0])
        raise Broken(f"AITER's HIP source does not compile with {command[0]}: {first}")
    return done.stdout
