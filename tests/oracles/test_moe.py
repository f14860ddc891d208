"""The routers and the experts, held to float64 torch and to torchao's MX quantizer."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from kernelproof import oracles
from kernelproof._execution.buffers import to_numpy

mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
M, K, N, EXPERTS, TOP_K = 7, 64, 160, 5, 3
ELEMENTS = {"a8": torch.float8_e4m3fn, "a4": torch.float4_e2m1fn_x2}


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def quantized(x, dtype, rule="floor"):
    scale, codes = mx.to_mx(x.float(), dtype, 32, mx.ScaleCalculationMode(rule))
    return codes, scale, mx.to_dtype(codes, scale, dtype, 32, torch.float32).double()


def activation(name, gate_up):
    if name == "gpt-oss":
        gate, up = gate_up[::2].clamp(max=7), gate_up[1::2].clamp(-7, 7)
        return (up + 1) * gate * torch.sigmoid(gate * 1.702)
    gate, up = gate_up.chunk(2)
    if name == "situ":
        return 100 * torch.tanh(gate / 4) * torch.sigmoid(gate) * torch.tanh(up / 25)
    return up * (functional.gelu(gate, approximate="tanh") if name == "gelu" else functional.silu(gate))


@pytest.mark.parametrize("bits", ["", "a8", "a4"])
@pytest.mark.parametrize("name", ["", "situ", "gelu", "gpt-oss"])
def test_the_experts_are_those_of_torch_in_float64(name, bits):
    x, weights = normal(M, K, seed=0).bfloat16(), normal(M, TOP_K, seed=1).abs()
    ids = normal(M, EXPERTS, seed=2).topk(TOP_K).indices.int()
    first, second = (
        quantized(each, ELEMENTS["a4"])
        for each in (normal(EXPERTS, 2 * N, K, seed=3), normal(EXPERTS, K, N, seed=4))
    )
    biases = [normal(EXPERTS, size, seed=size) * (name == "gpt-oss") for size in (2 * N, K)]

    def through(values, rule):
        return quantized(values[None], ELEMENTS[bits], rule)[2][0] if bits else values.double()

    expected = torch.zeros(M, K, dtype=torch.float64)
    for token, slot in np.ndindex(M, TOP_K):
        expert = ids[token, slot]
        hidden = activation(name, first[2][expert] @ through(x[token], "floor") + biases[0][expert])
        down = second[2][expert] @ through(hidden.float(), "ceil") + biases[1][expert]
        expected[token] += weights[token, slot].double() * down
    packed = [each[part].view(torch.uint8) for part in (0, 1) for each in (first, second)]
    if name == "gpt-oss":
        oracle, operands, variant = oracles.moe_mxfp4_gpt_oss, (x, *packed, *biases, weights, ids), bits
    else:
        oracle, operands, variant = oracles.moe_mxfp4, (x, *packed, weights, ids), f"{name}-{bits}".strip("-")
    got = oracle(*map(to_numpy, operands), variant=variant or None, rules=("floor", "ceil"))
    assert got.tobytes() == to_numpy(expected.bfloat16()).tobytes()


def test_the_routers_are_those_of_torch_in_float64():
    logits, bias = 3 * normal(9, 70, seed=0), normal(70, seed=1) / 8
    sigmoids, softmax = logits.double().sigmoid(), logits.double().softmax(1)
    biased, (chosen, plain) = (sigmoids + bias).topk(4).indices, softmax.topk(4)
    halves, short = logits.bfloat16().double().sort(descending=True, stable=True), to_numpy(logits.bfloat16())
    for (weights, ids), (expected, expected_ids) in (
        (
            oracles.moe_routing(logits.numpy(), bias.numpy(), 4, 2.5),
            ((functional.normalize(sigmoids.gather(1, biased), 1) * 2.5).float(), biased),
        ),
        (oracles.moe_routing_softmax(logits.numpy(), 4), (functional.normalize(chosen, 1).float(), plain)),
        (oracles.moe_routing_softmax(logits.numpy(), 4, normalize=False), (chosen.float(), plain)),
        (oracles.moe_routing_gpt_oss(short, 4), (halves[0][:, :4].softmax(1).bfloat16(), halves[1][:, :4])),
    ):
        assert ids.tolist() == expected_ids.tolist() and weights.tobytes() == to_numpy(expected).tobytes()


def test_what_cannot_be_routed_is_refused():
    with pytest.raises(ValueError, match="cannot take 4 of 3"):
        oracles.moe_routing_softmax(np.zeros((2, 3), np.float32), 4)
    x, codes = to_numpy(torch.zeros(1, 32).bfloat16()), np.zeros((2, 64, 16), np.uint8)
    operands = x, codes, codes[:, :32], codes[..., :1], codes[:, :32, :1], np.ones((1, 1), np.float32)
    with pytest.raises(ValueError, match="topk_ids must lie from 0 to 1"):
        oracles.moe_mxfp4(*operands, np.array([[-1]]))
    with pytest.raises(ValueError, match="variant must be one of"):
        oracles.moe_mxfp4(*operands, np.array([[0]]), variant="a6")
