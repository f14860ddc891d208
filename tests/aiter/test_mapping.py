"""The adapters as they run on real ROCm and on NVIDIA GPUs, against the stand-in."""

import sys

import pytest
import torch

from kernelproof._emulated_gpu import emulating
from kernelproof.kernels import _torch

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def stand_in(machine):
    machine.install_stand_in()


@pytest.mark.parametrize(
    ("contract", "shape"),
    [
        ("kda_input", "m = 1, n = 28, k = 128"),
        ("latent_tail_bf16", "m = 1, n = 32, k = 128"),
        ("latent_tail_fp8", "m = 1, n = 32, k = 128"),
        ("mla_gate", "m = 1, n = 32, k = 128"),
        ("kv_store_reciprocal", 'tokens = 9, kv_heads = 2, head_size = 8, block_size = 4, dtype = "bf16"'),
        (
            "kv_read_aiter_hip",
            'lengths = [3, 260], heads = 2, kv_heads = 2, head_size = 64, block_size = 16, dtype = "bf16"',
        ),
    ],
)
def test_an_adapter_keeps_its_contract(machine, judge, contract, shape):
    """The contract's cases pass `out`, strided views and an E5M2 cache."""
    lenient = "[quantization]\nmax_rrmse = 1.0\nmin_cosine = 0.0\n" * (
        contract in ("kda_input", "latent_tail_fp8")
    )
    machine.write("small.toml", f'extends = "{contract}"\nshapes = [{{ {shape} }}]\nsweep = false\n{lenient}')
    result = judge(machine.load("aiter", contract), machine.site / "small.toml")
    assert [(case.id, case.findings) for case in result.cases if case.verdict != "pass"] == []
    assert result.verdict == "pass"


@pytest.mark.parametrize(
    ("contract", "operator"),
    [
        ("kv_store_reciprocal_fnuz", "reshape_and_cache_flash"),
        ("kv_read_aiter_hip_fnuz", "paged_attention_v1"),
    ],
)
def test_a_hip_operator_is_built_on_loading(machine, contract, operator):
    machine.load("aiter", contract, "gfx942")
    assert machine.calls == [operator]


@pytest.mark.parametrize("architecture", ["gfx942", "sm_90"])
@pytest.mark.parametrize("operation", ["prepack_row", "prepack_group64"])
def test_the_quantizers_run_on_any_gpu(machine, operation, architecture):
    weight = torch.randn(6284, 64).to(BF16)
    codes, scale = machine.load("aiter", f"{operation}_kimi", architecture)(weight)
    expected = getattr(_torch, operation)(weight)
    assert torch.equal(codes.view(torch.uint8), expected[0].view(torch.uint8))
    assert torch.equal(scale, expected[1])


def test_off_rocm_a_quantizer_needs_nothing_that_the_launch_imports(machine):
    machine.write("aiter/__init__.py", "raise OSError('no ROCm')")
    machine.write(
        "aiter/ops/flydsl/latent_moe_tail_fp8.py",
        "from aiter.jit.utils.chip_info import get_gfx_runtime\n"
        "from aiter.ops.flydsl.utils import is_flydsl_available\n"
        "from aiter.stand_in import quantize_latent_moe_tail_weight\n",
    )
    assert machine.load("aiter", "prepack_row_kimi", "sm_90")(torch.ones(1, 4, dtype=BF16))[1] == 1 / 448
    with pytest.raises(NotImplementedError, match="needs ROCm"):
        sys.modules["aiter.ops.flydsl.latent_moe_tail_fp8"].is_flydsl_available()


def test_the_store_refuses_what_aiter_would_misread(machine):
    store = machine.load("aiter", "kv_store_reciprocal")
    k, slots, cache = torch.ones(1, 1, 8, dtype=BF16), torch.tensor([0]), torch.zeros(1, 4, 1, 8)
    with pytest.raises(ValueError, match=r"v is torch\.float16"):
        store(k, k.half(), cache.to(FP8), cache.to(FP8), slots, 1.0, 1.0)
    with pytest.raises(ValueError, match=r"k_cache is torch\.float8_e4m3fnuz"):
        store(k, k, *[cache.to(torch.float8_e4m3fnuz)] * 2, slots, 1.0, 1.0)


@pytest.mark.parametrize(
    ("queries", "head_size", "block_size", "dtype", "reason"),
    [
        (2, 64, 16, BF16, "only decodes"),
        (1, 40, 16, BF16, "head_size is 40"),
        (1, 64, 7, BF16, "block_size is 7"),
        (1, 64, 16, torch.float32, r"q is torch\.float32"),
    ],
)
def test_attention_refuses_what_aiter_cannot_take(machine, queries, head_size, block_size, dtype, reason):
    q, cache = torch.ones(queries, 1, head_size, dtype=dtype), torch.ones(1, block_size, 1, head_size).to(FP8)
    indices = (torch.tensor(each).int() for each in ([[0]], [2], [0, queries]))
    with pytest.raises(ValueError, match=reason):
        machine.load("aiter", "kv_read_aiter_hip")(q, cache, cache, *indices, 1.0, 1.0, 1.0)


@pytest.mark.parametrize("later_layout", [False, True])
@pytest.mark.parametrize(
    ("kernel", "contract", "k", "tile", "splits"),
    [
        ("aiter-triton", "gemm_group64", 2048, 64, 8),
        ("aiter-triton", "gemm_group64", 640, 64, 5),
        ("aiter-triton", "gemm_row", 2048, 128, 8),
        ("aiter-triton", "gemm_row", 515, 128, 1),
        ("aiter-triton-k128", "gemm_group64", 2048, 128, 8),
    ],
)
def test_on_rocm_the_tuned_config_is_copied_and_fitted(
    machine, later_layout, kernel, contract, k, tile, splits
):
    if later_layout:
        (machine.site / "aiter/ops/triton/gemm_a16w8_blockscale.py").unlink()
        machine.write(
            "aiter/ops/triton/gemm/basic/gemm_a16w8_blockscale.py",
            "from aiter.stand_in import gemm_a16w8_blockscale, _get_later_config as _get_config\n",
        )
    scale = torch.ones(3) if contract == "gemm_row" else torch.ones(3, k // 64)
    machine.load(kernel, contract)(torch.ones(1, k, dtype=BF16), torch.ones(3, k).to(FP8), scale)
    assert machine.calls == [{"BLOCK_SIZE_K": tile, "NUM_KSPLIT": splits, "waves_per_eu": 8}]
    assert sys.modules["aiter.stand_in"].TUNED == {"BLOCK_SIZE_K": 128, "NUM_KSPLIT": 8, "waves_per_eu": 8}


@pytest.mark.parametrize(("suffix", "precision"), [("", 0), ("_hp", 1), ("_uhp", 2)])
def test_on_rocm_the_assembly_is_named_to_aiters_entry_point(aiter, machine, suffix, precision):
    (machine.site / "aiter_meta").symlink_to(aiter.with_name("aiter_meta"))
    machine.load("aiter-asm", f"kv_read_aiter_asm{suffix}")
    [(name, given)] = machine.calls
    assert name.endswith(f"pa_bf16_pertokenFp8_gqa8_2tg_4w{suffix}E") and given == precision


def test_off_rocm_attention_needs_none_of_the_flash_attention_beside_its_helpers(machine):
    machine.write("aiter/ops/triton/_triton_kernels/flash_attn_triton_amd/__init__.py", "raise ValueError")
    machine.write("aiter/ops/triton/_triton_kernels/flash_attn_triton_amd/utils.py", "get_arch = print")
    machine.write(
        "aiter/ops/triton/attention/unified_attention.py",
        "from aiter.ops.triton._triton_kernels.flash_attn_triton_amd.utils import get_arch\n"
        "unified_attention = get_arch\n",
    )
    with emulating("gfx950"):
        assert callable(machine.load("aiter-triton", "kv_read_aiter"))
