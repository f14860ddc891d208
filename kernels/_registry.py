"""The built-in kernels by name. Nothing heavy is imported until one is loaded."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

Kernel = Callable[..., Any]
_ENCODERS = ("e4m3_encode", "prepack_row", "prepack_group64")


class Unavailable(Exception):
    """A kernel cannot run on this machine, for the reason given."""


@dataclass(frozen=True)
class Request:
    """What a contract asks of a kernel."""

    operation: str
    fmt: str
    variant: str | None
    lineage: tuple[str, ...]  # the built-in contracts that it is or extends


@dataclass(frozen=True)
class Builtin:
    summary: str
    has: Callable[[Request], bool]
    load: Callable[[Request, str], Kernel]  # takes the device, and may raise Unavailable


def _is_reciprocal_store(request: Request) -> bool:
    return request.operation == "kv_store" and request.variant == "reciprocal"


def _load_ours(package: str, request: Request, device: str) -> Kernel:
    import torch

    if find_spec(package) is None:
        raise Unavailable(f"{package} is not installed")
    module = importlib.import_module(f"kernelproof.kernels._{package}")
    kernel = getattr(module, "kv_store_reciprocal" if _is_reciprocal_store(request) else request.operation)
    if request.operation in _ENCODERS and request.fmt == "e4m3fnuz":
        return partial(kernel, dtype=torch.float8_e4m3fnuz)
    return kernel


BUILTINS = {
    "torch": Builtin("plain torch, on any device", lambda request: True, partial(_load_ours, "torch")),
    "triton": Builtin(
        "Triton, on a GPU or in the corrected interpreter",
        lambda request: not _is_reciprocal_store(request),
        partial(_load_ours, "triton"),
    ),
}
