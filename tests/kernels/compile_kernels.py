"""Compile every built-in Triton kernel for one GPU architecture, with no GPU: `compile_kernels.py gfx950`.

The real wrappers are called on empty CPU tensors, with a launch that stops after `triton.compile`, so the
argument types and constants are those of a real call. Prints one JSON line for each compilation.
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernelproof.kernels import _triton
from kernelproof.kernels._triton import floor, launch

FP8_MATRIX = r"wgmma\S*e4m3|v_mfma\S*(fp8|f8f6f4)"


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def call_bf16_kernels():
    _triton.latent_tail_bf16(empty(1, 3584), empty(1, 7168), empty(3584), empty(7168, 3584), 1e-5)
    _triton.mla_gate(empty(1, 7168), empty(1536, 7168), empty(1, 1536))
    _triton.mla_gate(empty(3, 1), empty(1, 1), empty(3, 1))


def call_fp8_kernels(fp8):
    _triton.e4m3_decode(_triton.e4m3_encode(empty(4096), dtype=fp8))

    by_row = _triton.prepack_row(empty(7168, 3584), dtype=fp8)
    _triton.gemm_row(empty(1, 3584), *by_row)
    _triton.latent_tail_fp8(empty(1, 3584), empty(1, 7168), empty(3584), *by_row, 1e-5)

    by_group = _triton.prepack_group64(empty(6284, 7168), dtype=fp8)
    _triton.gemm_group64(empty(33, 7168), *by_group)
    _triton.kda_input(empty(1, 7168), *by_group)
    floor.read_only(*by_group)

    x, x_scale = _triton.quantize_token(empty(33, 3584), dtype=fp8)
    _triton.gemm_w8a8(x, by_row[0], x_scale, by_row[1])
    x, x_scale = _triton.quantize_group128(empty(1, 3584), dtype=fp8)
    _triton.gemm_w8a8_block(x, by_row[0], x_scale, empty(56, 28, dtype=torch.float32))
    _triton.quantize_tensor(empty(33, 3584), dtype=fp8)

    caches = empty(8, 2, 16, 2, 128, dtype=fp8).unbind(1)
    _triton.kv_store(empty(5, 2, 128), empty(5, 2, 128), *caches, empty(5, dtype=torch.int64), 0.5, 0.25)
    requests = [empty(*shape, dtype=torch.int32) for shape in [(2, 4), (2,), (3,)]]
    _triton.kv_read(empty(5, 8, 128), *caches, *requests, 0.1, 0.5, 0.25)


def compile_instead_of_launching(architecture):
    if architecture.startswith("sm_"):
        target = GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32)
    else:
        target = GPUTarget("hip", architecture, 64 if architecture.startswith("gfx9") else 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )
    launch._require_supported = lambda _: None
    run = triton.JITFunction.run

    def compile_only(function, *args, **kwargs):
        kernel = run(function, *args, **kwargs | {"warmup": True})
        report = {
            "kernel": kernel.name,
            "binary_bytes": len(kernel.kernel),
            "shared_bytes": kernel.metadata.shared,
            "fp8": [name for name in ("*fp8e4nv", "*fp8e4b8") if name in kernel.src.signature.values()],
            "w8a8": kernel.src.signature.get("x_scale") == "*fp32",
            "fp8_matrix_units": bool(re.search(FP8_MATRIX, kernel.asm.get("ptx") or kernel.asm["amdgcn"])),
        }
        print(json.dumps(report))

    triton.JITFunction.run = compile_only


if __name__ == "__main__":
    compile_instead_of_launching(sys.argv[1])
    call_bf16_kernels()
    for dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz):
        call_fp8_kernels(dtype)
