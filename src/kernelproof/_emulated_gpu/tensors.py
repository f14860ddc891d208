"""Tensors in the CPU's memory that say they are on the emulated GPU.

Every tensor is on it, except those that a real program would have on the host: what was made with no device
or moved to the CPU, and what was computed from such tensors alone.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

from .extents import is_on_host, is_pinned, pin, put_on_host
from .gpu import Gpu, refuse

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda", 0)
_ANSWERS = {
    vars(torch._C.TensorBase)[name].__get__: answer
    for name, answer in {"device": _CUDA, "is_cuda": True, "is_cpu": False}.items()
} | {Tensor.get_device: 0, Tensor.record_stream: None}
_ADDRESSING = {Tensor.data_ptr, Tensor.__dlpack__, Tensor.untyped_storage}
_MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type_as}


class OnGpu(TorchFunctionMode):
    """Runs torch's operators on the CPU, and keeps track of which tensors would be on the GPU."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if func in _ADDRESSING:
            self._gpu.addressed[id(args[0])] = args[0]
        if not self._gpu.claims_tensors:
            return func(*args, **kwargs)
        if func in _ANSWERS and args[0].is_cpu and not is_on_host(args[0]):
            return _ANSWERS[func]
        if func is Tensor.pin_memory:
            return args[0] if is_pinned(args[0]) else pin(args[0].clone())
        if func is Tensor.is_pinned:
            return is_pinned(args[0])
        if func in _MOVES:
            return _move(func, *args, **kwargs)
        if operator := _library_operator(func):
            with self:  # its Python code is to see the GPU too
                return operator.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **kwargs
                )
        return _compute(func, args, kwargs)


def _compute(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    if device is None and default_device.CURRENT_DEVICE and func in default_device._device_constructors():
        device = default_device.CURRENT_DEVICE
    inputs = list(_tensors((*args, *kwargs.values())))
    stays_on_host = all(map(is_on_host, inputs))
    if device is not None and _type_of(device) in ("cpu", "cuda"):
        stays_on_host, kwargs = _type_of(device) == "cpu", kwargs | {"device": _CPU}
    if kwargs.get("pin_memory"):
        return pin(func(*args, **kwargs | {"pin_memory": False}))
    result = _on_cpu(func, args, kwargs)
    if isinstance(result, Tensor) and any(result is each for each in inputs):
        return result if device is None else _placed(result, result, stays_on_host)
    for tensor in _tensors([result]) if stays_on_host else ():
        put_on_host(tensor)
    return result


def _on_cpu(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        if not torch.is_autocast_enabled("cuda"):
            return func(*args, **kwargs)
        with torch.autocast("cpu", torch.get_autocast_dtype("cuda")):
            return func(*args, **kwargs)
    except NotImplementedError as error:
        if lacking := re.match(r"Could not run '(.+?)' with arguments from the 'CPU' backend", str(error)):
            refuse(f"{lacking[1]}, which torch has only for GPUs")
        raise


def _move(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if func is Tensor.to or func is Tensor.type_as:
        like = next(_tensors([*args, *kwargs.values()]), None)
        copy = kwargs.pop("copy", False)
        if like is not None:
            return _placed(tensor.to(like.dtype, copy=copy), tensor, is_on_host(like))
        args = tuple(_CUDA if type(each) is int else each for each in args)
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        to_host = is_on_host(tensor) if device is None else device.type != "cuda"
        other = None if device is None or device.type == "cuda" else device
        return _placed(tensor.to(other, dtype, copy=copy, memory_format=layout), tensor, to_host)
    return _placed(tensor, tensor, func is not Tensor.cuda)


def _placed(result: Tensor, source: Tensor, on_host: bool) -> Tensor:
    """Puts the result on the host or on the GPU. It is copied if it is its source, and changes sides."""
    if result is source and is_on_host(source) != on_host:
        result = result.clone()
    if on_host:
        put_on_host(result)
    return result


def _library_operator(func: Any) -> Any:
    """Gives the operator behind a call, if a library has registered it for GPUs."""
    if isinstance(func, torch._ops.OpOverloadPacket) and func.overloads() == ["default"]:
        func = func.default
    if not isinstance(func, torch._ops.OpOverload) or func.namespace in ("aten", "prims", "profiler"):
        return None
    return func if torch._C._dispatch_has_computed_kernel_for_dispatch_key(func.name(), "CUDA") else None


def _type_of(device: Any) -> str:
    return "cuda" if isinstance(device, int) else torch.device(device).type


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)
