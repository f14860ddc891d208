"""What the probes of a mixture of experts can tell apart, and the scale rules that it may take."""

import numpy as np
import pytest
import torch

from kernelproof import oracles
from kernelproof._execution.buffers import to_numpy, to_torch
from kernelproof.kernels import _torch
from support.running import failing_cases, small_contract

SHAPE = "{ m = 12, k = 96, n = 64, experts = 3, top_k = 2 }"


def following(*pairs):
    """Gives a kernel whose tokens take these pairs of rules in turn."""

    def kernel(*operands):
        arrays = list(map(to_numpy, operands))
        results = [oracles.moe_mxfp4(*arrays, variant="a4", rules=pair) for pair in pairs]
        tokens = np.arange(len(arrays[0]))
        return to_torch(np.stack(results)[tokens % len(pairs), tokens]).to(torch.bfloat16)

    return kernel


@pytest.mark.parametrize(
    ("pairs", "fails"),
    [
        ([("half", "floor")], False),
        ([("ceil", "even")], False),
        ([("floor", "rceil"), ("ceil", "rceil")], True),
        ([("rceil", "floor"), ("rceil", "ceil")], True),
    ],
)
def test_rules_hold_for_a_whole_call(tmp_path, pairs, fails):
    contract = small_contract(tmp_path, "moe_mxfp4_a4", shapes=SHAPE)
    assert bool(failing_cases(contract, following(*pairs), "probe-ties-in-x-*")) == fails


def test_a_kernel_that_takes_a_negative_weight_for_padding_fails(tmp_path):
    def kernel(*operands):
        *others, weights, ids = operands
        return _torch.moe_mxfp4(*others, weights.clamp(min=0), ids)

    contract = small_contract(tmp_path, "moe_mxfp4", shapes=SHAPE)
    assert failing_cases(contract, kernel, "probe-*-weights-*")
