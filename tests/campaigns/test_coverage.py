"""Coverage is of all that a checkpoint has, whether or not a case can draw on it."""

import json

import numpy as np
import pytest

from support.checkpoints import BF16, in_fp4, llama, save_sharded
from support.reports import all_formats
from support.running import small_contract

CODES = np.ones((64, 32), np.uint8)
INTEGERS = {"packed": CODES.view(np.int32), "scale": CODES.astype(BF16), "shape": np.array([64, 64])}
LAYER = "model.layers.0.mlp."


@pytest.mark.parametrize(
    ("others", "matrices"),
    [
        ({f"experts.{i}.w1.weight_{end}": INTEGERS[end] for i in range(30) for end in INTEGERS}, 30),
        ({f"gate.{end}": CODES.view(np.int32) for end in ("qweight", "qzeros", "scales", "g_idx")}, 1),
        ({"gate.weight": CODES, "gate.weight_scale": INTEGERS["scale"]}, 1),
        ({"experts.gate_up_proj": np.ones((5, 64, 64), BF16)}, 5),
        ({"experts.w1.weight": np.ones((5, 64, 64), BF16)}, 5),
        ({"gain.weight": np.ones(64, BF16), "sinks": np.ones(8, BF16)}, 0),
    ],
)
def test_matrices_that_are_passed_over_count_as_uncovered(campaign, folder, others, matrices):
    tensors = llama(layers=1) | {LAYER + name: each for name, each in others.items()}
    small_contract(folder, "gemm_row", shapes="{ m = 1 }")
    assert campaign("--bank", save_sharded(folder / "bank", tensors, {}))[0] == 0
    formats = all_formats(folder / "s.db")[1]
    (coverage,) = json.loads(formats["json"])["coverage"]
    assert (coverage["units"], coverage["covered"]) == (6 + matrices, 6)
    assert coverage["passed_over"] == matrices
    assert all(("passed over" in formats[each]) == bool(matrices) for each in ("html", "markdown"))


def test_each_stacked_fp4_expert_is_covered(campaign, folder):
    weights = np.random.default_rng(0).standard_normal((5, 64, 64))
    tensors = llama(layers=1) | in_fp4(LAYER + "experts.up", weights, "gpt-oss")[0]
    options = ("--contract", small_contract(folder, "gemm_group64", shapes="{ m = 1 }"), "--kernel", "torch")
    assert campaign(*options, "--cases", 11, "--bank", save_sharded(folder / "bank", tensors, {}))[0] == 0
    (coverage,) = json.loads(all_formats(folder / "s.db")[1]["json"])["coverage"]
    assert (coverage["units"], coverage["covered"], coverage["passed_over"]) == (11, 11, 0)


@pytest.mark.parametrize("name", ["weight", "qweight"])
def test_a_layer_whose_keys_are_4_bit_is_not_covered_by_a_kv_case(campaign, folder, name):
    tensors = llama(layers=2)
    del tensors["model.layers.0.self_attn.k_proj.weight"]
    tensors[f"model.layers.0.self_attn.k_proj.{name}"] = CODES
    options = ("--contract", small_contract(folder, "kv_store"), "--kernel", "torch", "--cases", 3)
    assert campaign(*options, "--bank", save_sharded(folder / "bank", tensors, {}))[0] == 0
    (coverage,) = json.loads(all_formats(folder / "s.db")[1]["json"])["coverage"]
    assert (coverage["units"], coverage["covered"]) == (2, 1)
