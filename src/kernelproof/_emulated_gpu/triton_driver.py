"""A driver for Triton that has its kernels compiled for the emulated GPU, and launches the binaries there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from kernelproof._emulator import code_object

from .gpu import Gpu, TooLarge, active, refuse
from .torch_cuda import properties
from .triton_sources import current_file

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16}


@contextmanager
def installed(triton: ModuleType, gpu: Gpu) -> Iterator[None]:
    """Makes the emulated GPU's driver Triton's active one, for the length of the block."""
    drivers = triton.runtime.driver
    before = drivers._active  # `active` would look for a GPU
    drivers.set_active(_Driver(gpu.architecture))
    try:
        yield
    except RuntimeError as error:
        if "compatible backends for target (cpu)" in str(error):  # Inductor sees where the tensors really are
            refuse("a Triton kernel under torch.compile")
        raise
    finally:
        drivers.set_active(before)


class _Driver:
    def __init__(self, architecture: str) -> None:
        self._architecture, device = architecture, properties(architecture)
        limits = {
            "arch": architecture,
            "warpSize": device.warp_size,
            "multiprocessor_count": device.multi_processor_count,
            "max_shared_mem": device.shared_memory_per_block,
            "max_num_regs": device.regs_per_multiprocessor,
            "max_threads_per_sm": device.max_threads_per_multi_processor,
        }
        self.launcher_cls = _Launcher
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: limits,
            load_binary=_load_binary,
        )

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("hip", self._architecture, 64)

    def get_current_device(self) -> int:
        """Gives a number for each architecture, since Triton keeps its binaries by it."""
        return int(self._architecture.removeprefix("gfx"))

    def get_current_stream(self, device: int | None = None) -> int:
        """Gives stream 0, and counts a call of a kernel, since Triton asks once before it compiles each."""
        if gpu := active():
            gpu.unlaunched += 1
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> ModuleType:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        """Gives a benchmark under which every config runs once, and they all tie."""
        return lambda call, quantiles: (call(), [0.0] * len(quantiles))[1]

    def get_empty_cache_for_benchmark(self) -> NoReturn:
        refuse("a kernel that times itself")


def _load_binary(name: str, binary: bytes, *rest: Any) -> tuple[None, bytes, int, int, int]:
    """Gives the module, function, registers, spills and most threads. With no module, none is unloaded."""
    kernel = code_object.load(binary).kernel(name)
    return None, binary, 8 * (kernel.rsrc1 % 64 + 1), kernel.scratch_bytes // 4, kernel.most_threads


class _Launcher:
    """What Triton calls to launch one compiled kernel."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._source, self._metadata = source, metadata

    def __call__(self, x: int, y: int, z: int, stream: int, binary: bytes, *rest: Any) -> None:
        gpu, metadata, signature = active(), self._metadata, self._source.signature
        assert gpu
        gpu.unlaunched -= 1
        if gpu.triton_budget == 0:
            raise TooLarge
        given = zip(map(str, signature), signature.values(), rest[4:], strict=True)
        arguments = [each for argument in given for each in _flattened(*argument)]
        scratch = getattr(metadata, "global_scratch_size", 0) * x * y * z
        names, values = [name for name, _ in arguments], [value for _, value in arguments]
        values += [torch.empty(scratch, dtype=torch.uint8, device=_device(gpu)) if scratch else None, None]
        code, block = self._code(binary), (64 * metadata.num_warps, 1, 1)
        gpu.launch(
            code,
            metadata.name,
            (int(x), int(y), int(z)),
            block,
            values,
            metadata.shared,
            names,
            partial(_heartbeat, gpu),
        )
        gpu.addressed = {key: each for key, each in gpu.addressed.items() if key not in map(id, values)}

    def _code(self, binary: bytes) -> code_object.CodeObject:
        from triton.runtime.cache import get_cache_manager

        code = code_object.load(binary)
        code.current_file = partial(current_file, self._source)
        if code.listing is None:
            path = get_cache_manager(self._metadata.hash).get_file(f"{self._source.name[:150]}.amdgcn")
            code.listing = Path(path).read_text() if path else None
        return code


def _heartbeat(gpu: Gpu) -> None:
    """Passes a heartbeat on, and charges it to the budget of Triton's launches."""
    gpu.heartbeat()
    if gpu.triton_budget is not None:
        gpu.triton_budget -= 1
        if gpu.triton_budget <= 0 and not gpu.stray:
            raise TooLarge


def _device(gpu: Gpu) -> str:
    return "cuda" if gpu.claims_tensors else "cpu"


def _flattened(name: str, kind: str | Sequence[Any], value: Any) -> Iterator[tuple[str, Any]]:
    """Gives the arguments that the binary takes for one of the Python call's."""
    if not isinstance(kind, str):
        for index, pair in enumerate(zip(kind, value, strict=True)):
            yield from _flattened(f"{name}[{index}]", *pair)
    elif kind.startswith("tensordesc"):
        flags = [
            value.padding == "nan",
            *([value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else []),
        ]
        sizes = [*value.shape, *value.strides]
        yield from _flattened(name, "*", value.base)
        yield from ((name, each) for each in (*sizes, *flags, *sizes))
    elif kind.startswith("*"):
        value = value if torch.is_tensor(value) else getattr(value, "base", value)
        # Triton takes any object that tells an address, as the tensors of triton_kernels do.
        yield name, value.data_ptr() if hasattr(value, "data_ptr") and not torch.is_tensor(value) else value
    elif kind in _FLOATS:
        yield name, int(torch.tensor(value, dtype=_FLOATS[kind]).view(torch.int16))
    elif kind != "constexpr":
        yield name, float(value) if kind.startswith("f") else int(value)
