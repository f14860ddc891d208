"""The MXFP4 experts in assembly."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import package
from kernelproof.kernels._aiter.asm_launch import Launcher, Row, table
from kernelproof.kernels._aiter.choice import Choice, no_binary
from kernelproof.kernels._aiter.expert_sort import sorted_by_expert
from kernelproof.kernels._aiter.shuffles import shuffled_scales, shuffled_weight
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import NO_KERNEL, Kernel, Unavailable
from kernelproof.kernels._torch.block_quantizers import to_mxfp4

_THREADS = 256
_FIELDS = (
    *(f"ptr_{name}" for name in ("O", "X", "GU", "XC", "D", "XQ", "GUQ", "DQ", "SMQ", "STP", "SW", "SEP")),
    *("dim", "inter_dim", "token_cnt", "eprt_cnt", "topk", "total_tgs", "ps_deno"),
    *("Xs", "GUs", "Ds", "Os", "eGUs", "eDs", "eGUQs", "eDQs", "eSMQs"),
)
_TOKEN_TILE, _K_TILE = 32, 256
_SLOT_SHIFT = 24  # a sorted id has the token in its low bits, and the slot above them
# By a contract's variant: the activation and the dtype, as AITER's tables name them.
_TABLES = {
    "a4": ("silu", "bf16"),
    "a4-f16": ("silu", "fp16"),
    "gelu-a4": ("gelu", "bf16"),
    "gelu-a4-f16": ("gelu", "fp16"),
}


def _binaries(variant: str) -> list[Row]:
    """Gives the variant's binaries that take sorted tokens."""
    activation, dtype = _TABLES[variant]
    rows = table("gfx950", "fmoe", activation, f"fmoe_{dtype}_pertokenMXfp4_g1u1_{activation}.csv")
    return [row for row in rows if row.columns.get("flat", "0") == "0"]


def _choose(binaries: list[Row], n: int, tiles: int, target: Target) -> Row:
    """Gives the binary that AITER takes, with the fewest rounds of workgroups and then of idle units."""
    units = _compute_units(target)

    def cost(row: Row) -> tuple[int, ...]:
        groups = n // row.number("subGU_n") * tiles
        return -row.number("vskip"), -(-groups // units), -groups % units, -row.number("ps")

    if not (fitting := [row for row in binaries if n % row.number("subGU_n") == 0]):
        least = min(row.number("subGU_n") for row in binaries)
        raise no_binary(f"an N of {n}, which is no multiple of {least}", target.choice)
    return min(fitting, key=cost)


def moe_mxfp4(target: Target) -> Kernel:
    """Runs `fmoe_g1u1`, once torch has quantized and sorted the tokens and shuffled the weights."""
    target.require_amd("gfx950")
    if (variant := target.variant or "") not in _TABLES:
        raise Unavailable(NO_KERNEL)
    binaries = [row for row in _binaries(variant) if target.allows(row.path.stem)]
    if target.emulated:
        run = launcher(target)
    else:
        module = package.module_with(target, "fmoe_g1u1", "moe_op")
        activation = getattr(module.ActivationType, _TABLES[variant][0].capitalize())
        run = partial(module.fmoe_g1u1, activation=activation)

    def kernel(
        x: Tensor, w1: Tensor, w2: Tensor, w1_scale: Tensor, w2_scale: Tensor, weights: Tensor, ids: Tensor
    ) -> Tensor:
        _validate.experts(x, w1, w2, w1_scale, w2_scale, weights, ids)
        (m, k), top_k = x.shape, ids.shape[1]
        if k % _K_TILE:
            raise ValueError(f"K is {k}, but AITER's assembly needs a multiple of {_K_TILE}")
        places, experts, used = sorted_by_expert(ids, len(w1), _TOKEN_TILE)
        binary = _choose(binaries, 2 * w2.shape[2], len(experts), target)
        tokens, is_real = places // top_k, places < ids.numel()
        sorted_ids = tokens | (places % top_k).where(is_real, top_k) << _SLOT_SHIFT
        sorted_weights = weights.flatten()[places.clamp(max=ids.numel() - 1)] * is_real
        routing = sorted_ids, sorted_weights, experts, torch.cat([used, torch.full_like(used, m)]), top_k
        x_codes, x_scale = to_mxfp4(x.contiguous())
        codes = [x_codes, *(shuffled_weight(w.flatten(0, 1)).view(w.shape) for w in (w1, w2))]
        scales = [shuffled_scales(x_scale[tokens.clamp(max=m - 1)])]
        scales += [shuffled_scales(each.flatten(0, 1)).view(len(w1), -1) for each in (w1_scale, w2_scale)]
        codes = [each.view(torch.float4_e2m1fn_x2) for each in codes]
        out = x.new_zeros(m, k)
        run(out, *codes, *routing, *(each.view(torch.float8_e8m0fnu) for each in scales), binary.name)
        return out

    return kernel


def _compute_units(target: Target) -> int:
    return int(torch.cuda.get_device_properties(target.device).multi_processor_count)


def launcher(target: Target) -> Kernel:
    """Gives a function that does what AITER's launcher does for `fmoe_g1u1` with a kernel's name."""
    assembly = Launcher.read("py_itfs_cu/asm_fmoe.cu", _FIELDS)
    binaries = {row.name: row for variant in _TABLES for row in _binaries(variant)}

    def fmoe_g1u1(out: Tensor, x: Tensor, w1: Tensor, w2: Tensor, *operands: Any) -> None:
        sorted_ids, sorted_weights, experts, counts, top_k, x_scale, w1_scale, w2_scale, name = operands
        binary, (m, k), n = binaries[name], out.shape, 2 * w2.shape[2]
        runs = n // binary.number("subGU_n")
        persistent = binary.number("ps") * binary.number("tg_num_perCU") * _compute_units(target)
        grid = (persistent, 1, 1) if persistent else (runs, len(experts), 1)
        pointers = {"O": out, "X": x, "GU": w1, "D": w2, "XQ": x_scale, "GUQ": w1_scale, "DQ": w2_scale}
        pointers |= {"XC": counts, "STP": sorted_ids, "SW": sorted_weights, "SEP": experts}
        fields: dict[str, Any] = {f"ptr_{key}": each for key, each in pointers.items()}
        fields |= {"dim": k, "inter_dim": n, "token_cnt": m, "eprt_cnt": len(w1), "topk": top_k}
        fields |= {"Xs": x.stride(0), "GUs": w1.stride(1), "Ds": w2.stride(1), "Os": k * out.itemsize}
        fields |= {f"e{key}s": pointers[key].stride(0) for key in ("GU", "D", "GUQ", "DQ")}
        fields |= {"eSMQs": 4 * n, "ps_deno": runs, "total_tgs": persistent // runs * runs}
        assembly.launch(binary.path, name, grid, _THREADS, **fields)

    return fmoe_g1u1


def choices(architecture: str) -> Iterator[Choice]:
    for variant in _TABLES if architecture == "gfx950" else ():
        for row in _binaries(variant):
            shape = {
                "m": _TOKEN_TILE + 3,
                "k": 2 * _K_TILE,
                "n": row.number("subGU_n"),
                "experts": 3,
                "top_k": 2,
            }
            keys = {"variant": variant, "shapes": [shape], "probes": ["crowded-and-empty-experts"]}
            yield Choice(row.path.stem, "moe_mxfp4_aiter_asm", keys, (row.path,))
