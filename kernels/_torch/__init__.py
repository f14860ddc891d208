"""The operations in plain torch, for any device."""

# ruff: noqa: F401
from kernelproof.kernels._torch.block_quantizers import (
    quantize_group128_ue8m0,
    quantize_mxfp4,
    quantize_mxfp8,
    quantize_nvfp4,
)
from kernelproof.kernels._torch.codec import e4m3_decode, e4m3_encode
from kernelproof.kernels._torch.fp4_gemm import gemm_mxfp4, gemm_nvfp4
from kernelproof.kernels._torch.gemm import gemm_group64, gemm_row
from kernelproof.kernels._torch.kimi import kda_input, latent_tail_bf16, latent_tail_fp8, mla_gate
from kernelproof.kernels._torch.kv import kv_read, kv_store, kv_store_reciprocal
from kernelproof.kernels._torch.mla import (
    mla_decode,
    mla_decode_fp8,
    mla_decode_fp8_q,
    mla_store,
    mla_store_fp8,
)
from kernelproof.kernels._torch.moe import (
    moe_mxfp4,
    moe_mxfp4_gpt_oss,
    moe_routing,
    moe_routing_gpt_oss,
    moe_routing_softmax,
)
from kernelproof.kernels._torch.norms import (
    add_rms_norm,
    add_rms_norm_fp8_group128,
    add_rms_norm_fp8_token,
    add_rms_norm_mxfp4,
    add_rms_norm_mxfp8,
    rms_norm,
    rms_norm_fp8_group128,
    rms_norm_fp8_token,
    rms_norm_mxfp4,
    rms_norm_mxfp8,
)
from kernelproof.kernels._torch.prepack import (
    prepack_group64,
    prepack_row,
    quantize_group128,
    quantize_tensor,
    quantize_token,
)
from kernelproof.kernels._torch.ragged_attention import attention
from kernelproof.kernels._torch.w8a8 import gemm_w8a8, gemm_w8a8_block
