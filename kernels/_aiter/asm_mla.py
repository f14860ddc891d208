"""MLA decoding in assembly, through AITER's `mla_decode_fwd` and so with its second stage in Triton."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, asm_mla_binaries, asm_mla_work, mla_arguments, package
from kernelproof.kernels._aiter.choice import Choice
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel, Unavailable

_HEAD_SIZE = 576
_FP8_OPERANDS = {"mla_decode": (), "mla_decode_fp8": ("kv_cache",), "mla_decode_fp8_q": ("kv_cache", "q")}
# The number of splits goes by the size of the batch, in turn. None is AITER's own choice, which is up to 16
# for any batch as small as a contract's, and falls to 1 for a large one.
_SPLITS = (2, None, 1)
# By the heads: a choice's batch for two splits, and that for one. A persistent binary has both in one.
_LENGTHS = {16: ([72, 128, 191], [8, 97]), 128: ([40, 64, 95], [4, 33])}
_FP8_LENGTH = 261  # AITER splits an FP8 batch only if its requests are long on average
_PERSISTENT_LENGTHS = [4, 63, 230]
_PROBES = ["one-position-each", "every-position-counts"]


def choices(architecture: str) -> Iterator[Choice]:
    for each in asm_mla_binaries.table():
        split, whole = _LENGTHS[each.heads]
        split = [*split[:2], _FP8_LENGTH] if each.heads == 16 and _FP8_OPERANDS[each.operation] else split
        batches = [_PERSISTENT_LENGTHS] if each.persistent else [split, whole]
        queries = each.queries if each.heads == 16 else 1
        shapes = [
            {"lengths": lengths, "queries": [queries] * len(lengths), "heads": each.heads, "block_size": 16}
            for lengths in batches
        ]
        is_fnuz = architecture == "gfx942" and _FP8_OPERANDS[each.operation]
        contract = f"{each.operation}_asm{'_fnuz' if is_fnuz else ''}"
        keys = {"shapes": shapes, "cases": len(shapes), "probes": _PROBES}
        yield Choice(each.stem, contract, keys, (each.path(architecture),))


def wrapper(target: Target) -> ModuleType:
    """Gives `aiter.mla`. For an emulated GPU, what it calls in C++ is done here."""
    asm_mla_binaries.table()
    mla = package.module(target, "aiter.mla")
    if target.emulated:
        first_stage = asm_mla_binaries.first_stage(target.architecture)
        vars(mla.aiter).update(mla_decode_stage1_asm_fwd=first_stage, mla_reduce_v1=asm_mla_work.merge)
        vars(mla.dtypes).update(bf16=torch.bfloat16, fp32=torch.float32)
    return mla


def _decode(operation: str, target: Target) -> Kernel:
    fp8 = _FP8_OPERANDS[operation]
    target.require_amd(fp8=bool(fp8))
    if any(shape["heads"] not in _LENGTHS for shape in target.shapes):
        raise Unavailable(f"it takes only 16 or 128 heads; name the contract {operation}_asm")
    persistent = target.choice.endswith("_ps") if target.choice else operation == "mla_decode_fp8"
    mla, plan = wrapper(target), asm_mla_work.plan
    if persistent and not target.emulated:
        plan = partial(
            asm_mla_work.plan_on_rocm, package.module_with(target, "get_mla_metadata_v1", "attention")
        )

    def kernel(
        q: Tensor,
        kv_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        query_start: Tensor,
        softmax_scale: float,
        *scales: float,
        out: Tensor | None = None,
    ) -> Tensor:
        """Reads the lengths on the host, so it cannot be captured in a graph."""
        _validate.mla_decode(q, kv_cache, block_table, seq_lens, query_start, fp8=fp8)
        if fp8:
            arguments.require_native_fp8("kv_cache", kv_cache, target)
        if q.shape[2] != _HEAD_SIZE:
            raise ValueError(f"head_size is {q.shape[2]}, but AITER's assembly needs {_HEAD_SIZE}")
        arguments.require_contiguous(q=q, kv_cache=kv_cache, query_start=query_start)
        most_queries, rows = int(query_start.diff().max()), mla_arguments.rows(kv_cache)[:, None]
        asm_mla_binaries.choose(q, rows, most_queries, persistent, target.choice)  # or refuse
        out = _validate.output(out, (*q.shape[:2], _HEAD_SIZE - _validate.ROPE), torch.bfloat16, q.device)
        starts, slots = mla_arguments.slots(block_table, seq_lens, kv_cache.shape[1])
        splits = {"num_kv_splits": _SPLITS[len(seq_lens) % len(_SPLITS)]}
        mla.mla_decode_fwd(
            *(q, rows, out, query_start, starts, slots, seq_lens.new_ones(len(seq_lens)), most_queries),
            sm_scale=softmax_scale,
            **{
                name: arguments.scale_tensor(x, q)
                for name, x in zip(("kv_scale", "q_scale"), scales, strict=False)
            },
            **plan(q, rows, query_start, starts) if persistent else splits,
        )
        return out

    return kernel


mla_decode, mla_decode_fp8, mla_decode_fp8_q = (partial(_decode, name) for name in _FP8_OPERANDS)
