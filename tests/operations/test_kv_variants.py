"""The KV variants allow what they name, and no more."""

import re
from functools import partial

import pytest
import torch

from kernelproof.kernels import _torch
from support.running import run_here, small_contract

FP8 = torch.float8_e4m3fn
READ = '{ lengths = [1, 37], heads = 4, kv_heads = 2, head_size = 16, block_size = 8, dtype = "bf16" }'


def quantized(x, largest=448):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-6) / largest
    return (x / scale).to(FP8).float() * scale


def decode(change_q, change_weights, q, k_cache, v_cache, table, lengths, starts, scale, k_scale, v_scale):
    rows = []
    for query, blocks, length in zip(change_q(q.float()), table, lengths, strict=True):
        k, v = (c.float()[blocks].flatten(0, 1)[:length].repeat_interleave(2, 1) for c in (k_cache, v_cache))
        logits = torch.einsum("hd,lhd->hl", query, k) * (scale * k_scale)
        weights = (logits - logits.amax(1, keepdim=True)).exp()
        rows.append(torch.einsum("hl,lhd->hd", change_weights(weights), v) / weights.sum(1, keepdim=True))
    return (torch.stack(rows) * v_scale).to(q.dtype)


@pytest.mark.parametrize(
    ("variant", "change_q", "change_weights", "verdict"),
    [
        (None, quantized, torch.clone, "fail"),
        ("fp8-queries", torch.clone, torch.clone, "pass"),
        ("fp8-queries", quantized, torch.clone, "pass"),
        ("fp8-queries", quantized, quantized, "fail"),
        ("fp8-queries-and-weights", quantized, quantized, "pass"),
        ("fp8-queries-and-weights", lambda q: quantized(q, 2.0**-6), quantized, "fail"),
        ("fp8-queries-and-weights", quantized, lambda weights: quantized(weights, 2.0**-6), "fail"),
    ],
)
def test_the_read_with_fp8_products(tmp_path, variant, change_q, change_weights, verdict):
    keys = (f'variant = "{variant}"\n' if variant else "") + "refuses = []\n[implementation]\nmax_nmse = 0.5"
    kernel = partial(decode, change_q, change_weights)
    assert run_here(small_contract(tmp_path, "kv_read", keys, READ), kernel).verdict == verdict


@pytest.mark.parametrize(("floor", "verdict"), [(1e-6, "pass"), (1e4, "fail")])
def test_fp8_weights_may_take_up_the_scale_of_v_above_a_floor(tmp_path, floor, verdict):
    def kernel(*arguments):
        def change_weights(weights):
            scale = max(1.0, floor / arguments[-1]) / 448
            return (weights / scale).to(FP8).float() * scale

        return decode(torch.clone, change_weights, *arguments)

    keys = 'variant = "fp8-queries-and-weights"\nrefuses = []\n[implementation]\nmax_nmse = 0.5'
    assert run_here(small_contract(tmp_path, "kv_read", keys, READ), kernel).verdict == verdict


@pytest.mark.parametrize(
    ("variant", "axes", "verdict"),
    [(None, (2,), "fail"), ("fp8-queries", (2,), "pass"), ("fp8-queries", (1, 2), "fail")],
)
def test_with_fp8_products_a_nan_may_spread_within_its_head_alone(tmp_path, variant, axes, verdict):
    def kernel(*arguments):
        result = _torch.kv_read(*arguments)
        return result.masked_fill(result.isnan().any(axes, keepdim=True), torch.nan)

    keys = f'variant = "{variant}"' if variant else ""
    assert run_here(small_contract(tmp_path, "kv_read", keys, READ), kernel).verdict == verdict


def test_with_fp8_products_a_nan_from_an_unused_slot_hides_no_behaviour_check(tmp_path):
    def kernel(q, k_cache, v_cache, *others):
        return _torch.kv_read(q, k_cache, v_cache, *others) + 0 * v_cache[0].float().sum()

    result = run_here(small_contract(tmp_path, "kv_read", 'variant = "fp8-queries"', READ), kernel)
    assert [case.id[:25] for case in result.cases if case.findings] == ["probe-nan-in-unused-slots"]


@pytest.mark.parametrize(
    ("variant", "nan_above", "verdict"),
    [
        ("reciprocal", 3.41e38, "fail"),
        ("reciprocal-finite", 3.41e38, "pass"),
        ("reciprocal-finite", 464, "fail"),
        ("approximate", 3.41e38, "fail"),
        ("approximate-finite", 3.41e38, "pass"),
        ("approximate-finite", 464, "fail"),
    ],
)
def test_the_finite_store_leaves_only_infinities_open(tmp_path, variant, nan_above, verdict):
    def kernel(k, v, k_cache, v_cache, slots, k_scale, v_scale):
        k, v = (x * (1 / torch.tensor(scale)) for x, scale in ((k, k_scale), (v, v_scale)))
        k, v = (x.masked_fill(x.double().abs() > nan_above, torch.nan) for x in (k, v))
        _torch.kv_store(k, v, k_cache, v_cache, slots, 1.0, 1.0)

    assert run_here(small_contract(tmp_path, "kv_store", f'variant = "{variant}"'), kernel).verdict == verdict


@pytest.mark.parametrize("variant", [None, "reciprocal", "approximate"])
def test_a_store_without_its_scales_is_named_in_each_variant(tmp_path, variant):
    def kernel(k, v, k_cache, v_cache, slots, k_scale, v_scale):
        _torch.kv_store(k, v, k_cache, v_cache, slots, 1.0, 1.0)

    keys = f'variant = "{variant}"' if variant else ""
    assert re.search(
        "leaves out .*scale", run_here(small_contract(tmp_path, "kv_store", keys), kernel).diagnosis
    )
