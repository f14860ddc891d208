"""Operations that are defined by a formula. `kernelproof.formula` is the public face of this package."""

# ruff: noqa: F403, F405
from kernelproof.oracles._tape.values import *

from .definition import operation
from .operands import activations, indices, mask, number, scales, weights

__all__ = [
    "Value",
    "abs",
    "activations",
    "attention",
    "bf16",
    "concatenate",
    "cos",
    "dequantize",
    "divide",
    "dot",
    "erf",
    "exp",
    "f16",
    "f32",
    "fp4",
    "fp8",
    "gather",
    "indices",
    "log",
    "mask",
    "max",
    "maximum",
    "minimum",
    "mx_scale",
    "number",
    "operation",
    "pad",
    "quantize_mx",
    "rsqrt",
    "scales",
    "sigmoid",
    "sin",
    "softmax",
    "sqrt",
    "sum",
    "tanh",
    "through_mx",
    "topk",
    "weights",
    "where",
]
