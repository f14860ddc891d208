"""The routers and the MXFP4 experts in Triton."""

import inspect
import json
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.choice import Choice
from kernelproof.kernels._aiter.expert_sort import sorted_by_expert
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import NO_KERNEL, Kernel, Unavailable
from kernelproof.kernels._torch.block_quantizers import to_mxfp4

_K_TILE = 128  # of every config of `fused_moe_mxfp4`
_TOKEN_TILES = (16, 32, 64, 128)  # among which the router chooses for the grouped GEMMs
_ALPHA, _LIMIT = 1.702, 7.0  # of gpt-oss's SwiGLU


def _module(target: Target, function: str, name: str) -> ModuleType:
    return package.module_with(target, function, *package.triton_modules("moe", name))


def moe_routing_gpt_oss(target: Target, dtype: torch.dtype = torch.bfloat16) -> Kernel:
    if target.variant:
        raise Unavailable(NO_KERNEL)
    topk = _module(target, "topk", "moe_routing.topk").topk

    def kernel(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        _validate.routing(logits, dtype, top_k)
        arguments.require_contiguous(1, logits=logits)
        arguments.require_powers_of_two(2, top_k=top_k)
        weights, ids, _ = topk(logits, top_k)
        return weights, ids.int()

    return kernel


moe_routing_softmax = partial(moe_routing_gpt_oss, dtype=torch.float32)


def moe_routing(target: Target) -> Kernel:
    topk = _module(target, "topk", "moe_routing.topk").topk
    if "score_mode" not in inspect.signature(topk).parameters:
        raise Unavailable("no such operator: the Triton top-k of this AITER takes no sigmoid")

    def kernel(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor]:
        _validate.routing(logits, torch.float32, top_k, bias)
        arguments.require_contiguous(1, logits=logits, bias=bias)
        weights, ids, _ = topk(
            logits, top_k, False, score_mode="sigmoid", bias=bias, renorm=True, routed_scaling_factor=scale
        )
        return weights, ids.int()

    return kernel


def moe_mxfp4(target: Target) -> Kernel:
    """Runs `fused_moe_mxfp4_silu` and `fused_moe_mxfp4`. Torch sorts, quantizes and adds the experts."""
    target.require_amd("gfx950")
    if target.variant not in (None, "a4"):
        raise Unavailable(NO_KERNEL)
    first = _module(target, "fused_moe_mxfp4_silu", "moe_op_mxfp4_silu_fused").fused_moe_mxfp4_silu
    second = _module(target, "fused_moe_mxfp4", "moe_op_mxfp4").fused_moe_mxfp4
    optimal_config = package.operator(target, "get_optimal_moe_config", "triton.utils.moe_config_utils")
    from triton.language import bfloat16

    def operands(
        values: Tensor, codes: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        if target.variant:
            own_codes, own_scale = to_mxfp4(values.contiguous())
            return own_codes, codes, own_scale, scale
        # Beside BF16 activations it reads the weights to the end of a tile. Engines pad them as this does.
        short = -values.shape[1] % _K_TILE
        values, codes = pad(values, (0, short)), pad(codes, (0, short // 2))
        return values, codes, None, pad(scale, (0, short // _validate.MX_BLOCK))

    def kernel(
        x: Tensor, w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor, weights: Tensor, ids: Tensor
    ) -> Tensor:
        _validate.experts(x, w1, w2, w1_scale, w2_scale, weights, ids)
        arguments.require_contiguous(topk_weights=weights)
        (m, top_k), ones = ids.shape, weights.new_ones(len(w1))
        if target.choice:
            config = _configs()[target.choice.partition("-")[2]]
        else:
            config = optimal_config(x.dtype, use_mxfp4=True, M=m)
        if not target.variant and config["BLOCK_SIZE_M"] > 64:
            config = config | {"num_stages": 2}  # four stages of so many BF16 activations do not fit in LDS
        routing = weights, ids, *sorted_by_expert(ids, len(w1), config["BLOCK_SIZE_M"])
        hidden, down = x.new_empty(m * top_k, w1.shape[1] // 2), x.new_empty(m, top_k, x.shape[1])
        for run, given, out in ((first, (x, w1, w1_scale), hidden), (second, (hidden, w2, w2_scale), down)):
            a, b, a_scale, b_scale = operands(*given)
            weighs, copies = run is second, top_k if run is first else 1
            tensors = a, b, out, ones, ones, a_scale, b_scale
            run(*tensors, *routing, weighs, copies, False, False, config, bfloat16)
        return down.sum(1)

    return kernel


def moe_mxfp4_gpt_oss(target: Target) -> Kernel:
    """Runs one of the grouped GEMMs twice: with its SwiGLU, and then with its sum of the experts."""
    target.require_amd("gfx950")
    name = f"gemm_{target.variant or 'a16'}w4"
    module = _module(target, f"moe_{name}", f"moe_op_{name}")
    multiply, routing = getattr(module, f"moe_{name}"), _module(target, "RoutingData", "moe_routing.routing")
    quantize: Kernel = lambda values: (values, None)  # noqa: E731
    if target.variant == "a8":
        downcast = _module(target, "downcast_to_mxfp", "quant_moe").downcast_to_mxfp
        quantize = partial(downcast, out_quant_type=target.fp8, axis=-1)
    elif target.variant:
        quantize = module.mxfp4_quant

    @arguments.refusing_large_tiles()
    def kernel(x: Tensor, *operands: Tensor) -> Tensor:
        w1, w2, w1_scale, w2_scale, w1_bias, w2_bias, weights, ids = operands
        _validate.experts(x, w1, w2, w1_scale, w2_scale, weights, ids, w1_bias, w2_bias)
        arguments.require_contiguous(1, x=x, w1=w1, w2=w2, w1_bias=w1_bias, w2_bias=w2_bias)
        arguments.require_no_broadcast(w1_scale=w1_scale, w2_scale=w2_scale)
        order, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=len(w1)).int()
        fitting = [each for each in _TOKEN_TILES if each >= ids.numel() // len(w1)]
        tile = (
            int(target.choice.rpartition("-m")[2])
            if target.choice
            else min(fitting, default=_TOKEN_TILES[-1])
        )
        tiles = routing.compute_expt_data_torch(counts, len(w1), ids.numel(), tile)
        data = routing.RoutingData(tile, weights.flatten()[order], counts, len(w1), ids.shape[1], tiles)

        def layer(values: Tensor, codes: Tensor, scale: Tensor, bias: Tensor, **keywords: Any) -> Tensor:
            values, own_scale = quantize(values)
            return multiply(values, codes.mT, own_scale, scale.mT, bias=bias, routing_data=data, **keywords)

        swiglu = {"apply_swiglu": True, "alpha": _ALPHA, "limit": _LIMIT}
        hidden = layer(x, w1, w1_scale, w1_bias, gather_indx=order.int(), **swiglu)
        return layer(hidden, w2, w2_scale, w2_bias, scatter_indx=order.argsort().int(), gammas=data.gate_scal)

    return kernel


def _configs() -> dict[str, dict[str, int]]:
    """Gives the tiles of `fused_moe_mxfp4` on gfx950, by the size of batch that takes each."""
    for name in ("MI350X", "gfx950"):
        if (file := package.locate() / f"ops/triton/configs/moe/{name}-MOE-MX_FP4.json").is_file():
            return dict(json.loads(file.read_text()))
    raise Unavailable("unknown AITER: it has no configs for fused_moe_mxfp4")


def choices(architecture: str) -> Iterator[Choice]:
    if architecture != "gfx950":
        return

    def keys(tile: int) -> dict[str, Any]:
        shape = {"m": tile + 3, "k": 288, "n": 160, "experts": 3, "top_k": 2}
        return {"shapes": [shape], "probes": ["crowded-and-empty-experts", "hidden-values-near-ties"]}

    for name, config in _configs().items():
        yield Choice(f"a16-{name}", "moe_mxfp4", keys(config["BLOCK_SIZE_M"]))
        yield Choice(f"a4-{name}", "moe_mxfp4_a4", keys(config["BLOCK_SIZE_M"]))
    for tile in _TOKEN_TILES:
        yield Choice(f"a8w4-m{tile}", "moe_mxfp4_gpt_oss_a8", keys(tile))
