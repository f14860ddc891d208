"""The operations in Triton, for NVIDIA and AMD GPUs."""

# ruff: noqa: F401
from kernelproof.kernels._triton.codec import e4m3_decode, e4m3_encode
from kernelproof.kernels._triton.gemm import gemm_group64, gemm_row, gemm_w8a8, gemm_w8a8_block
from kernelproof.kernels._triton.kimi import kda_input, latent_tail_bf16, latent_tail_fp8, mla_gate
from kernelproof.kernels._triton.kv import kv_read, kv_store
from kernelproof.kernels._triton.prepack import (
    prepack_group64,
    prepack_row,
    quantize_group128,
    quantize_tensor,
    quantize_token,
)
