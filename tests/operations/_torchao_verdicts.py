"""Prints the verdict and the scale rules of each of torchao's quantizers, on the contracts in a folder.

It runs in a process of its own, because torchao imports Triton and patches torch.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

from support.running import messages, run_here, small_contract


def mx(element, mode, x):
    return to_mx(x.contiguous(), element, 32, mode)[::-1]


def nvfp4(x, global_scale):
    return nvfp4_quantize(x.contiguous(), per_tensor_scale=global_scale[0])[::-1]


kernels = {("quantize_nvfp4", ""): nvfp4, ("quantize_nvfp4_inverse", ""): nvfp4}
for name, element in (("quantize_mxfp4", torch.float4_e2m1fn_x2), ("quantize_mxfp8", torch.float8_e4m3fn)):
    kernels |= {(name, mode.value): partial(mx, element, mode) for mode in ScaleCalculationMode}
found = {}
for (name, mode), kernel in kernels.items():
    contract = small_contract(Path(sys.argv[1]), name, 'layouts = ["contiguous"]', "{ m = 17, k = 640 }")
    result = run_here(contract, kernel, cases=1)
    found[f"{name} {mode}".strip()] = (
        result.scale_rules if result.verdict == "pass" else messages(result)[:900]
    )
print(json.dumps(found))
