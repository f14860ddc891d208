"""AITER's gfx950 and HIP operators in torch: its signatures, its refusals, and the strides that it assumes.

Passing against these shows that an adapter maps its arguments as meant, and nothing of the real kernels.
"""

import torch

from kernelproof.kernels import _torch

calls = []


def _assume(tensor, *leading):
    """The tensor as a kernel sees it that is given only the leading strides."""
    dense = torch.empty(tensor.shape, device="meta").stride()
    return tensor.as_strided(tensor.shape, (*leading, *dense[len(leading) :]))


def reshape_and_cache_flash(
    key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, k_scale, v_scale
):
    calls.append("reshape_and_cache_flash")
    assert kv_cache_dtype in ("fp8", "fp8_e4m3") and k_scale.dtype == v_scale.dtype == torch.float32
    assert key_cache.stride(0) == value_cache.stride(0)
    tensors = (_assume(each, each.stride(0)) for each in (key, value, key_cache, value_cache))
    _torch.kv_store_reciprocal(*tensors, _assume(slot_mapping), k_scale.item(), v_scale.item())


def paged_attention_v1(
    out, workspace_buffer, query, key_cache, value_cache, scale, block_tables, cu_query_lens, context_lens,
    max_context_len, alibi_slopes, kv_cache_dtype, kv_cache_layout, logits_soft_cap, k_scale, v_scale,
    fp8_out_scale=None, partition_size=256, mtp=1, sliding_window=0,
):  # fmt: skip
    calls.append("paged_attention_v1")
    assert (kv_cache_dtype, kv_cache_layout, alibi_slopes, logits_soft_cap) == ("fp8", "NHD", None, 0)
    assert max_context_len >= context_lens.max()
    partials = len(block_tables) * query.shape[1] * -(-max_context_len // partition_size)
    assert workspace_buffer.nbytes >= partials * (query.shape[2] * out.itemsize + 2 * 4)
    return _torch.kv_read(
        _assume(query, query.stride(0)),
        *(_assume(cache, *key_cache.stride()[:3]) for cache in (key_cache, value_cache)),
        *map(_assume, (block_tables, context_lens, cu_query_lens)),
        scale,
        k_scale.item(),
        v_scale.item(),
        out=_assume(out),
    )


def pa_fwd_asm(
    Q, K, V, block_tables, context_lens, block_tables_stride0, max_qlen=1, K_QScale=None, V_QScale=None,
    out_=None, qo_indptr=None, high_precision=1, kernelName=None,
):  # fmt: skip
    calls.append((kernelName, high_precision))
    return out_


def kimi_k3_kda_input_group64(hidden, weight, scale, output=None):
    return _torch.kda_input(hidden, weight, scale, out=output)


def latent_moe_tail(routed, shared, rms_weight, up_weight, epsilon, *, out=None):
    return _torch.latent_tail_bf16(routed, shared, rms_weight, up_weight, epsilon, out=out)


def latent_moe_tail_fp8(routed, shared, rms_weight, up_weight, up_scale, epsilon, *, out=None):
    return _torch.latent_tail_fp8(routed, shared, rms_weight, up_weight, up_scale, epsilon, out=out)


def kimi_k3_mla_gate(hidden, gate_weight, attention_output, *, out=None):
    return _torch.mla_gate(hidden, gate_weight, attention_output, out=out)


def quantize_kimi_k3_kda_input_group64(weight):
    if len(weight) != 6288 or weight[6284:].any():
        raise ValueError("needs 6288 rows, of which the last 4 are zero")
    return _torch.prepack_group64(weight[:6284])


def quantize_latent_moe_tail_weight(weight):
    return _torch.prepack_row(weight)


TUNED = {"BLOCK_SIZE_K": 128, "NUM_KSPLIT": 8, "waves_per_eu": 8}


def _get_config(M, N, K):
    return TUNED


def _get_later_config(M, N, K):
    return TUNED, True


def gemm_a16w8_blockscale(x, w, w_scale, dtype=torch.bfloat16, y=None, pre_quant=False, config=None):
    calls.append(dict(config))
    config["GROUP_K"] = x.shape[1] // w_scale.shape[1]
    return y
