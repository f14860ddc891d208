"""An operation of your own: a fused SwiGLU with FP8 output, and a kernel for it.

kernelproof check swiglu.py:swiglu_fp8 --kernel swiglu.py:kernel
kernelproof mutate swiglu.py:swiglu_fp8
"""

import torch

from kernelproof import formula as kp


@kp.operation(
    {
        "x": kp.activations("m", "k"),
        "gate_weight": kp.weights("n", "k"),
        "up_weight": kp.weights("n", "k"),
        "scale": kp.number(0.002, 0.5),
    },
    shapes=[{"m": 16}, {"m": 1}, {"m": 33, "n": 259, "k": 203}],  # without n and k, a real matrix's own
    probe_shapes=[{"m": 1, "n": 1, "k": 1}, {"m": 131, "n": 130, "k": 129}, {"m": 2, "n": 70, "k": 4099}],
)
def swiglu_fp8(x, gate_weight, up_weight, scale):
    """SwiGLU of two BF16 projections, quantized with a static scale."""
    gate = kp.bf16(kp.dot(x, gate_weight))
    up = kp.bf16(kp.dot(x, up_weight))
    return kp.fp8(gate * kp.sigmoid(gate) * up / scale)


def kernel(x, gate_weight, up_weight, scale):
    gate = (x.float() @ gate_weight.float().T).bfloat16().float()
    up = (x.float() @ up_weight.float().T).bfloat16().float()
    hidden = torch.nn.functional.silu(gate) * up
    return (hidden / scale).clamp(-448, 448).to(torch.float8_e4m3fn)


@swiglu_fp8.mutant
def swapped(x, gate_weight, up_weight, scale):
    """the two projections are swapped"""
    return kernel(x, up_weight, gate_weight, scale)
