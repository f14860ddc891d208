"""The W8A8 GEMMs, and `gemm_a16w8_blockscale`, whose block of one row serves for row and group scales."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel

_SHIPPED_K_TILE = 128
_KDA_COLUMNS = 16
# For `gemm_a16w8_blockscale` on NVIDIA GPUs.
_PORTABLE = {
    "BLOCK_SIZE_M": 16,
    "BLOCK_SIZE_N": 128,
    "BLOCK_SIZE_K": _SHIPPED_K_TILE,
    "GROUP_SIZE_M": 1,
    "NUM_KSPLIT": 1,
    "num_warps": 4,
    "num_stages": 2,
    "waves_per_eu": 1,
    "matrix_instr_nonkdim": 16,
    "cache_modifier": None,
}


def gemm_group64(target: Target, k_tile: int | None = _validate.GROUP, columns: int = 1) -> Kernel:
    """Loads the GEMM, which reads one scale for each K tile, so only a tile of a group is right.

    With no `k_tile` each row has one scale, and any tile is right.
    """
    module = _module(target, "gemm_a16w8_blockscale")

    def kernel(x: Tensor, weight: Tensor, scale: Tensor, *, out: Tensor | None = None) -> Tensor:
        _validate.gemm(x, weight, scale, grouped=bool(k_tile))
        (m, k), n = x.shape, len(weight)
        out = _validate.output(out, (m, n + -n % columns), x.dtype, x.device)
        out[:, n:].zero_()
        config = _fit(_tuned(module, m, n, k) if target.amd else _PORTABLE, k, k_tile)
        scale = scale if k_tile else scale[:, None]
        module.gemm_a16w8_blockscale(x, weight, scale, dtype=out.dtype, y=out[:, :n], config=config)
        return out

    return kernel


gemm_row = partial(gemm_group64, k_tile=None)
gemm_group64_shipped_tile = partial(gemm_group64, k_tile=_SHIPPED_K_TILE)
kda_input = partial(gemm_group64, columns=_KDA_COLUMNS)


def gemm_w8a8(target: Target, blocked: bool = False) -> Kernel:
    """Loads the GEMM with the config that AITER ships. On NVIDIA GPUs it takes that of gfx950."""
    name = "gemm_a8w8_blockscale" if blocked else "gemm_a8w8"
    module = _module(target, name)

    def kernel(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
        _validate.w8a8(x, weight, x_scale, weight_scale, blocked=blocked)
        arguments.require_no_broadcast(x=x, weight=weight, x_scale=x_scale, weight_scale=weight_scale)
        if not blocked:
            arguments.require_contiguous(
                x_scale=x_scale, weight_scale=weight_scale
            )  # it is not given their strides
        config = dict(_tuned(module, len(x), *weight.shape))  # it writes into the config, which it caches
        return getattr(module, name)(x, weight, x_scale, weight_scale, dtype=torch.bfloat16, config=config)

    return kernel


gemm_w8a8_block = partial(gemm_w8a8, blocked=True)


def _module(target: Target, name: str) -> ModuleType:
    target.require_triton_fp8()
    return package.module_with(target, name, *package.triton_modules("gemm.basic", name))


def _tuned(module: ModuleType, m: int, n: int, k: int) -> dict[str, Any]:
    found = module._get_config(m, n, k)
    return found[0] if isinstance(found, tuple) else found  # later versions add whether it is tuned


def _fit(config: dict[str, Any], k: int, k_tile: int | None) -> dict[str, Any]:
    """Gives a copy of a config that fits K. AITER caches its configs, and writes into the one it gets."""
    tile, splits = k_tile or config["BLOCK_SIZE_K"], config["NUM_KSPLIT"]
    while splits > 1 and k % (splits * tile):  # a split must hold whole tiles
        splits -= 1
    return config | {"BLOCK_SIZE_K": tile, "NUM_KSPLIT": splits}
