"""Paged attention in assembly, over an FP8 cache."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kernelproof.kernels import _validate
from kernelproof.kernels._aiter import arguments, asm_kv_binaries, package
from kernelproof.kernels._aiter.choice import Choice
from kernelproof.kernels._aiter.target import Target
from kernelproof.kernels._registry import Kernel

_HEAD_SIZE = 128
_PACKED = 16  # codes that lie together in AITER's layout
_MOST_QUERIES = 4  # in a request; the binaries take any more for one
# The contracts that the choices extend, by the high_precision of their binaries.
_CONTRACTS = ("kv_read_aiter_asm", "kv_read_aiter_asm_hp", "kv_read_aiter_asm_uhp")
_HIGH_PRECISION_GROUP = 8  # the most heads to a KV head that the binary of precision 1 takes


def _precision(target: Target) -> int:
    """Gives AITER's high_precision for a contract that pins no binary.

    It is 2 if the contract allows no FP8 weights. Otherwise it is AITER's default of 1 if the one binary
    that has it takes all of the contract's shapes, and 0 if not.
    """
    if target.variant == "fp8-queries":
        return 2
    fits = (
        max(shape.get("queries") or [1]) == 1 and shape["heads"] <= _HIGH_PRECISION_GROUP * shape["kv_heads"]
        for shape in target.shapes
    )
    return int(bool(target.shapes) and all(fits))


def kv_read(target: Target) -> Kernel:
    target.require_amd()
    binaries = [each for each in asm_kv_binaries.table(target.architecture) if target.allows(each.path.stem)]
    precision = binaries[0].precision if target.choice else _precision(target)
    if target.emulated:
        attend = asm_kv_binaries.launcher(binaries)
    else:
        attend = package.operator(target, "pa_fwd_asm", "attention")

    def kernel(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        query_start: Tensor,
        softmax_scale: float,
        k_scale: float,
        v_scale: float,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Copies the caches into AITER's layout, and reads the queries' counts on the host."""
        _validate.kv_read(q, k_cache, v_cache, block_table, seq_lens, query_start)
        arguments.require_native_fp8("k_cache", k_cache, target)
        arguments.require_contiguous(q=q, block_table=block_table, seq_lens=seq_lens, query_start=query_start)
        blocks, block_size, kv_heads, head_size = k_cache.shape
        if head_size != _HEAD_SIZE:
            raise ValueError(f"head_size is {head_size}, but AITER's assembly needs {_HEAD_SIZE}")
        arguments.require_powers_of_two(_PACKED, block_size=block_size)
        keys = k_cache.unflatten(3, (-1, _PACKED)).permute(0, 2, 3, 1, 4).contiguous()
        values = v_cache.unflatten(1, (-1, _PACKED)).permute(0, 3, 1, 4, 2).contiguous()
        fewest_queries, most_queries = map(int, query_start.diff().aminmax())
        if fewest_queries < 1 or most_queries > _MOST_QUERIES:
            raise ValueError(f"AITER's assembly needs from 1 to {_MOST_QUERIES} queries in each request")
        binary = asm_kv_binaries.choose(binaries, q, keys, most_queries, precision, target.choice)
        # AITER has a scale for each token, and fixes the softmax scale, so the keys' scales take that up.
        k_scales, v_scales = (
            torch.full((blocks, kv_heads, block_size), scale, dtype=torch.float32, device=q.device)
            for scale in (k_scale * softmax_scale * math.sqrt(head_size), v_scale)
        )
        return attend(
            *(q, keys, values, block_table, seq_lens, block_table.shape[1]),
            max_qlen=most_queries,
            K_QScale=k_scales,
            V_QScale=v_scales,
            out_=_validate.output(out, q.shape, q.dtype, q.device),
            qo_indptr=query_start if most_queries > 1 else None,
            high_precision=precision,
            kernelName=binary.name,
        )

    if target.emulated or target.choice:
        return kernel
    q = torch.zeros((1, 8, _HEAD_SIZE), dtype=torch.bfloat16, device=target.device)
    cache = q.new_zeros((1, _PACKED, 1, _HEAD_SIZE), dtype=torch.uint8).view(target.fp8)
    indices = (q.new_tensor(each, dtype=torch.int32) for each in ([[0]], [1], [0, 1]))
    return package.warmed_up(kernel, q, cache, cache, *indices, 1.0, 1.0, 1.0)


def choices(architecture: str) -> Iterator[Choice]:
    """Yields the binaries for an FP8 cache. AITER never chooses those for several queries without a mask."""
    for binary in asm_kv_binaries.table(architecture):
        if binary.cache_type != "fp8" or binary.causal != (binary.queries > 0):
            continue
        dtype = "f16" if binary.query_type == "fp16" else binary.query_type
        fixed = {"head_size": _HEAD_SIZE, "block_size": binary.block_size, "dtype": dtype}
        fixed |= {"heads": binary.group, "kv_heads": 1}
        # The second batch has a whole tile of 256 slots, and the sizes for which a binary has other code.
        batches: list[dict[str, list[int]]] = [{"lengths": [5, 70]}, {"lengths": [290, 250]}]
        if binary.queries:
            exact = [binary.queries - 10] * 2
            counts = (exact, exact) if binary.queries > 1 else ([1, 2], [3, 4])
            batches = [each | {"queries": its} for each, its in zip(batches, counts, strict=True)]
        first, *others = (batch | fixed for batch in batches)
        contract = _CONTRACTS[binary.precision] + "_fnuz" * (architecture == "gfx942")
        keys = {"shapes": [first], "probe_shapes": others, "layouts": ["contiguous"]}
        yield Choice(binary.path.stem, contract, keys, (binary.path,))
