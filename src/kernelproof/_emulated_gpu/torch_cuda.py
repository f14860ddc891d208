"""What `torch.cuda` answers on the emulated GPU. There, a launch has ended when it returns."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from kernelproof._emulator.dispatch import LDS_BYTES

from .gpu import MODELS, Gpu

_ROCM = "7.0.0"


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Stream:
    cuda_stream = stream_id = device_index = 0
    device = torch.device("cuda", 0)
    __init__ = synchronize = wait_stream = wait_event = __enter__ = __exit__ = _nothing

    def record_event(self, event: Any = None) -> Any:
        return event or _Event()


class _Event:
    __init__ = record = wait = synchronize = _nothing

    def elapsed_time(self, other: Any) -> float:
        raise RuntimeError("an emulated GPU is never timed")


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
def answering_for(gpu: Gpu) -> Iterator[None]:
    device = properties(gpu.architecture)
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": _Stream(),
        "default_stream": _Stream(),
        "get_device_properties": device,
        "get_device_name": device.name,
        "get_device_capability": (device.major, device.minor),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        **dict.fromkeys(("synchronize", "set_device", "set_stream", "set_rng_state", "empty_cache", "init")),
        **dict.fromkeys(("stream", "device_of"), nullcontext()),
    }
    functions: dict[str, Any] = {name: _always(answer) for name, answer in answers.items()}
    functions |= {"Stream": _Stream, "Event": _Event, "_exchange_device": _always(0)}
    functions["_maybe_exchange_device"] = _always(0)
    before = {name: getattr(torch.cuda, name) for name in functions}
    vars(torch.cuda).update(functions)
    try:
        with patch.multiple(torch.version, hip=_ROCM, cuda=None):
            yield
    finally:
        vars(torch.cuda).update(before)


def _always(answer: Any) -> Any:
    return lambda *args, **kwargs: answer
