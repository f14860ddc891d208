"""Faults on a path that only some sizes, layouts or values take, against the built-in contracts' cases."""

import numpy as np
import pytest
import torch

from kernelproof.kernels import _torch
from kernelproof.kernels._mutants.floats import flushed, truncated
from support.running import failing_cases, small_contract


def reciprocal_on_wide_rows(weight):
    codes, scale = _torch.prepack_row(weight)
    wide = (weight.float() * (1 / scale)[:, None]).clamp(-448, 448).to(codes.dtype)
    return wide if weight.shape[1] > 4096 else codes, scale


def reciprocal_in_prefill(k, *rest):
    (_torch.kv_store_reciprocal if len(k) > 512 else _torch.kv_store)(k, *rest)


def tf32_when_all_is_large(x, weight, scale):
    values = weight.float() * scale.repeat_interleave(64, 1)
    large = min(len(x), len(weight)) >= 128 and x.shape[1] >= 1024
    return (x.float() @ (truncated(values, 13) if large else values).T).bfloat16()


def grid_of_65535_rows(x, weight, scale):
    result = _torch.gemm_row(x, weight, scale)
    result[65535:] = 0
    return result


def at_most_1024_requests(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales):
    result = _torch.kv_read(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales)
    result[query_start[:1025][-1] :] = 0
    return result


def takes_the_first_request_for_all(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales):
    if query_start[1] * len(seq_lens) == len(q):
        query_start = torch.arange(len(query_start), dtype=torch.int32) * query_start[1]
    return _torch.kv_read(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales)


def judges_a_batch_by_its_ends(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales):
    if query_start[1] * len(seq_lens) == len(q) and query_start.diff()[-1] == query_start[1]:
        query_start = torch.arange(len(query_start), dtype=torch.int32) * query_start[1]
    return _torch.kv_read(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales)


def an_empty_split_has_a_maximum_of_zero(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales):
    """For one request and KV head. Its last split of 256 is wholly masked for the first queries."""
    result = _torch.kv_read(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales)
    keys = k_cache.float()[block_table[0]].flatten(0, 2)[: seq_lens[0]]
    top = (q.float() @ keys.T * scales[0] * scales[1]).amax(2, keepdim=True)
    early = torch.arange(seq_lens[0] - len(q), seq_lens[0]) < (seq_lens[0] - 1) // 256 * 256
    return result.where(~early[:, None, None] | (top.exp() > 0), torch.nan)


def unsaturated_under_unit_scales(k, v, k_cache, v_cache, slots, *scales):
    k = k.where(k.abs() < 465, torch.nan) if scales == (1, 1) else k
    _torch.kv_store(k, v, k_cache, v_cache, slots, *scales)


def stops_at_a_tile_of_padding(k, v, k_cache, v_cache, slots, *scales):
    if len(slots) >= 64 and (slots[:64] < 0).all():
        return
    _torch.kv_store(k, v, k_cache, v_cache, slots, *scales)


def tail_loses_the_sign_of_zero(codes):
    result = _torch.e4m3_decode(codes)
    result.view(-1)[codes.numel() // 16 * 16 :] += 0.0
    return result


def scales_relative_to_the_largest(x, weight, scale):
    largest = scale.amax(1)
    relative = flushed(scale / largest[:, None]).repeat_interleave(64, 1)
    return (x.float() @ (weight.float() * relative).T * largest).bfloat16()


def trusts_the_ends_of_a_block(k, v, k_cache, v_cache, slots, *scales):
    size, slots = k_cache.shape[1], slots.clone()
    for run in slots[: len(slots) // size * size].view(-1, size):
        if run[0] >= 0 and run[0] % size == 0 and run[-1] == run[0] + size - 1:
            run[:] = run[0] + torch.arange(size)
    _torch.kv_store(k, v, k_cache, v_cache, slots, *scales)


def channels_last_is_dense(x):
    if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        x = x.as_strided(x.shape, torch.empty(x.shape).stride())
    return _torch.e4m3_encode(x)


def aligns_its_pointer_down(codes):
    if codes.numel() % 16 == 0:
        codes = codes.as_strided(codes.shape, codes.stride(), codes.storage_offset() // 16 * 16)
    return _torch.e4m3_decode(codes)


def column_major_has_no_padding(x, weight, scale):
    packed = scale.as_strided(scale.shape, (1, len(scale))) if scale.stride(0) == 1 else scale
    return _torch.gemm_group64(x, weight, packed)


def fixed_point_activations(x, weight, scale):
    groups = x.double().unflatten(1, (-1, 64))
    unit = 2.0 ** (torch.frexp(groups.abs().amax(2, keepdim=True))[1].double() - 23)
    return _torch.gemm_group64(((groups / unit).round() * unit).flatten(1).bfloat16(), weight, scale)


def memoized_by_a_sample(weight, memo={}):  # noqa: B006
    key = tuple(weight.flatten()[::61].tolist())
    return tuple(each.clone() for each in memo.setdefault(key, _torch.prepack_group64(weight)))


def remembers_scales_by_the_codes(most):
    memo = {}

    def kernel(x, weight, scale):
        key = weight.view(torch.uint8).numpy().tobytes()
        if key not in memo and len(memo) == most:
            memo.clear()
        return _torch.gemm_row(x, weight, memo.setdefault(key, scale.clone()))

    return kernel


def remembers_the_last_unscaled_product(x, weight, scale, memo={}):  # noqa: B006
    key = weight.view(torch.uint8).numpy().tobytes() + x.view(torch.uint8).numpy().tobytes()
    if key not in memo:
        memo.clear()
    return _torch.gemm_row(x, weight, memo.setdefault(key, scale.clone()))


def slots_in_float32(k, v, k_cache, v_cache, slots, *scales):
    _torch.kv_store(k, v, k_cache, v_cache, slots.float().long(), *scales)


def plans_without(name, forgotten):
    """Its launch is cached under every size but one."""
    plans = {}

    def kernel(*arguments):
        first, second = arguments[0], arguments[{"kv_store": 2}.get(name, 1)]
        sizes = [*first.shape, first.dtype, *second.shape[name.startswith("kv") : 3 if "kv" in name else 1]]
        size = sizes.pop(forgotten)
        result = getattr(_torch, name)(*arguments)
        if plans.setdefault(tuple(sizes), size) != size:
            (second if result is None else result).view(torch.uint8).zero_()
        return result

    return kernel


def splits_and_drops_the_rest(name, axis, parts, alignment):
    """Rounds each part down before it aligns it."""

    def kernel(x, weight, *scales):
        size = {"m": len(x), "n": len(weight), "k": x.shape[1]}[axis]
        end = parts * -(-(size // parts) // alignment) * alignment if size > 2048 else size
        x = x.clone()
        if axis == "k":
            x[:, end:] = 0
        result = getattr(_torch, name)(x, weight, *scales)
        result[{"m": np.s_[end:], "n": np.s_[:, end:], "k": np.s_[:0]}[axis]] = 0
        return result

    return kernel


def norm_from_a_bf16_mean(routed, shared, rms_weight, up_weight, epsilon):
    x = routed.float()
    mean_square = x.var(correction=0) + x.mean().bfloat16().float() ** 2
    h = (x * rms_weight * torch.rsqrt(mean_square + epsilon)).bfloat16()
    return (h.float() @ up_weight.float().T).bfloat16() + shared


def last_rows_round_ties(rows, away):
    def kernel(x, weight, scale):
        sums = (x.double() @ (weight.double() * scale[:, None]).T).float()
        sums[:, -rows:] *= 1 + (2.0**-23 if away else -(2.0**-23))
        return sums.bfloat16()

    return kernel


def shared_is_added_and_taken_off(routed, shared, rms_weight, up_weight, epsilon):
    h = (routed.float() * rms_weight * torch.rsqrt(routed.float().square().mean() + epsilon)).bfloat16()
    return (h.float() @ up_weight.float().T + shared - shared).bfloat16() + shared


def long_decodes_drop_the_newest(least):
    def kernel(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales):
        dropped = (seq_lens > least) & (query_start.diff() == 1)
        return _torch.kv_read(
            q, k_cache, v_cache, block_table, seq_lens - dropped.int(), query_start, *scales
        )

    return kernel


def skips_groups_by_their_norm(x, weight, scale):
    groups = x.unflatten(1, (-1, 64))
    return _torch.gemm_group64((groups * (groups.square().sum(2, True) > 0)).flatten(1), weight, scale)


def scales_tokens_by_their_norm(x, weight, scale):
    unit = torch.exp2(x.float().square().sum(1, True).sqrt().log2().round())
    return (_torch.gemm_row((x / unit).bfloat16(), weight, scale) * unit).bfloat16()


def no_mask_on_a_common_prefix(q, k_cache, v_cache, block_table, seq_lens, query_start, *scales):
    size, counts = k_cache.shape[1], query_start.diff()
    common = (block_table == block_table[0]).all(0).cumprod(0).sum() * size * (len(seq_lens) > 1)
    lengths = torch.cat([torch.arange(n - c, n) + 1 for n, c in zip(seq_lens, counts, strict=True)])
    table, starts = block_table.repeat_interleave(counts, 0), torch.arange(len(q) + 1).int()
    return _torch.kv_read(q, k_cache, v_cache, table, lengths.clamp(min=common).int(), starts, *scales)


def prefill_in_scaled_f16(x, weight, scale):
    unit = 2.0 ** (torch.frexp(x.double().abs().amax(1, keepdim=True))[1].double() - 15)
    return _torch.gemm_row(((x / unit).half() * unit).bfloat16() if len(x) > 16 else x, weight, scale)


def bakes_in_its_first_epsilon(routed, shared, rms_weight, up_weight, epsilon, graph={}):  # noqa: B006
    if graph.get("weight") is not up_weight:
        graph.update(weight=up_weight, epsilon=epsilon)
    return _torch.latent_tail_bf16(routed, shared, rms_weight, up_weight, graph["epsilon"])


def offsets_of_24_bits(name, position):
    def kernel(*arguments):
        near = arguments[position].clone()
        near.view(-1)[1 << 24 :] = near.view(-1)[: max(near.numel() - (1 << 24), 0)].clone()
        result = getattr(_torch, name)(*arguments[:position], near, *arguments[position + 1 :])
        if result is None:
            arguments[position].view(-1)[: 1 << 24] = near.view(-1)[: 1 << 24]
        return result

    return kernel


@pytest.mark.parametrize(
    ("contract", "kernel", "cases"),
    [
        ("prepack_row", reciprocal_on_wide_rows, "*-k16411-*"),
        ("kv_store", reciprocal_in_prefill, "*-tokens530-*"),
        ("gemm_group64", tf32_when_all_is_large, "*ordinary*-k4160-*"),
        ("gemm_row", grid_of_65535_rows, "*integers-m65600-*"),
        ("kv_read", at_most_1024_requests, "*nan-in*-lengths1030.*"),
        ("kv_read", takes_the_first_request_for_all, "*-queries2x2*"),
        ("kv_store", unsaturated_under_unit_scales, "*unit-scales*"),
        ("kv_store", stops_at_a_tile_of_padding, "*padded-but*"),
        ("e4m3_decode", tail_loses_the_sign_of_zero, "*special*"),
        ("gemm_group64", scales_relative_to_the_largest, "*far-apart*"),
        ("kv_store", trusts_the_ends_of_a_block, "*whole-blocks*"),
        ("e4m3_encode", channels_last_is_dense, "*strided*"),
        ("e4m3_decode", aligns_its_pointer_down, "*strided*"),
        ("gemm_group64", column_major_has_no_padding, "*strided*"),
        ("gemm_group64", fixed_point_activations, "*outliers*"),
        ("prepack_group64", memoized_by_a_sample, "*reused-buffers*"),
        ("gemm_row", remembers_scales_by_the_codes(1), "*reused-buffers*"),
        ("gemm_row", remembers_scales_by_the_codes(None), "*reused-buffers*"),
        ("gemm_row", remembers_the_last_unscaled_product, "*reused-buffers*"),
        *(("gemm_row", plans_without("gemm_row", i), "*integers-m?-*") for i in (0, 1, 3)),
        *(("gemm_group64", plans_without("gemm_group64", i), "*integers-m?-*") for i in (0, 1, 3)),
        *(("kv_store", plans_without("kv_store", i), "*scattered*-tokens??-*") for i in (0, 3, 4)),
        *(("kv_read", plans_without("kv_read", i), "*nan-in*-lengths??x*") for i in (1, 4, 5)),
        ("e4m3_encode", offsets_of_24_bits("e4m3_encode", 0), "*4099-bf16*"),
        ("e4m3_decode", offsets_of_24_bits("e4m3_decode", 0), "*x4099-*"),
        ("prepack_row", offsets_of_24_bits("prepack_row", 0), "*amax-positions-n4099-*"),
        ("prepack_group64", offsets_of_24_bits("prepack_group64", 0), "*amax-positions-n4099-*"),
        ("gemm_row", offsets_of_24_bits("gemm_row", 1), "*integers-*-n4099-*"),
        ("gemm_group64", offsets_of_24_bits("gemm_group64", 1), "*integers-*-n4099-*"),
        *(
            ("gemm_row", splits_and_drops_the_rest("gemm_row", axis, *split), f"*integers*-{axis}30721-*")
            for axis in "mnk"
            for split in ((4, 64), (3, 128), (16, 128))
        ),
        ("gemm_w8a8", splits_and_drops_the_rest("gemm_w8a8", "k", 4, 128), "*integers*-k15361-*"),
        ("latent_tail_bf16", norm_from_a_bf16_mean, "*offset*"),
        ("latent_tail_bf16", shared_is_added_and_taken_off, "*large-shared*"),
        ("kv_read", long_decodes_drop_the_newest(4096), "*lengths4133*"),
        ("kv_read", long_decodes_drop_the_newest(65536), "*lengths69633*"),
        ("gemm_group64", skips_groups_by_their_norm, "*tiny-input*"),
        ("gemm_row", scales_tokens_by_their_norm, "*huge-input*"),
        ("kv_read", no_mask_on_a_common_prefix, "*shared-prefix*-lengths23x50*"),
        ("gemm_row", prefill_in_scaled_f16, "*ordinary*-m24-*"),
        ("kv_read", judges_a_batch_by_its_ends, "*shared-prefix*-queries2x2*"),
        ("kv_read", an_empty_split_has_a_maximum_of_zero, "*-lengths1100-*"),
        ("kv_store", slots_in_float32, "*scattered*-blocks*"),
        ("kv_store", offsets_of_24_bits("kv_store", 2), "*scattered*-blocks*"),
        ("kv_read", offsets_of_24_bits("kv_read", 2), "*nan-in*-blocks*"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_the_case_for_it_fails_the_fault_and_passes_a_sound_kernel(contract, kernel, cases):
    assert failing_cases(contract, kernel, cases)
    assert not failing_cases(contract, getattr(_torch, contract), cases)


@pytest.mark.parametrize("n", range(130, 140))
@pytest.mark.parametrize("kernel", [last_rows_round_ties(1, True), last_rows_round_ties(2, False)])
def test_the_last_outputs_lie_on_ties(tmp_path, kernel, n):
    contract = small_contract(tmp_path, "gemm_row", shapes=f"{{ m = 1, n = {n}, k = 64 }}")
    assert failing_cases(contract, kernel, "*rounding-ties*")


def test_scalars_change_in_reused_buffers_too(tmp_path):
    contract = small_contract(tmp_path, "latent_tail_bf16")
    assert failing_cases(contract, bakes_in_its_first_epsilon, "*reused-buffers*")
    assert not failing_cases(contract, _torch.latent_tail_bf16, "*reused-buffers*")


@pytest.mark.parametrize(("ulps", "caught"), [(4, False), (-4, False), (50, True), (-50, True)])
def test_a_rough_rsqrt_flips_an_element_beside_a_tie(tmp_path, ulps, caught):
    def kernel(routed, shared, rms_weight, up_weight, epsilon):
        factor = torch.rsqrt(routed.double().square().mean() + epsilon) * (1 + ulps * 2.0**-24)
        h = (routed.float() * rms_weight * factor.float()).bfloat16()
        return (h.float() @ up_weight.float().T).bfloat16() + shared

    assert (
        bool(failing_cases(small_contract(tmp_path, "latent_tail_bf16"), kernel, "*beside-ties*")) == caught
    )
