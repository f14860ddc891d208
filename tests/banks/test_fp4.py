"""Checkpoints in MXFP4 and NVFP4."""

import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import save_file

from kernelproof._campaigns.fingerprints import bank_fingerprint
from kernelproof.fixtures._bank import Draw
from kernelproof.fixtures._export import export
from kernelproof.fixtures._families import inventory
from kernelproof.fixtures._files import BankError
from kernelproof.fixtures._locate import open_bank
from kernelproof.kernels import _torch
from support.checkpoints import (
    BF16,
    FP4_LAYOUTS,
    KIMI_LAYER,
    in_fp4,
    kimi,
    llama,
    projections_in_fp4,
    quantized,
    save_sharded,
)
from support.running import run_here, small_contract

E4M3 = ml_dtypes.float8_e4m3fn
TENSORS = llama(layers=1, hidden=96)
MLP = "model.layers.0.mlp."
UP = MLP + "up_proj"
# The experts differ in size, and so in their global scales.
EXPERTS = np.random.default_rng(0).standard_normal((3, 40, 96)) * np.array([1, 0.03, 7])[:, None, None]
SLICES = ((), (slice(7, 10),), (slice(30, 900), slice(17, 67)), (slice(3, 3),))


def same(a, b):
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def bank_of(folder, tensors, config=None):
    """Has each tensor in a shard of its own."""
    return open_bank(save_sharded(folder, tensors, config or {}, shards=len(tensors)))


@pytest.mark.parametrize("layout", FP4_LAYOUTS)
def test_any_slice_is_the_codes_times_their_scales(tmp_path, layout):
    stored, meant = projections_in_fp4(TENSORS, layout)
    bank = bank_of(tmp_path, stored)
    assert bank.origin.endswith(f"dequantized from {'NVFP4' if FP4_LAYOUTS[layout][2] else 'MXFP4'}")
    assert set(bank.model.candidates) == {name for name in TENSORS if "proj" in name}
    for name in bank.model.candidates:
        assert all(same(bank.model.tensors.read(name, *index), meant[name][index]) for index in SLICES)


@pytest.mark.parametrize(
    ("layout", "module", "named"),
    [
        *((layout, MLP + "experts.down_proj", MLP + "experts.{}.down_proj.weight") for layout in FP4_LAYOUTS),
        ("gpt-oss-original", "block.0.mlp.mlp1", "block.0.mlp.{}.mlp1.weight"),
    ],
)
def test_each_stacked_expert_is_a_matrix(tmp_path, layout, module, named):
    stored, meant = in_fp4(module, EXPERTS, layout)
    bank = bank_of(tmp_path, stored)
    names = [named.format(expert) for expert in range(3)]
    assert [(unit.name, unit.passed_over) for unit in inventory(bank, "matrix")] == [(n, 0) for n in names]
    for name, expert in zip(names, meant, strict=True):
        assert all(same(bank.model.tensors.read(name, *index), expert[index]) for index in SLICES)


@pytest.mark.parametrize(("end", "g"), [("weight_scale_2", [0.25]), ("weight_global_scale", 4)])
def test_one_global_scale_may_serve_a_whole_stack(tmp_path, end, g):
    stored = {
        "weight": np.tile(np.uint8([0x71, 0x2B]), (2, 8, 4)),
        "weight_scale": np.full((2, 8, 1), 8, E4M3),
    }
    stored[end] = np.array(g, BF16)
    bank = bank_of(tmp_path, {f"experts.w1.{name}": each for name, each in stored.items()})
    assert bank.model.tensors.read("experts.1.w1.weight").tolist() == [[1, 12, -3, 2] * 4] * 8


def test_the_dtypes_that_torch_has_for_fp4_and_its_scales(tmp_path):
    stored, meant = in_fp4("w", EXPERTS[0], "quark")
    dtypes = {"w.weight": torch.float4_e2m1fn_x2, "w.weight_scale": torch.float8_e8m0fnu}
    typed = {name: torch.from_numpy(each).view(dtypes[name]) for name, each in stored.items()}
    safetensors.torch.save_file(typed, tmp_path / "model.safetensors")
    assert same(open_bank(str(tmp_path)).matrix(Draw(0, 0)).weight, meant)


def test_the_origin_names_each_format_of_a_mixed_checkpoint(tmp_path):
    stored = quantized(TENSORS, (1, None))[0] | in_fp4(MLP + "experts.down_proj", EXPERTS, "gpt-oss")[0]
    bank = bank_of(tmp_path, stored)
    assert bank.origin.endswith("dequantized from FP8 and MXFP4") and len(bank.model.candidates) == 9


def test_kimi_k3s_experts_are_matrices_and_its_own_operands_stay(tmp_path):
    tensors, config = kimi()
    name = KIMI_LAYER.format(1, "block_sparse_moe.experts.895.w2")
    stored, meant = in_fp4(name.removesuffix(".weight"), EXPERTS[0], "compressed-mxfp4")
    banks = [
        open_bank(save_sharded(tmp_path / str(i), tensors | more, config))
        for i, more in enumerate((stored, {}))
    ]
    assert name in banks[0].model.candidates and same(banks[0].model.tensors.read(name), meant)
    assert same(*(bank.kimi("kda", Draw(3, 0), 74, 128).weight for bank in banks))


@pytest.mark.parametrize("layout", ["compressed-nvfp4", "quark"])
def test_cases_get_what_they_would_from_the_dequantized_checkpoint(tmp_path, layout):
    captured = {UP + ".input": EXPERTS[0].astype(BF16)}
    fp4, plain = (
        bank_of(tmp_path / str(i), each | captured)
        for i, each in enumerate(projections_in_fp4(TENSORS, layout))
    )
    for draw in (Draw(entry, 0) for entry in range(8)):  # the last are mosaics
        ours, theirs = fp4.matrix(draw, 50, 70), plain.matrix(draw, 50, 70)
        assert same(ours.weight, theirs.weight)
        assert same(ours.activations(3, draw.rng(1)), theirs.activations(3, draw.rng(1)))
    assert same(*(bank.attention(Draw(0, 0), 5, {"k": 32})[0][0] for bank in (fp4, plain)))


@pytest.mark.parametrize(
    ("layout", "changes", "cause"),
    [
        ("compressed-mxfp4", {".weight_scale": None}, "scales are missing.*up_proj.weight_scale"),
        ("modelopt", {".weight_scale": None}, "scales are missing"),
        ("quark", {".weight_scale": None}, "scales are missing"),
        ("gpt-oss", {"_scales": None}, "scales are missing.*up_proj_scales"),
        (
            "gpt-oss",
            {"_scales": np.ones((3, 40, 3), "u1")},
            r"\[3, 40, 3\], which is no known layout for 40x96",
        ),
        ("gpt-oss", {"_blocks": np.ones((40, 48), "u1")}, "no known layout of FP4 codes"),
        ("quark", {".weight_scale": np.ones((40, 6), "u1")}, "MXFP4, which has one for each 32"),
        ("quark", {".weight_scale": np.ones(512, "u1")}, "unswizzled"),
        ("quark", {".weight_scale": np.ones((40, 3), "i4")}, "is I32"),
        ("quark", {".weight_scale_2": np.ones((), "f4")}, "MXFP4's scales and also"),
        ("compressed-mxfp4", {".weight_scale": np.ones((40, 3), BF16)}, "is BF16"),
        ("modelopt", {".weight_scale": np.ones((40, 3), E4M3)}, "NVFP4, which has one for each 16"),
        ("modelopt", {".weight_scale_2": None}, "global scale is missing"),
        ("modelopt", {".weight_global_scale": np.ones(1, "f4")}, "ambiguous"),
        ("modelopt", {".weight_scale_2": np.ones(2, "f4")}, "a global scale is one float"),
        ("modelopt", {".weight_scale_2": np.ones(1, "u1")}, "is U8"),
    ],
)
def test_a_damaged_or_unknown_layout_is_refused_as_the_bank_is_opened(tmp_path, layout, changes, cause):
    stored = in_fp4(UP, EXPERTS[0], layout)[0] | {UP + end: each for end, each in changes.items()}
    stored = {"a.weight": np.ones((8, 8), BF16)} | {k: each for k, each in stored.items() if each is not None}
    with pytest.raises(BankError, match=cause) as error:
        bank_of(
            tmp_path, stored, {"quantization_config": {"quant_method": layout}} if layout == "quark" else {}
        )
    assert str(error.value).startswith(str(tmp_path)) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("layout", "end", "value", "cause"),
    [
        ("quark", ".weight_scale", 255, "weight_scale holds NaN"),
        ("quark", ".weight_scale", 254, "weight holds NaN or infinity"),
        *(("modelopt", ".weight_scale", each, "weight_scale holds NaN, inf") for each in (np.nan, -1)),
        *(("modelopt", ".weight_scale_2", each, "_2 holds NaN, inf") for each in (np.nan, np.inf, -1)),
        ("compressed-nvfp4", ".weight_global_scale", 0, "is zero"),
        ("compressed-nvfp4", ".weight_global_scale", np.inf, "holds NaN, infinity"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_an_unsound_scale_is_refused_as_it_is_read(tmp_path, layout, end, value, cause):
    stored = in_fp4(UP, EXPERTS[0], layout)[0]
    stored[UP + end].reshape(-1)[-1] = value
    with pytest.raises(BankError, match=cause):
        bank_of(tmp_path, stored).matrix(Draw(0, 0))


@pytest.mark.parametrize(
    "others",
    [
        {"weight": ((40, 72), "u1"), "weight_scale": ((40, 3), "u1")},  # MXFP6
        {"weight_packed": ((40, 72), "u1"), "weight_scale": ((40, 3), "u1")},
        {"weight_packed": ((40, 12), "i4"), "weight_scale": ((40, 3), BF16), "weight_shape": (2, "i8")},
        {"weight_packed": ((40, 48), "u1"), "weight_scale": ((40, 3), "u1"), "weight_codebook": (16, BF16)},
        {"weight": ((40, 48), "u1"), "weight_scale": ((40, 3), "f4"), "weight_scale_2": (1, "f4")},  # AWQ
        {"weight": ((1920, 1), "u1"), "weight.absmax": (60, "f4")},  # bitsandbytes
    ],
)
def test_other_packed_weights_are_passed_over_and_not_read_as_fp4(tmp_path, others):
    bank = bank_of(tmp_path, TENSORS | {f"{MLP}gate.{end}": np.ones(*each) for end, each in others.items()})
    assert "dequantized" not in bank.origin
    assert sorted(unit.passed_over for unit in inventory(bank, "matrix")) == [0] * 6 + [1]


def test_memory_follows_the_case(tmp_path):
    tensors = {"experts.w_blocks": np.full((4, 4096, 128, 16), 0x22, np.uint8)}
    save_file(
        tensors | {"experts.w_scales": np.full((4, 4096, 128), 127, np.uint8)}, tmp_path / "a.safetensors"
    )
    tracemalloc.start()
    weight = open_bank(str(tmp_path)).matrix(Draw(1, 0), 256, 4096).weight
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (weight == 1).all() and peak < 4 * weight.nbytes


def test_an_export_holds_the_dequantized_experts(tmp_path):
    stored, meant = in_fp4(MLP + "experts.down_proj", EXPERTS, "gpt-oss")
    (tmp_path / "bank.safetensors").write_bytes(export(bank_of(tmp_path / "fp4", stored), 1, 300_000))
    bank = open_bank(str(tmp_path / "bank.safetensors"))
    assert bank.origin.endswith("fp4, dequantized from MXFP4")
    assert same(np.stack([bank.model.tensors.read(name) for name in bank.model.candidates]), meant)


def test_a_store_does_not_take_it_for_the_bank_whose_fp4_was_passed_over(tmp_path):
    for i, stored in enumerate(
        (TENSORS, quantized(TENSORS, (1, None))[0], projections_in_fp4(TENSORS, "quark")[0])
    ):
        bank = bank_of(tmp_path / str(i), stored)
        assert (bank_fingerprint(bank) != bank_fingerprint(replace(bank, has_fp4=False))) == (i == 2)


@pytest.mark.parametrize(("name", "layout"), [("prepack_group64", "modelopt"), ("gemm_group64", "gpt-oss")])
def test_a_sound_kernel_passes_on_weights_that_were_fp4(tmp_path, name, layout):
    folder = save_sharded(tmp_path / "fp4", projections_in_fp4(TENSORS, layout)[0], {})
    shape = "{ m = 3, n = 77, k = 64 }" if "gemm" in name else "{ n = 77, k = 64 }"
    contract = small_contract(tmp_path, name, f"probe_shapes = [{shape}]", shapes=shape)
    result = run_here(contract, getattr(_torch, name), bank=folder)
    assert (result.verdict, {case.source for case in result.cases}) == ("pass", {"native", "probe"})


@pytest.mark.parametrize("exported", [False, True])
def test_limits_on_quantization_do_not_bind_on_weights_that_were_fp4(tmp_path, exported):
    weight = np.resize([6.0, *[4, -2, 1, 4, 2] * 6, 1], (64, 64))  # E4M3 is 3.6% off for all but the 6
    stored, meant = in_fp4("w", weight, "quark")
    fp4 = save_sharded(tmp_path / "fp4", stored, {})
    if exported:
        (tmp_path / "bank.safetensors").write_bytes(export(open_bank(fp4), 1, 300_000))
        fp4 = str(tmp_path / "bank.safetensors")
    mixed = save_sharded(tmp_path / "mixed", stored | {"v.weight": meant}, {})
    shape = "{ n = 64, k = 64 }"
    contract = small_contract(tmp_path, "prepack_row", f"probe_shapes = [{shape}]", shapes=shape)
    assert run_here(contract, _torch.prepack_row, bank=fp4).verdict == "pass"
    cases = run_here(contract, _torch.prepack_row, bank=mixed).cases
    verdicts = {case.weights: case.verdict for case in cases if case.source == "native"}
    assert verdicts == {"v.weight": "fail", "w.weight, once FP4": "pass"}
