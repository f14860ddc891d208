"""The built-in kernels by name. Nothing heavy is imported until one is loaded."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from kernelproof._errors import InputError
from kernelproof.kernels._aiter.choice import Choice

Kernel = Callable[..., Any]
_QUANTIZERS = ("quantize_token", "quantize_group128", "quantize_tensor")
_TO_FP8_BLOCKS = ("quantize_mxfp8", "quantize_group128_ue8m0")
_BLOCK_QUANTIZERS = ("quantize_mxfp4", "quantize_nvfp4", *_TO_FP8_BLOCKS)
_ENCODERS = ("e4m3_encode", "prepack_row", "prepack_group64", *_QUANTIZERS, *_TO_FP8_BLOCKS)
_NORM_KINDS = ("", "_fp8_token", "_fp8_group128", "_mxfp4", "_mxfp8")
_NORMS = tuple(f"{add}rms_norm{kind}" for add in ("", "add_") for kind in _NORM_KINDS)
_KIMI = ("kda_input", "latent_tail_bf16", "latent_tail_fp8", "mla_gate")
_MLA_DECODES = ("mla_decode", "mla_decode_fp8", "mla_decode_fp8_q")
_MLA_STORES = ("mla_store", "mla_store_fp8")
_W8A8 = ("gemm_w8a8", "gemm_w8a8_block")
# AITER gives even the smallest product a tile of up to 128 × 256, and compiles it for each K.
_LARGE_TILES = ("gemm_row", "gemm_group64", "kda_input", *_W8A8)
_MIXTURES = ("moe_mxfp4", "moe_mxfp4_gpt_oss")
_ROUTERS = ("moe_routing", "moe_routing_softmax", "moe_routing_gpt_oss")
NO_KERNEL = "it has no kernel for this contract"
_BUILD_SECONDS = 1800  # on ROCm, AITER compiles HIP on import and on first use


class Unavailable(Exception):
    """A kernel cannot run on this machine, for the reason given."""


class Broken(InputError):
    """A kernel's library is installed, and fails to import or to build. That is never a reason to skip."""


@dataclass(frozen=True)
class Request:
    """What a contract asks of a kernel."""

    operation: str
    fmt: str
    variant: str | None
    lineage: tuple[str, ...]  # the built-in contracts that it is or extends
    largest: float | None = None  # of a quantizer's codes, where that is not the format's
    choice: str | None = None  # ARCHITECTURE-NAME of the one binary or tile that is to run
    scale_rule: str | None = None  # with None, any one will do
    ties: str = "even"
    is_own: bool = False  # the operation is a user's, for which no built-in kernel is made


@dataclass(frozen=True)
class Builtin:
    summary: str
    has: Callable[[Request], bool]  # it has a kernel for this; a contract's `kernels` says where it runs
    load: Callable[[Request, str], Kernel]  # takes the device, and may raise Unavailable
    load_seconds: float = 0  # where loading may take longer than any other kernel's
    machine_code: bool = False  # where there is no GPU, it is loaded for an emulated one
    only_when_named: bool = False
    compiles_each_size: bool = False  # so where nobody named a device or a contract, its sweep is short
    # For these operations, an emulator that nobody named leaves out probe shapes and most of the sweep.
    # If nobody named the contract either, only a few cases at one shape run.
    slow_to_emulate: tuple[str, ...] = ()
    choices: Callable[[str], list[Choice]] = lambda architecture: []


def _is_reciprocal_store(request: Request) -> bool:
    return request.operation == "kv_store" and request.variant in ("reciprocal", "reciprocal-finite")


def _load_ours(package: str, request: Request, device: str) -> Kernel:
    import torch

    if find_spec(package) is None:
        raise Unavailable(f"{package} is not installed")
    module = importlib.import_module(f"kernelproof.kernels._{package}")
    name = "kv_store_reciprocal" if _is_reciprocal_store(request) else request.operation
    if not callable(kernel := getattr(module, name, None)):
        raise Unavailable(NO_KERNEL)
    if request.operation in _BLOCK_QUANTIZERS:
        kernel = partial(kernel, **_block_settings(request))
    if request.operation in _MIXTURES:
        kernel = partial(kernel, ties=request.ties)
    if request.operation in (*_MIXTURES, *_ROUTERS) and request.variant:
        kernel = partial(kernel, variant=request.variant)
    if request.operation in _NORMS:
        kernel = partial(kernel, **_norm_settings(request))
    if request.operation in (*_ENCODERS, *_NORMS) and request.fmt == "e4m3fnuz":
        kernel = partial(kernel, dtype=torch.float8_e4m3fnuz)
    if request.operation in _QUANTIZERS and request.largest:
        kernel = partial(kernel, largest=request.largest)
    return kernel


def _block_settings(request: Request) -> dict[str, Any]:
    settings = {
        "scale_rule": request.scale_rule,
        "ties": request.ties,
        "inverse": request.variant == "inverse",
    }
    return {key: value for key, value in settings.items() if value}


def _norm_settings(request: Request) -> dict[str, Any]:
    settings = {"variant": request.variant, "largest": request.largest, "scale_rule": request.scale_rule}
    settings |= {} if request.ties == "even" else {"ties": request.ties}
    return {key: value for key, value in settings.items() if value}


def _load_scaled_mm(request: Request, device: str) -> Kernel:
    from kernelproof.kernels._torch import scaled_mm

    if request.operation not in _W8A8:
        raise Unavailable(NO_KERNEL)
    return scaled_mm.load(device, request.fmt, blocked=request.operation == "gemm_w8a8_block")


def _aiter(summary: str, slow: tuple[str, ...] = (), suffix: str = "", **modules: tuple[str, ...]) -> Builtin:
    """Makes a built-in kernel of the `modules` of `_aiter`. Each loader is OPERATION and then `suffix`."""
    adapters = {operation: module for module, operations in modules.items() for operation in operations}

    def has(request: Request) -> bool:
        return request.operation in adapters

    def load(request: Request, device: str) -> Kernel:
        from kernelproof.kernels._aiter.target import Target

        if not has(request):
            raise Unavailable(NO_KERNEL)
        module, target = _adapter(adapters[request.operation]), Target.of(device, request)
        if target.choice and all(
            each.name != target.choice for each in _choices(module, target.architecture)
        ):
            raise Unavailable(f"it has no binary or tile named {target.choice}")
        return getattr(module, request.operation + suffix)(target)

    def choices(architecture: str) -> list[Choice]:
        return [each for name in modules if not suffix for each in _choices(_adapter(name), architecture)]

    return Builtin(
        summary, has, load, _BUILD_SECONDS, machine_code=True, slow_to_emulate=slow, choices=choices
    )


def _adapter(name: str) -> ModuleType:
    from kernelproof.kernels._aiter import package

    package.locate()
    return importlib.import_module(f"kernelproof.kernels._aiter.{name}")


def _choices(adapter: ModuleType, architecture: str) -> Iterator[Choice]:
    with suppress(Unavailable):  # this AITER lacks the operator
        yield from adapter.choices(architecture) if hasattr(adapter, "choices") else ()


BUILTINS = {
    "torch": Builtin(
        "plain torch, on any device",
        lambda request: True,
        partial(_load_ours, "torch"),
        slow_to_emulate=(*_MLA_DECODES[1:], *_MIXTURES),
    ),
    "triton": Builtin(
        "Triton, on a GPU or an emulated one",
        lambda request: not _is_reciprocal_store(request),
        partial(_load_ours, "triton"),
        machine_code=True,
        compiles_each_size=True,
    ),
    "scaled-mm": Builtin(
        "torch._scaled_mm without fast accumulation, on a GPU or, for row scales, on the CPU",
        lambda request: request.operation in _W8A8,
        _load_scaled_mm,
    ),
    "aiter": _aiter(
        "AITER's Kimi-K3 kernels and quantizers, and its HIP cache write and paged attention",
        kimi=("prepack_row", "prepack_group64", *_KIMI),
        hip_kv=("kv_store", "kv_read"),
    ),
    "aiter-triton": _aiter(
        "AITER's Triton kernels, unmodified, on a GPU or an emulated one",
        (
            *_LARGE_TILES,
            "mla_decode",
            *_MLA_STORES,
            *_NORMS,
            "attention",
            "gemm_mxfp4",
            *_BLOCK_QUANTIZERS,
            *_ROUTERS,
            *_MIXTURES,
        ),
        triton_block_quant=("quantize_mxfp4", "quantize_mxfp8", "quantize_nvfp4"),
        triton_attention=("attention",),
        triton_fp4_gemm=("gemm_mxfp4",),
        triton_gemm=_LARGE_TILES,
        triton_kv=("kv_store", "kv_read"),
        triton_moe=(*_ROUTERS, *_MIXTURES),
        triton_norms=_NORMS[:-1],  # AITER has no MXFP8 with an add
        triton_mla=("mla_decode", *_MLA_STORES),
        triton_quant=("prepack_row", *_QUANTIZERS),
    ),
    "aiter-asm": _aiter(
        "AITER's hand-written assembly: the binaries that its wrappers choose from",
        (*_MLA_DECODES, "attention", "gemm_mxfp4", *_MIXTURES),
        asm_attention=("attention",),
        asm_fp4_gemm=("gemm_mxfp4",),
        asm_moe=("moe_routing_softmax", "moe_mxfp4"),
        asm_kv=("kv_read",),
        asm_mla=_MLA_DECODES,
    ),
    "aiter-triton-k128": replace(
        _aiter(
            "AITER's group-64 GEMM with the K tile of 128 that it ships with, which is wrong",
            _LARGE_TILES,
            suffix="_shipped_tile",
            triton_gemm=("gemm_group64",),
        ),
        only_when_named=True,
    ),
}
