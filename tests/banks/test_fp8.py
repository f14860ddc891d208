import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from kernelproof.fixtures._bank import Draw
from kernelproof.fixtures._export import export
from kernelproof.fixtures._files import BankError
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _torch
from support.checkpoints import BF16, kimi, llama, quantized, save_sharded
from support.running import run_here, small_contract

E4M3, FNUZ = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
TENSORS = llama(layers=1, hidden=200)  # no side is a multiple of a block
UP = "model.layers.0.mlp.up_proj.weight"
DEEPSEEK = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def compressed(*weights):
    return {"quantization_config": {"config_groups": {str(w): {"weights": w} for w in weights}}}


def same(a, b):
    return a.dtype == b.dtype and np.array_equal(a.view(np.uint16), b.view(np.uint16))


@pytest.mark.parametrize(
    ("config", "block", "options", "scale_shape"),
    [
        (DEEPSEEK, (128, 128), {"suffix": "_scale_inv"}, None),
        (DEEPSEEK, (128, 128), {"suffix": "_scale_inv", "scale_dtype": BF16}, None),
        (DEEPSEEK, (128, 128), {"suffix": "_scale_inv", "scale_dtype": ml_dtypes.float8_e8m0fnu}, None),
        ({}, (128, 128), {"suffix": "_scale_inv", "dtype": FNUZ}, None),
        ({"text_config": {"quantization_config": {"weight_block_size": [125, 64]}}}, (125, 64), {}, None),
        (compressed({"block_structure": [64, 128], "group_size": None}), (64, 128), {}, None),
        (compressed({"group_size": 32}), (1, 32), {"scale_dtype": np.float16}, None),
        (compressed({"group_size": -1}, {"block_structure": [128, 128]}), (1, None), {}, None),
        ({}, (1, None), {"dtype": FNUZ}, (-1,)),
        ({}, (None, None), {"dtype": ml_dtypes.float8_e5m2}, (1,)),
        ({}, (None, None), {"suffix": "_scale_inv"}, ()),
    ],
)
def test_any_slice_is_the_codes_times_their_scales(tmp_path, config, block, options, scale_shape):
    stored, meant = quantized(TENSORS, block, **options)
    if scale_shape is not None:
        stored |= {name: each.reshape(scale_shape) for name, each in stored.items() if "scale" in name}
    bank = open_bank(
        save_sharded(tmp_path, stored, config, shards=len(stored))
    )  # each scale in another shard
    assert bank.origin.endswith("dequantized from FP8") and len(bank.model.candidates) == 6
    for name in bank.model.candidates:
        for index in (), (slice(127, 130),), (slice(60, 900), slice(127, 199)):
            assert same(bank.model.tensors.read(name, *index), meant[name][index])


def test_the_other_name_of_a_scale_and_exponents_as_plain_bytes(tmp_path):
    tensors = {"w.weight": np.full((8, 8), 3, E4M3), "w.scale": np.full((1, 1), 125, np.uint8)}
    assert (open_bank(save_sharded(tmp_path, tensors, {})).matrix(Draw(0, 0)).weight == 0.75).all()


@pytest.mark.parametrize(
    ("changes", "config", "cause"),
    [
        ({"_scale_inv": None}, DEEPSEEK, "scale is missing"),
        ({"_scale": np.ones((5, 2), np.float32)}, DEEPSEEK, "ambiguous"),
        ({"_scale_inv": np.ones((2, 5), np.float32)}, DEEPSEEK, r"\[2, 5\], which does not fit a 600x200"),
        ({"_scale_inv": np.ones((4, 1), np.float32)}, {}, "no config.json declares"),
        ({"_scale_inv": np.ones((1, 1), np.float32)}, DEEPSEEK, "each 128x128 block"),
        ({"_scale_inv": np.ones((5, 2, 1), np.float32)}, DEEPSEEK, "does not fit"),
        ({"_scale_inv": np.ones((5, 2), np.int32)}, DEEPSEEK, "is I32"),
        *(
            ({"_scale_inv": np.full((5, 2), each, BF16)}, DEEPSEEK, "NaN, infinity or a negative scale")
            for each in (np.nan, np.inf, -1)
        ),
        ({"_scale_inv": np.full((5, 2), 3e38, np.float32)}, DEEPSEEK, "weight holds NaN or infinity"),
        ({"": np.full((600, 200), 0x7F, np.uint8).view(E4M3)}, DEEPSEEK, "weight holds NaN"),
        ({"": np.full((600, 200), 0x80, np.uint8).view(FNUZ)}, DEEPSEEK, "weight holds NaN"),
        ({}, compressed({"block_structure": [128, 128]}, {"block_structure": [128, 100]}), "ambiguous"),
        ({}, {"quantization_config": {"weight_block_size": [128, 0]}}, "two positive integers"),
    ],
)
def test_codes_without_sound_scales_are_an_error(tmp_path, changes, config, cause):
    stored = quantized({UP: TENSORS[UP]}, (128, 128), "_scale_inv")[0]
    stored |= {UP + suffix: value for suffix, value in changes.items()}
    folder = save_sharded(tmp_path, {name: each for name, each in stored.items() if each is not None}, config)
    with pytest.raises(BankError, match=cause):
        open_bank(folder).matrix(Draw(0, 0))


def test_any_missing_scale_is_found_before_a_case_runs(tmp_path):
    stored = quantized(TENSORS, (1, None))[0]
    del stored["model.layers.0.self_attn.v_proj.weight_scale"]
    with pytest.raises(BankError, match=r"v_proj\.weight is F8_E4M3, but its scale is missing"):
        open_bank(save_sharded(tmp_path, stored, {}))


def test_memory_follows_the_case(tmp_path):
    tensors = {"w": np.full((8192, 4096), 0x38, np.uint8).view(E4M3), "w_scale": np.ones((64, 32), BF16)}
    save_file(tensors, tmp_path / "big.safetensors")
    tracemalloc.start()
    weight = open_bank(str(tmp_path)).matrix(Draw(0, 0), 256, 4096).weight
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (weight == 1).all() and peak < 4 * weight.nbytes


def test_an_export_holds_the_dequantized_rows(tmp_path):
    stored, meant = quantized(TENSORS, (128, 128), "_scale_inv")
    content = export(open_bank(save_sharded(tmp_path / "fp8", stored, DEEPSEEK)), 1, 300_000)
    (tmp_path / "bank.safetensors").write_bytes(content)
    bank = open_bank(str(tmp_path / "bank.safetensors"))
    assert bank.origin.endswith("fp8, dequantized from FP8") and len(bank.model.candidates) == 6
    assert all(
        bank.model.tensors.read(name).tobytes() in meant[name].tobytes() for name in bank.model.candidates
    )


@pytest.mark.parametrize(("role", "n", "k"), [("kda", 74, 128), ("gate", 16, 128), ("tail", 128, 64)])
def test_kimi_ranks_may_start_inside_a_block(tmp_path, role, n, k):
    tensors, config = kimi()
    stored, meant = quantized(tensors, (24, 48), "_scale_inv")
    blocks = {"quantization_config": {"weight_block_size": [24, 48]}}
    fp8 = open_bank(save_sharded(tmp_path / "fp8", stored, config | blocks))
    plain = open_bank(save_sharded(tmp_path / "plain", meant, config))
    for draw in (Draw(entry, 0) for entry in range(8)):
        ours, theirs = fp8.kimi(role, draw, n, k), plain.kimi(role, draw, n, k)
        assert ours.provenance.source == "native" and same(ours.weight, theirs.weight)


@pytest.mark.parametrize("block", [(1, None), (128, 128)])
@pytest.mark.parametrize("name", ["prepack_row", "gemm_group64"])
def test_a_sound_kernel_passes_on_weights_that_were_fp8(tmp_path, name, block):
    folder = save_sharded(tmp_path / "fp8", quantized(TENSORS, block)[0], {})
    shape = "{ m = 3, n = 131, k = 192 }" if "gemm" in name else "{ n = 77, k = 200 }"
    result = run_here(small_contract(tmp_path, name, shapes=shape), getattr(_torch, name), bank=folder)
    assert (result.verdict, {case.source for case in result.cases}) == ("pass", {"native", "probe"})
