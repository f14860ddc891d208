"""Writes torchao's results for the arrays of one file to another.

It runs in a process of its own, because torchao imports Triton and patches torch.
"""

import sys

import numpy as np
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6-e2m3": "fp6_e2m3",
    "mxfp6-e3m2": "fp6_e3m2",
    "mxfp8-e4m3": torch.float8_e4m3fn,
    "mxfp8-e5m2": torch.float8_e5m2,
}

given, results = {name: torch.from_numpy(each) for name, each in np.load(sys.argv[1]).items()}, {}
for name, element in ELEMENTS.items():
    for rule in ScaleCalculationMode:
        scales, codes = to_mx(given["mx"], element, 32, rule)
        results[f"{name} {rule.value} codes"] = codes.view(torch.uint8)
        results[f"{name} {rule.value} scales"] = scales.view(torch.uint8)
        if rule.value == "floor":
            results[f"{name} values"] = to_dtype(codes, scales, element, 32, torch.float32)
for name in ("nvfp4-patterns", "nvfp4-normal"):
    results[f"{name} g"] = per_tensor_amax_to_scale(given[name].abs().max())
    scales, codes = nvfp4_quantize(given[name], per_tensor_scale=results[f"{name} g"])
    results |= {f"{name} codes": codes, f"{name} scales": scales.view(torch.uint8)}
results["swizzled"] = to_blocked(given["scales"])
np.savez(sys.argv[2], **{name: each.numpy() for name, each in results.items()})
