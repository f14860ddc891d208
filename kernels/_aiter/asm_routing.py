"""The softmax router in assembly."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, package
from kernelproof.kernels._aiter.asm_launch import Launcher
from kernelproof.kernels._aiter.choice import Choice, no_binary
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel, Unavailable

_THREADS = 256
_FIELDS = ("ptr_T", "ptr_W", "ptr_A", "batch", "expert", "topk", "renormalize", "out_stride")
_FEW_TOKENS = 4  # to a workgroup, in the binaries that the wrapper takes for fewer than 10,000 tokens


class _Binary(NamedTuple):
    path: Path
    tokens: int  # of a workgroup
    experts: int
    top_k: int


def _binaries(architecture: str) -> list[_Binary]:
    files = sorted(package.shipped("hsa", architecture).glob("topksoftmax/*.co"))
    names = ((path, re.fullmatch(r"topksoftmax_(\d+)x(\d+)x(\d+)", path.stem)) for path in files)
    return [_Binary(path, *map(int, found.groups())) for path, found in names if found]


def _usable(target: Target) -> list[_Binary]:
    if binaries := [each for each in _binaries(target.architecture) if target.allows(each.path.stem)]:
        return binaries
    raise Unavailable(f"no such operator: this AITER has no topksoftmax for {target.architecture}")


def _choose(binaries: list[_Binary], experts: int, top_k: int, pinned: str | None) -> _Binary:
    if found := [each for each in binaries if (each.experts, each.top_k) == (experts, top_k)]:
        return min(found, key=lambda each: each.tokens)
    raise no_binary(f"the top {top_k} of {experts} experts", pinned)


def choices(architecture: str) -> Iterator[Choice]:
    for each in _binaries(architecture):
        shape = {"m": 2 * each.tokens + 7, "experts": each.experts, "top_k": each.top_k}
        yield Choice(each.path.stem, "moe_routing_softmax", {"shapes": [shape]}, (each.path,))


def moe_routing_softmax(target: Target) -> Kernel:
    target.require_amd(fp8=False)
    binaries = _usable(target)
    if target.emulated:
        route = launcher(target)
    elif any(each.tokens == _FEW_TOKENS for each in binaries):
        route = package.operator(target, "topk_softmax_asm", "moe_op")
    else:
        raise Unavailable("AITER's wrapper takes this binary only for 10,000 tokens or more")

    def kernel(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
        _validate.routing(logits, torch.float32, top_k)
        arguments.require_contiguous(logits=logits)  # it is not given their strides
        _choose(binaries, logits.shape[1], top_k, target.choice)
        weights = logits.new_empty(len(logits), top_k)
        ids = torch.empty_like(weights, dtype=torch.int32)
        route(weights, ids, torch.empty_like(ids), logits, target.variant != "unnormalized")
        return weights, ids

    if target.emulated:
        return kernel
    first = binaries[0]
    return package.warmed_up(kernel, torch.zeros(1, first.experts, device=target.device), first.top_k)


def launcher(target: Target) -> Kernel:
    """Gives a function with the signature of `topk_softmax_asm`, which does what AITER's launcher does."""
    assembly, binaries = Launcher.read("py_itfs_cu/asm_topksoftmax.cu", _FIELDS), _usable(target)

    def topk_softmax_asm(weights: Tensor, ids: Tensor, unused: Tensor, logits: Tensor, renorm: bool) -> None:
        (m, experts), top_k = logits.shape, weights.shape[1]
        binary = _choose(binaries, experts, top_k, target.choice)
        sizes = {"batch": m, "expert": experts, "topk": top_k, "out_stride": 4 * weights.stride(0)}
        pointers, grid = {"ptr_T": ids, "ptr_W": weights, "ptr_A": logits}, (-(-m // binary.tokens), 1, 1)
        assembly.launch(binary.path, None, grid, _THREADS, renormalize=renorm, **pointers, **sizes)

    return topk_softmax_asm
