"""AITER's `reshape_and_cache_flash` for an emulated GPU.

Its source file compiles as a whole only with ROCm. So the kernel's text is cut out unchanged and compiled
with AITER's headers and flags, and the few lines of its C++ launcher are done here.
"""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kernelproof import amd
from kernelproof.kernels._aiter import hip_compiler, package
from kernelproof.kernels._aiter.target import Target, require_disassembler
from kernelproof.kernels._registry import Kernel, Unavailable

_KERNEL = "reshape_and_cache_flash_kernel"
_MOST_THREADS = 512
# The library whose types and conversions the kernel uses depends on AITER's version.
_HEADERS = {"ck_tile": "ck_tile/core.hpp", "opus": "opus/opus.hpp"}
_TYPES = {torch.float32: "float", torch.float16: "{}::fp16_t", torch.bfloat16: "{}::bf16_t"}
# Those of AITER's flags that bear on the device's arithmetic.
_FLAGS = ("-O3", "-std=c++20", "-DENABLE_FP8", "-DUSE_ROCM=1", "-fgpu-flush-denormals-to-zero")
_INT64_SLOTS = 1  # the later kernel's SlotIndexWidth


class _Arguments(NamedTuple):
    """All that the kernel takes in any known version, by the names of its parameters."""

    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slot_mapping: Tensor
    slot_width: int
    block_stride: int
    key_stride: int
    value_stride: int
    num_heads: int
    head_size: int
    block_size: int
    k_scale: Tensor
    v_scale: Tensor


def load(target: Target) -> Kernel:
    """Gives a function with the signature of AITER's own, for an FP8 cache."""
    require_disassembler()
    file = package.shipped("csrc", "kernels", "cache_kernels.cu")
    source, parameters = _cut(file.read_text())
    binaries = {dtype: _build(file.parents[1], source, dtype, target.architecture) for dtype in _TYPES}

    def reshape_and_cache_flash(
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        v_scale: Tensor,
    ) -> None:
        tokens, heads, head_size = key.shape
        given = _Arguments(
            *(key, value, key_cache, value_cache, slot_mapping),
            slot_width=_INT64_SLOTS,
            block_stride=key_cache.stride(0),
            key_stride=key.stride(0),
            value_stride=value.stride(0),
            num_heads=heads,
            head_size=head_size,
            block_size=key_cache.shape[1],
            k_scale=k_scale,
            v_scale=v_scale,
        )
        block = min(heads * head_size, _MOST_THREADS), 1, 1
        amd.launch(binaries[key.dtype], None, (tokens, 1, 1), block, [getattr(given, p) for p in parameters])

    return reshape_and_cache_flash


def _cut(text: str) -> tuple[str, list[str]]:
    """Gives the kernel's text after that of the helpers which it names, and its parameters in order."""
    kernel = re.search(
        rf"^template <[^\n]*>\n__global__ void {_KERNEL}\((.*?)\)\n\{{.*?^\}}", text, re.M | re.S
    )
    if not kernel:
        raise Unavailable(f"no such operator: AITER's cache_kernels.cu has no {_KERNEL}")
    parameters = re.findall(r"(\w+)\s*(?:,|$)", re.sub(r"//.*", "", kernel[1]))
    if unknown := sorted(set(parameters) - set(_Arguments._fields)):
        raise Unavailable(f"unknown AITER: its {_KERNEL} takes {', '.join(unknown)}")
    helpers = re.finditer(
        r"^(?:enum class|__device__ [^(\n]*) (\w+)[( ].*?^\};?", text[: kernel.start()], re.M | re.S
    )
    named = [each[0] for each in helpers if re.search(rf"\b{each[1]}\b", kernel[0])]
    return "\n".join([*named, kernel[0]]), parameters


@cache
def _build(csrc: Path, kernel: str, dtype: torch.dtype, architecture: str) -> bytes:
    library = "opus" if "opus::" in kernel else "ck_tile"
    folders = [csrc / "include"]
    if library == "ck_tile":
        folders.append(package.shipped("3rdparty", "composable_kernel", "include"))
    types = f"{_TYPES[dtype].format(library)}, {library}::fp8_t, vllm::Fp8KVCacheDataType::kFp8E4M3"
    lines = [f"#include <{name}>" for name in ("cassert", "dtype_fp8.cuh", _HEADERS[library])]
    lines += ["namespace aiter {", kernel, f"auto instance = {_KERNEL}<{types}>;", "}"]
    return hip_compiler.build("\n".join(lines), architecture, [*_FLAGS, *(f"-I{each}" for each in folders)])
