"""A bad argument raises a ValueError that names it and says what is wrong."""

import inspect

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16

from kernelproof import oracles


def bf16(*shape):
    return np.ones(shape, bfloat16)


def f32(*shape):
    return np.ones(shape, np.float32)


def codes(*shape):
    return np.ones(shape, np.uint8)


def latent_arguments(name):
    fp8, fp8_q = "fp8" in name, name.endswith("_q")
    cache = {"kv_cache": (codes if fp8 else bf16)(3, 2, 66)}
    if "store" in name:
        tokens = {"kv_c": bf16(2, 2), "k_pe": bf16(2, 64), "slot_mapping": np.array([5, 0])}
        return tokens | cache | dict.fromkeys(["scale"] * fp8, 1.0)
    requests = {key: good_arguments("kv_read")[key] for key in ("block_table", "seq_lens", "query_start")}
    scales = dict.fromkeys(["softmax_scale", *["kv_scale"] * fp8, *["q_scale"] * fp8_q], 1.0)
    return {"q": (codes if fp8_q else bf16)(3, 4, 66), **cache, **requests, **scales}


def good_arguments(name):
    tail = {"routed": bf16(2, 5), "shared": bf16(2, 3), "rms_weight": bf16(5), "epsilon": 1e-5}
    caches = {"k_cache": codes(3, 2, 2, 4), "v_cache": codes(3, 2, 2, 4), "k_scale": 1.0, "v_scale": 1.0}
    store = {"k": f32(2, 2, 4), "v": f32(2, 2, 4), "slot_mapping": np.array([5, 0]), **caches}
    both = {"x": codes(2, 128), "weight": codes(3, 128)}
    experts = {"x": bf16(2, 32), "w1": codes(3, 64, 16), "w2": codes(3, 32, 16), "topk_weights": f32(2, 1)}
    experts |= {"w1_scale": codes(3, 64, 1), "w2_scale": codes(3, 32, 1), "topk_ids": np.int32([[2], [0]])}
    if name.startswith(("mla_store", "mla_decode")):
        return latent_arguments(name)
    if "rms_norm" in name:
        added = {"residual": bf16(2, 128)} if name.startswith("add_") else {}
        return {"x": bf16(2, 128), **added, "weight": bf16(128), "eps": 1e-5}
    return {
        "moe_mxfp4": experts,
        "moe_mxfp4_gpt_oss": {**experts, "w1_bias": f32(3, 64), "w2_bias": f32(3, 32)},
        "moe_routing": {"logits": f32(2, 3), "bias": f32(3), "top_k": 2, "scale": 1.0},
        "moe_routing_softmax": {"logits": f32(2, 3), "top_k": 2},
        "moe_routing_gpt_oss": {"logits": bf16(2, 3), "top_k": 2},
        "gemm_mxfp4": {**both, "x_scale": codes(2, 8), "weight_scale": codes(3, 8)},
        "gemm_nvfp4": {**both, "x_scale": codes(2, 16), "weight_scale": codes(3, 16), "alpha": 1.0},
        "gemm_w8a8": {**both, "x_scale": f32(2), "weight_scale": f32(3)},
        "gemm_w8a8_block": {**both, "x_scale": f32(2, 1), "weight_scale": f32(1, 1)},
        **{f"quantize_{each}": {"x": bf16(3, 128)} for each in ("mxfp4", "mxfp8", "group128_ue8m0")},
        "quantize_nvfp4": {"x": bf16(3, 16), "global_scale": f32(1)},
        "quantize_token": {"x": bf16(3, 5)},
        "quantize_group128": {"x": bf16(3, 128)},
        "quantize_tensor": {"x": bf16(3, 5)},
        "prepack_row": {"weight": bf16(3, 5)},
        "prepack_group64": {"weight": bf16(3, 64)},
        "gemm_row": {"x": bf16(2, 5), "weight": codes(3, 5), "scale": f32(3)},
        "gemm_group64": {"x": bf16(2, 128), "weight": codes(3, 128), "scale": f32(3, 2)},
        "kda_input": {"hidden": bf16(2, 128), "weight": codes(3, 128), "scale": f32(3, 2)},
        "latent_tail_bf16": {**tail, "up_weight": bf16(3, 5)},
        "latent_tail_fp8": {**tail, "up_weight": codes(3, 5), "up_scale": f32(3)},
        "mla_gate": {"hidden": bf16(2, 5), "gate_weight": bf16(3, 5), "attention": bf16(2, 3)},
        "attention": {
            **{"q": bf16(3, 4, 4), "k": bf16(5, 2, 4), "v": bf16(5, 2, 3), "sinks": f32(4)},
            **{"cu_seqlens_q": np.int32([0, 1, 3]), "cu_seqlens_k": np.int32([0, 3, 5])},
            **{"softmax_scale": 0.5, "causal": True, "window": 2},
        },
        "kv_store": store,
        "kv_store_reciprocal": store,
        "kv_read": {
            "q": f32(3, 4, 4),
            "block_table": np.int32([[0, 1], [2, -1]]),
            "seq_lens": np.int32([3, 2]),
            "query_start": np.int32([0, 1, 3]),
            "softmax_scale": 0.5,
            **caches,
        },
    }[name]


NAMES = sorted(set(oracles.__all__) - {"encode", "decode"})
ARRAYS = [(n, a) for n in NAMES for a, value in good_arguments(n).items() if isinstance(value, np.ndarray)]
SCALARS = [(n, a) for n in NAMES for a, value in good_arguments(n).items() if isinstance(value, float)]


def assert_refused(name, message, **changes):
    with pytest.raises(ValueError, match=message):
        getattr(oracles, name)(**good_arguments(name) | changes)


@pytest.mark.parametrize(("name", "argument"), ARRAYS)
def test_arrays(name, argument):
    good = good_arguments(name)[argument]
    assert_refused(name, f"(?i)^{argument} must .* not float64", **{argument: good.astype(np.float64)})
    for bad in (good[None], good[:0]):
        assert_refused(name, f"^{argument} must have shape", **{argument: bad})


@pytest.mark.parametrize(("name", "argument"), SCALARS)
def test_scalars(name, argument):
    for bad in (np.nan, np.inf, 1e39):
        assert_refused(name, f"^{argument} must be finite in float32", **{argument: bad})
    for bad in () if argument == "softmax_scale" else (0.0, -1.0, 1e-40):
        assert_refused(name, f"^{argument} must be at least 1.18e-38", **{argument: bad})


@pytest.mark.parametrize(
    "name", [n for n in NAMES if "fmt" in inspect.signature(getattr(oracles, n)).parameters]
)
def test_an_unknown_format(name):
    assert_refused(name, "unknown FP8 format 'fp8'", fmt="fp8")


@pytest.mark.parametrize("name", ["kv_store", "kv_store_reciprocal", "kv_read"])
@pytest.mark.parametrize("cache", ["k_cache", "v_cache"])
def test_an_e5m2_cache_is_refused_by_name(cache, name):
    assert_refused(name, f"^{cache} .*E5M2", **{cache: codes(3, 2, 2, 4).view(ml_dtypes.float8_e5m2)})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("prepack_group64", {"weight": bf16(3, 65)}, "K must be a multiple of 64, not 65"),
        ("gemm_group64", {"x": bf16(2, 96), "weight": codes(3, 96)}, "K must be a multiple of 64, not 96"),
        ("gemm_group64", {"scale": f32(3, 1)}, r"scale must have shape \[3, 2\], not \[3, 1\]"),
        ("gemm_row", {"weight": codes(3, 6)}, r"weight must have shape \[N, 5\], not \[3, 6\]"),
        ("gemm_row", {"scale": f32(1)}, r"scale must have shape \[3\]"),
        ("latent_tail_bf16", {"shared": bf16(1, 3)}, r"shared must have shape \[2, 3\]"),
        ("latent_tail_bf16", {"rms_weight": bf16(1)}, r"rms_weight must have shape \[5\]"),
        ("mla_gate", {"attention": bf16(2, 1)}, r"attention must have shape \[2, 3\]"),
        ("kv_store", {"slot_mapping": np.array([0, 6])}, "slot 6 is outside a cache of 6 slots"),
        ("kv_store", {"slot_mapping": np.array([0, -2])}, "slot -2 is outside"),
        ("kv_store", {"slot_mapping": np.array([4, 4])}, "names a slot twice"),
        ("kv_store", {"v_cache": codes(2, 2, 2, 4)}, r"v_cache must have shape \[3, 2, 2, 4\]"),
        ("kv_read", {"q": f32(3, 3, 4)}, "q has 3 heads, which is no multiple of the cache's 2"),
        ("kv_read", {"query_start": np.int32([1, 1, 3])}, "query_start must rise from 0 to 3"),
        ("kv_read", {"query_start": np.int32([0, 1, 2])}, "query_start must rise from 0 to 3"),
        ("kv_read", {"query_start": np.int32([0, 4, 3])}, "query_start must rise from 0 to 3"),
        ("kv_read", {"seq_lens": np.int32([3, 1])}, r"seq_lens\[1\] is 1: it must hold the request's 2"),
        ("kv_read", {"seq_lens": np.int32([5, 2])}, r"seq_lens\[0\] is 5: .* its 2 blocks of 2"),
        ("kv_read", {"seq_lens": np.int32([3, 3])}, r"block_table\[1\] names block -1"),
        ("kv_read", {"block_table": np.int32([[0, 3], [2, 0]])}, r"block_table\[0\] names block 3"),
    ],
)
def test_arguments_that_do_not_fit_together(name, changes, message):
    assert_refused(name, message, **changes)


def test_a_refused_store_writes_nothing():
    arguments = good_arguments("kv_store")
    arguments["v_cache"].flags.writeable = False
    assert_refused("kv_store", "^v_cache must be writable", **arguments)
    assert (arguments["k_cache"] == 1).all()
