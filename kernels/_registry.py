"""The built-in kernels by name. Nothing heavy is imported until one is loaded."""

import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from kernelproof._errors import InputError
from kernelproof.kernels._aiter.choice import Choice

if TYPE_CHECKING:
    import torch

Kernel = Callable[..., Any]
_QUANTIZERS = ("quantize_token", "quantize_group128", "quantize_tensor")
_BLOCK_QUANTIZERS = ("quantize_mxfp4", "quantize_mxfp8", "quantize_nvfp4")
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
RECIPROCAL = ("reciprocal", "reciprocal-finite")  # the variants of a cache write that multiply by 1 / scale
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
    variant: str | None = None
    shapes: tuple[dict[str, Any], ...] = ()  # all that the contract states
    largest: float | None = None  # the largest code of a quantizer, where that is not the format's
    choice: str | None = None  # ARCHITECTURE-NAME of the one binary or tile that is to run
    scale_rule: str | None = None  # with None, any one will do
    ties: str = "even"
    is_own: bool = False  # the operation is a user's, for which no built-in kernel is made

    @property
    def fp8(self) -> "torch.dtype":
        import torch

        return torch.float8_e4m3fnuz if self.fmt == "e4m3fnuz" else torch.float8_e4m3fn

    def settings(self) -> dict[str, Any]:
        """Gives all that differs from the defaults, by the keywords that our own kernels have for it."""
        settings = {
            "dtype": self.fp8 if self.fmt == "e4m3fnuz" else None,
            "variant": self.variant,
            "largest": self.largest,
            "scale_rule": self.scale_rule,
            "ties": None if self.ties == "even" else self.ties,
        }
        return {key: value for key, value in settings.items() if value}


@dataclass(frozen=True)
class Builtin:
    """A family of kernels that `--kernel` can name, with one for each operation that it has."""

    summary: str
    has: Callable[[Request], bool]  # it has a kernel for this; a contract's `kernels` says where it runs
    load: Callable[[Request, str], Kernel]  # takes the device, and may raise Unavailable
    load_seconds: float = 0  # the time that loading may take, where that is longer than usual
    machine_code: bool = False  # where there is no GPU, it is loaded for an emulated one
    only_when_named: bool = False
    compiles_each_size: bool = False  # so where nobody named a device or a contract, its sweep is short
    # For these operations, an emulator that nobody named leaves out probe shapes and most of the sweep.
    # If nobody named the contract either, only a few cases at one shape run.
    slow_to_emulate: tuple[str, ...] = ()
    choices: Callable[[str], list[Choice]] = lambda architecture: []


def with_settings(kernel: Kernel, settings: Mapping[str, Any]) -> Kernel:
    """Gives the kernel with those of the settings bound for which it has a keyword."""
    parameters = inspect.signature(kernel).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    taken = {key: value for key, value in settings.items() if takes_any or key in parameters}
    return partial(kernel, **taken) if taken else kernel


def _ours(package: str, summary: str, has: Callable[[Request], bool], **fields: Any) -> Builtin:
    """Makes a built-in kernel of `_torch` or `_triton`, whose functions are named after the operations."""

    def load(request: Request, device: str) -> Kernel:
        if find_spec(package) is None:
            raise Unavailable(f"{package} is not installed")
        kernel = getattr(importlib.import_module(f"kernelproof.kernels._{package}"), request.operation, None)
        if not (callable(kernel) and has(request)):
            raise Unavailable(NO_KERNEL)
        return with_settings(kernel, request.settings())

    return Builtin(summary, has, load, **fields)


def _load_scaled_mm(request: Request, device: str) -> Kernel:
    from kernelproof.kernels._torch import scaled_mm

    if request.operation not in _W8A8:
        raise Unavailable(NO_KERNEL)
    return scaled_mm.load(device, request.fp8, blocked=request.operation == "gemm_w8a8_block")


def _aiter(summary: str, slow: tuple[str, ...] = (), suffix: str = "", **modules: tuple[str, ...]) -> Builtin:
    """Makes a built-in kernel of modules of `_aiter`, whose loaders are named an operation plus `suffix`."""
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
    "torch": _ours(
        "torch",
        "plain torch, on any device",
        lambda request: True,
        slow_to_emulate=(*_MLA_DECODES[1:], *_MIXTURES),
    ),
    "triton": _ours(
        "triton",
        "Triton, on a GPU or an emulated one",
        lambda request: not (request.operation == "kv_store" and request.variant in RECIPROCAL),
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
        triton_block_quant=_BLOCK_QUANTIZERS,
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
        asm_routing=("moe_routing_softmax",),
        asm_moe=("moe_mxfp4",),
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
