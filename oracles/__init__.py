"""What is right: exact results, rounded once at each rounding point, with the same bits on every machine.

FP8 values are `uint8` codes and BF16 is `ml_dtypes.bfloat16`. Only the names in `__all__` are public.
"""

from ._attention import attention
from ._block_quantizers import quantize_group128_ue8m0, quantize_mxfp4, quantize_mxfp8, quantize_nvfp4
from ._codec import decode, encode
from ._experts import moe_mxfp4, moe_mxfp4_gpt_oss
from ._fp4_products import gemm_mxfp4, gemm_nvfp4
from ._kv_read import kv_read
from ._kv_store import kv_store, kv_store_reciprocal
from ._mla import mla_decode, mla_decode_fp8, mla_decode_fp8_q, mla_store, mla_store_fp8
from ._norms import (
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
from ._products import (
    gemm_group64,
    gemm_row,
    gemm_w8a8,
    gemm_w8a8_block,
    kda_input,
    latent_tail_bf16,
    latent_tail_fp8,
    mla_gate,
)
from ._quantizers import prepack_group64, prepack_row, quantize_group128, quantize_tensor, quantize_token
from ._routing import moe_routing, moe_routing_gpt_oss, moe_routing_softmax

__all__ = [
    "add_rms_norm",
    "add_rms_norm_fp8_group128",
    "add_rms_norm_fp8_token",
    "add_rms_norm_mxfp4",
    "add_rms_norm_mxfp8",
    "attention",
    "decode",
    "encode",
    "gemm_group64",
    "gemm_mxfp4",
    "gemm_nvfp4",
    "gemm_row",
    "gemm_w8a8",
    "gemm_w8a8_block",
    "kda_input",
    "kv_read",
    "kv_store",
    "kv_store_reciprocal",
    "latent_tail_bf16",
    "latent_tail_fp8",
    "mla_decode",
    "mla_decode_fp8",
    "mla_decode_fp8_q",
    "mla_gate",
    "mla_store",
    "mla_store_fp8",
    "moe_mxfp4",
    "moe_mxfp4_gpt_oss",
    "moe_routing",
    "moe_routing_gpt_oss",
    "moe_routing_softmax",
    "prepack_group64",
    "prepack_row",
    "quantize_group128",
    "quantize_group128_ue8m0",
    "quantize_mxfp4",
    "quantize_mxfp8",
    "quantize_nvfp4",
    "quantize_tensor",
    "quantize_token",
    "rms_norm",
    "rms_norm_fp8_group128",
    "rms_norm_fp8_token",
    "rms_norm_mxfp4",
    "rms_norm_mxfp8",
]
