"""The MXFP4 GEMM in Triton: `gemm_afp4wfp4`, and its forms for shuffled scales and shuffled weights."""

import json
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.choice import Choice
from kernelproof.kernels._aiter.shuffles import shuffled_scales, shuffled_weight
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel

Config = dict[str, Any]
_ARCHITECTURE = "gfx950"
_SCALE_ROWS = 32  # that are shuffled together; fewer tokens keep their scales as they are
_FUNCTIONS = {
    "plain": "gemm_afp4wfp4",
    "scales": "gemm_afp4wfp4_preshuffled_scales",
    "weights": "gemm_afp4wfp4_preshuffled_weight_scales",
}
# The files of gfx950's configs, as the wheel and later versions name them.
_CONFIG_FILE = re.compile(
    r"gemm/MI350X-GEMM-AFP4WFP4(_PRESHUFFLED)?[-.]|gfx950/triton/gemm/gemm_afp4wfp4(_preshuffled)?/"
)
_LABEL = (
    "{BLOCK_SIZE_M}x{BLOCK_SIZE_N}x{BLOCK_SIZE_K}-split{NUM_KSPLIT}-"
    "warps{num_warps}-stages{num_stages}-mfma{matrix_instr_nonkdim}"
)
_AOT = "aiter.utility.triton.triton_metadata_redirect"  # which patches Triton as it is imported


def _tiles() -> dict[str, tuple[str, Config]]:
    """Gives each choice's form and config. Of the configs that differ only in hints, the first is taken."""
    found: dict[str, tuple[str, Config]] = {}
    for file in sorted((package.locate() / "ops" / "triton" / "configs").rglob("*.json")):
        if match := _CONFIG_FILE.search(file.as_posix()):
            for config in json.loads(file.read_text()).values():
                fits_shuffled_scales = config["BLOCK_SIZE_M"] >= _SCALE_ROWS and config["BLOCK_SIZE_K"] >= 256
                for form in (
                    ["weights"] if any(match.groups()) else ["plain", *["scales"] * fits_shuffled_scales]
                ):
                    found.setdefault(f"{form}-{_LABEL.format(**config)}", (form, config))
    return found


def choices(architecture: str) -> Iterator[Choice]:
    for name, (form, config) in _tiles().items() if architecture == _ARCHITECTURE else ():
        m, n, k, splits = (config[key] for key in (*(f"BLOCK_SIZE_{each}" for each in "MNK"), "NUM_KSPLIT"))
        n = n + 5 if form == "plain" else 2 * max(n, _SCALE_ROWS)
        shape = {"m": m + 3, "n": n, "k": k * (3 if splits == 1 else splits)}
        yield Choice(name, "gemm_mxfp4", {"shapes": [shape], "layouts": ["contiguous"]})


def gemm_mxfp4(target: Target) -> Kernel:
    """Loads the pinned form and tile, or else `gemm_afp4wfp4` with AITER's own config for each shape."""
    target.require_amd(_ARCHITECTURE, fp8=False)
    form, config = _tiles()[target.choice] if target.choice else ("plain", None)
    modules = package.triton_modules("gemm.basic", "gemm_afp4wfp4")
    multiply = package.operator(target, _FUNCTIONS[form], *modules, absent=[_AOT])

    def kernel(
        x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, *, out: Tensor | None = None
    ) -> Tensor:
        _validate.fp4_gemm(x, weight, x_scale, weight_scale, 32, torch.uint8)
        arguments.require_no_broadcast(x=x, weight=weight, x_scale=x_scale, weight_scale=weight_scale)
        out = _validate.output(out, (len(x), len(weight)), torch.bfloat16, x.device)
        if form != "plain":
            x_scale = _in_groups(x_scale) if len(x) >= _SCALE_ROWS else x_scale
            weight_scale = _in_groups(weight_scale)
        if form == "weights":
            weight = shuffled_weight(weight).view(len(weight) // 16, -1)
        # AITER writes into the config that it is given.
        multiply(x, weight, x_scale, weight_scale, out.dtype, out, config and dict(config))
        return out

    return kernel


def _in_groups(scales: Tensor) -> Tensor:
    shuffled = shuffled_scales(scales)
    return shuffled.view(len(shuffled) // _SCALE_ROWS, -1)
