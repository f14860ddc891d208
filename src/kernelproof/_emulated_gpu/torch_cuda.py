"""What `torch.cuda` says about the emulated GPU. Launches are synchronous, so streams do nothing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from itertools import count
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from kernelproof._emulator.dispatch import LDS_BYTES

from .gpu import MODELS, Gpu, refuse

_ROCM = "7.0.0"
_stream_ids = count()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Stream(torch.Stream):
    cuda_stream = 0
    __init__ = synchronize = wait_stream = wait_event = __enter__ = __exit__ = _nothing  # type: ignore[assignment]

    def __new__(cls, *args: Any, **kwargs: Any) -> "_Stream":
        cuda = torch._C._autograd.DeviceType.CUDA.value
        return super().__new__(cls, stream_id=next(_stream_ids), device_index=0, device_type=cuda)

    def record_event(self, event: Any = None) -> Any:
        return event or _Event()


class _Event:
    __init__ = record = wait = synchronize = _nothing

    def elapsed_time(self, other: Any) -> float:
        refuse("a kernel that times itself")


class _Graph:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse("a graph")


_DEFAULT_STREAM = _Stream()


def properties(architecture: str) -> SimpleNamespace:
    name, units = MODELS[architecture]
    return SimpleNamespace(
        name=name,
        gcnArchName=f"{architecture}:sramecc+:xnack-",
        major=9,
        minor=int(architecture[4]),
        multi_processor_count=units,
        warp_size=64,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=131072,
        shared_memory_per_block=LDS_BYTES[architecture],
        shared_memory_per_multiprocessor=LDS_BYTES[architecture],
        L2_cache_size=4 << 20,
        total_memory=192 << 30,
    )


@contextmanager
def patched(gpu: Gpu) -> Iterator[None]:
    """Makes torch look like a ROCm build with this GPU, for the length of the block."""
    device = properties(gpu.architecture)
    common = {"is_available": True, "device_count": 1, "current_stream": _DEFAULT_STREAM}
    common |= dict.fromkeys(("synchronize", "set_stream", "empty_cache"))
    cuda = _always(
        **common,
        is_initialized=True,
        is_bf16_supported=True,
        is_current_stream_capturing=False,
        current_device=0,
        default_stream=_DEFAULT_STREAM,
        get_device_properties=device,
        get_device_name=device.name,
        get_device_capability=(device.major, device.minor),
        get_arch_list=[gpu.architecture],
        mem_get_info=(device.total_memory,) * 2,
        get_rng_state=torch.zeros(16, dtype=torch.uint8),
        _exchange_device=0,
        _maybe_exchange_device=0,
        **dict.fromkeys(("set_device", "set_rng_state", "init")),
        **dict.fromkeys(("stream", "device_of"), nullcontext()),
    )
    cuda |= {"Stream": _Stream, "Event": _Event, "CUDAGraph": _Graph}
    cuda["_lazy_init"] = partial(refuse, "this call into the GPU's runtime")
    accelerator = _always(
        **common,
        current_accelerator=torch.device("cuda"),
        device_index=nullcontext(),
        **dict.fromkeys(("current_device_index", "current_device_idx"), 0),
        **dict.fromkeys(("set_device_index", "set_device_idx")),
    )
    module_of = torch.get_device_module
    replacements: dict[ModuleType, dict[str, Any]] = {
        torch: {"get_device_module": cache(lambda device=None: module_of(device or "cuda"))},
        torch._C: _always(_cuda_getCurrentRawStream=0),
        torch.accelerator: accelerator,
        torch.backends.cuda: _always(is_built=True),
        torch.cuda: cuda,
        torch.cuda.nvtx: _always(range_push=0, range_pop=0, mark=None),
        torch.version: {"hip": _ROCM, "cuda": None},
    }
    with ExitStack() as stack:
        for module, values in replacements.items():
            stack.enter_context(_replaced(vars(module), values))
        yield


@contextmanager
def _replaced(names: dict[str, Any], values: dict[str, Any]) -> Iterator[None]:
    """Does what `mock.patch.multiple` does, quickly enough for every call of a kernel."""
    before = {name: names[name] for name in values if name in names}
    names.update(values)
    try:
        yield
    finally:
        for name in values:
            del names[name]
        names.update(before)


def _always(**answers: Any) -> dict[str, Callable[..., Any]]:
    """Gives, for each name, a function that returns that answer whatever it is passed."""
    return {name: partial(_answer, answer) for name, answer in answers.items()}


def _answer(answer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return answer
