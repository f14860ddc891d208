"""A built-in variant of a contract is as thorough as its parent, unless it only tests built-in kernels."""

import pytest
import torch

from kernelproof._execution.backends import in_processes
from kernelproof._running.options import Options
from kernelproof._running.runner import Runner
from kernelproof._running.selection import select
from kernelproof._schema.load import builtin_names, load_contract
from kernelproof._schema.project import Project
from kernelproof.kernels import _torch
from support.running import run_here

OF_THEIR_OWN_SHAPES = (
    "_kimi",
    "kv_store_aiter",
    "kv_read_aiter",
    "kv_read_aiter_hip",
    "_ragged",
    "_asm",
    "_asm_hp",
    *(f"attention_{each}" for each in ("f16", "window", "prefill", "noncausal", "prefill_192")),
)
VARIANTS = [each for each in builtin_names() if len(load_contract(each).lineage) > 1]


@pytest.mark.parametrize("name", [each for each in VARIANTS if not each.endswith(OF_THEIR_OWN_SHAPES)])
def test_it_has_every_shape_of_its_parent(name):
    contract = load_contract(name)
    parent = load_contract(contract.lineage[1])
    for key in ("shapes", "probe_shapes", "large_shapes"):
        assert getattr(contract, key) == getattr(parent, key)


def test_an_amax_over_one_tile_fails_in_fnuz():
    def kernel(x):
        codes, _ = _torch.quantize_token(x, dtype=torch.float8_e4m3fnuz)
        return codes, _torch.quantize_token(x[:, :1024].contiguous(), dtype=codes.dtype)[1]

    assert run_here("quantize_token_fnuz", kernel).verdict == "fail"


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU takes every shape")
@pytest.mark.parametrize(("named", "brief"), [([], True), (["quantize_token_fnuz"], False)])
def test_only_built_in_kernels_that_nobody_asked_for_keep_to_small_shapes(named, brief):
    pairs = select(named, ["torch"], Project()).pairs
    contract = next(each for each, _ in pairs if each.name == "quantize_token_fnuz")
    with Runner(Options(bank="synthetic"), in_processes) as runner:
        (result,) = runner.run(contract, ["torch"])
    assert result.verdict == "pass"
    assert all("-m7-k515-" in case.id for case in result.cases) == brief
    assert any("small shapes" in notice for notice in runner.notices) == brief


def test_a_users_kernel_is_never_spared(tmp_path):
    (tmp_path / "k.py").write_text("def quantize_token_fnuz(x): ...")
    [(contract, _)] = select([], [f"{tmp_path}/k.py:quantize_token_fnuz"], Project()).pairs
    assert not contract.unasked
