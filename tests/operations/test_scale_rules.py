"""A formula's own scale rules may change more than the step that gives the scale."""

import numpy as np
import pytest

from kernelproof import formula as kp
from kernelproof._schema.load import load_contract
from kernelproof.oracles._formats import BF16


@kp.operation({"x": kp.activations("m", "k")}, scale_rules=["plain", "doubled", "ties-away"])
def quantize(x, *, scale_rule):
    ties = "away" if scale_rule == "ties-away" else "even"
    return kp.quantize_mx(x * (2 if scale_rule == "doubled" else 1), "fp4", "floor", ties=ties)


@pytest.mark.parametrize("rule", ["plain", "doubled", "ties-away"])
def test_outputs_fit_the_rule_that_gave_them_and_no_other(rule):
    x = np.resize([6, 2.5, 0.25, 5], (2, 32)).astype(BF16)
    reference = quantize._operation.expect({"x": x}, load_contract("quantize_mxfp4").numerics)
    theirs = reference.unpacked(quantize(x, scale_rule=rule))
    fitting = [
        name
        for name, outputs in reference.by_rule(theirs).items()
        if not any(each.outside(got).any() for each, got in zip(outputs, theirs, strict=True))
    ]
    assert fitting == [rule]
