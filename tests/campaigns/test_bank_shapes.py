"""A campaign that takes the N and K of its probes from the checkpoint."""

import re
from pathlib import Path

import numpy as np

from support.campaigns import results
from support.checkpoints import in_fp4, llama, save_sharded
from support.running import small_contract

KERNEL = """
from kernelproof.kernels import _torch

def gemm(x, weight, x_scale, weight_scale):
    return _torch.gemm_mxfp4(x, weight, x_scale, weight_scale) * (1 + (len(weight) == 40))
"""


def test_a_fault_at_the_shape_of_stacked_experts_is_found_and_can_be_repeated(folder, campaign, command):
    rng = np.random.default_rng(0)
    experts, _ = in_fp4("model.layers.0.mlp.experts.down_proj", rng.standard_normal((3, 40, 96)), "gpt-oss")
    ragged = {"model.layers.0.mlp.router.weight": rng.standard_normal((8, 50), np.float32)}
    bank = save_sharded(folder / "bank", llama(layers=1) | experts | ragged, {})
    (folder / "k.py").write_text(KERNEL)
    contract = small_contract(folder, "gemm_mxfp4", shapes="{ m = 2, n = 16, k = 32 }, { m = 3 }")
    keys = f'contracts = ["{contract}"]\nkernels = ["k.py:gemm"]\nbanks = ["{bank}"]\ndevice = "cpu"\n'
    (folder / "off.toml").write_text(keys)
    (folder / "on.toml").write_text(keys + "bank_shapes = true\n")

    assert campaign("--cases", 1, "--run-id", "a", file="off.toml", store="off.db")[0] == 0
    status, output = campaign("--cases", 1, file="on.toml")
    assert status == 1 and "does not take the bank's shapes 8x50" in output
    cases = results(Path("s.db"), None)[0].cases
    failed = [case.id for case in cases if case.verdict == "fail"]
    assert {re.search(r"m\d+-n\d+-k\d+", each)[0] for each in failed} == {"m3-n40-k96"}
    assert any("-m3-n64-k64-" in case.id and case.verdict == "pass" for case in cases)

    status, output = command("check", contract, "--kernel", "k.py:gemm", "--bank", bank, "--case", failed[0])
    assert status == 1 and failed[0] in output
