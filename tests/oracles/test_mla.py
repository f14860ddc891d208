"""The oracles of latent attention, against torch's attention over the keys and values of each head."""

import ml_dtypes
import numpy as np
import pytest
import torch

from kernelproof import oracles

BF16 = ml_dtypes.bfloat16
FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e4m3fnuz": ml_dtypes.float8_e4m3fnuz}
TABLE, LENGTHS, STARTS = np.array([[4, 0, 0], [2, 5, 1]]), np.array([3, 11]), np.array([0, 1, 4])


def operands(q_dtype=BF16, cache_dtype=BF16):
    rng = np.random.default_rng(0)
    cache = rng.standard_normal((6, 4, 576))
    cache[[0, 3]] = cache[4, 3] = cache[1, 3] = np.nan
    return rng.standard_normal((4, 3, 576)).astype(q_dtype), cache.astype(cache_dtype)


def by_torch(q, cache, scale):
    q, cache, results = torch.tensor(q), torch.tensor(cache), []
    for blocks, length, start, stop in zip(TABLE, LENGTHS, STARTS, STARTS[1:], strict=False):
        rows = cache[blocks].flatten(0, 1)[:length].expand(q.shape[1], -1, -1)
        mask = torch.ones(stop - start, length, dtype=torch.bool).tril(int(length - stop + start))
        own = q[start:stop].transpose(0, 1)
        attended = torch.nn.functional.scaled_dot_product_attention(
            own, rows, rows[..., :512], mask, scale=scale
        )
        results.append(attended.transpose(0, 1))
    return torch.cat(results).numpy()


def assert_rounded_once(result, exact):
    half_a_step = 2.0 ** (np.floor(np.log2(np.abs(exact))) - 8)
    assert result.dtype == BF16 and (np.abs(result.astype(float) - exact) <= half_a_step * (1 + 1e-9)).all()


def test_decoding_is_attention_whose_values_are_the_latents():
    q, cache = operands()
    result = oracles.mla_decode(q, cache, TABLE, LENGTHS, STARTS, 0.09375)
    assert_rounded_once(result, by_torch(q.astype(float), cache.astype(float), 0.09375))


@pytest.mark.parametrize("fmt", FP8)
@pytest.mark.parametrize("q_scale", [None, 1.375])
def test_fp8_operands_stand_for_their_codes_times_their_scales(fmt, q_scale):
    q, cache = operands(FP8[fmt] if q_scale else BF16, FP8[fmt])
    rest = cache.view(np.uint8), TABLE, LENGTHS, STARTS, 0.09375, 0.6875
    if q_scale:
        result = oracles.mla_decode_fp8_q(q.view(np.uint8), *rest, q_scale, fmt=fmt)
    else:
        result = oracles.mla_decode_fp8(q, *rest, fmt=fmt)
    exact = by_torch(q.astype(float) * (q_scale or 1), cache.astype(float) * 0.6875, 0.09375)
    assert_rounded_once(result, exact)


@pytest.mark.parametrize("fmt", [None, *FP8])
def test_a_store_changes_the_slots_of_its_tokens_and_no_other(fmt):
    rows = np.random.default_rng(1).standard_normal((3, 576)).astype(BF16)
    cache = np.ones((3, 4, 576), np.uint8 if fmt else BF16)
    wanted, arguments = cache.copy(), (rows[:, :512], rows[:, 512:], cache, np.array([9, -1, 2]))
    if fmt:
        oracles.mla_store_fp8(*arguments, 0.3, fmt=fmt)
        rows = (rows.astype(np.float32) / np.float32(0.3)).astype(FP8[fmt]).view(np.uint8)
    else:
        oracles.mla_store(*arguments)
    wanted[2, 1], wanted[0, 2] = rows[0], rows[2]
    assert cache.tobytes() == wanted.tobytes()


def test_bad_operands_are_refused_by_their_cause():
    q, cache = operands()
    with pytest.raises(ValueError, match="needs a latent before its 64 rotary"):
        oracles.mla_decode(q[..., :64], cache[..., :64], TABLE, LENGTHS, STARTS, 1.0)
    with pytest.raises(ValueError, match="names block 5 of a cache with 5"):
        oracles.mla_decode(q, cache[:5], TABLE, LENGTHS, STARTS, 1.0)
    with pytest.raises(ValueError, match="kv_cache must be uint8 codes"):
        oracles.mla_decode_fp8(q, cache, TABLE, LENGTHS, STARTS, 1.0, 1.0)
    with pytest.raises(ValueError, match="names a slot twice"):
        oracles.mla_store(q[0, :, :512], q[0, :, 512:], cache, np.array([1, 1, 2]))
