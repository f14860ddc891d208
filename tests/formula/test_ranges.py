"""The derived probes reach both ends of every operand's range."""

import pytest
import torch

from kernelproof import formula as kp
from support.running import failing_cases

SHAPES = [{"m": 3, "n": 40, "k": 64}]


@kp.operation(
    {
        "x": kp.activations("m", "k"),
        "weight": kp.weights("n", "k", dtype="fp8"),
        "scale": kp.scales("weight", (1, None)),
        "gate": kp.weights("n", "k"),
        "bias": kp.activations("n"),
    },
    shapes=SHAPES,
    sweep=False,
)
def gated(x, weight, scale, gate, bias):
    return kp.bf16((kp.dot(x, kp.dequantize(weight, scale)) + bias) * kp.sigmoid(kp.dot(x, gate)))


def kernel(position=0, read=lambda x: x):
    def run(*operands):
        x, weight, scale, gate, bias = (
            read(each.float()) if i == position else each.float() for i, each in enumerate(operands)
        )
        return (((x @ weight.T) * scale + bias) * torch.sigmoid(x @ gate.T)).bfloat16()

    return run


FAULTS = {
    "low": lambda x: x.where(x.abs() > 1e-12, 0),
    "high": lambda x: x.clamp(-65504, 65504),
}


@pytest.mark.parametrize("end", FAULTS)
@pytest.mark.parametrize(("position", "name"), [(0, "x"), (2, "scale"), (3, "gate"), (4, "bias")])
def test_an_operand_that_loses_an_end_of_its_range_is_caught(position, name, end):
    assert failing_cases(__file__, kernel(position, FAULTS[end]), f"probe-range-{end}-{name}-*")


def test_a_sound_kernel_passes_them():
    assert failing_cases(__file__, kernel(), "probe-range-*") == []
