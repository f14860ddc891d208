"""The lists of work that AITER's persistent MLA kernels follow, and the merge of their results.

On ROCm, AITER's own HIP kernels do both. For an emulated GPU they are done here, in AITER's formats.
"""

from itertools import pairwise
from types import ModuleType

import torch
from torch import Tensor

from kernelproof.kernels._aiter.asm_mla_binaries import ROWS

_PIECE = 13 * 16  # keys; AITER may cut at any multiple of 16, so this is no multiple of a larger tile
_PIECES_A_WORKGROUP = 2
_NAMES = (
    "work_meta_data",
    "work_indptr",
    "work_info_set",
    "reduce_indptr",
    "reduce_final_map",
    "reduce_partial_map",
)


def plan_on_rocm(
    attention: ModuleType, q: Tensor, kv: Tensor, query_start: Tensor, key_start: Tensor
) -> dict[str, Tensor]:
    """Gives the keyword arguments with which `mla_decode_fwd` runs persistently, from AITER's planner."""
    heads, most = q.shape[1], int(query_start.diff().max())
    sizes = attention.get_mla_metadata_info_v1(len(query_start) - 1, most, heads, q.dtype, kv.dtype, False)
    pointers, starts, works, *merges = tensors = [q.new_empty(size, dtype=dtype) for size, dtype in sizes]
    # Its C++ takes the works before their starts, whatever its Python signature calls them.
    attention.get_mla_metadata_v1(
        query_start, key_start, heads, 1, True, pointers, works, starts, *merges, max_seqlen_qo=most
    )
    return dict(zip(_NAMES, tensors, strict=True))


def plan(q: Tensor, kv: Tensor, query_start: Tensor, key_start: Tensor) -> dict[str, Tensor]:
    """Gives what `plan_on_rocm` does, with requests cut into equal pieces and a few to each workgroup."""
    works: list[list[int]] = []
    merge_starts, merged, parts, free = [0], [[0, 0]], [], 0
    spans = zip(pairwise(query_start.tolist()), pairwise(key_start.tolist()), strict=True)
    for request, ((first, last), (start, end)) in enumerate(spans):
        cuts, tile = range(start, end, _PIECE), ROWS // q.shape[1]
        for low, high in ((each, min(each + tile, last)) for each in range(first, last, tile)):
            places = [free + i * (high - low) for i in range(len(cuts))] if len(cuts) > 1 else [-1]
            for cut, place in zip(cuts, places, strict=True):
                stop = min(cut + _PIECE, end - (last - high))
                works.append([request, place, low, high, cut, stop, end - stop, 0])
            if len(cuts) > 1:
                parts += places
                free += len(cuts) * (high - low)
                merged.insert(-1, [low, high])
                merge_starts.append(len(parts))
    starts = [*range(0, len(works), _PIECES_A_WORKGROUP), len(works)]
    tensors = [query_start.new_tensor(each) for each in (starts, works, merge_starts, merged, parts or [0])]
    pointers = query_start.new_tensor([each.data_ptr() for each in tensors[:2]], dtype=torch.int64)
    return dict(zip(_NAMES, (pointers, *tensors), strict=True))


def merge(
    parts: Tensor,
    lses: Tensor,
    starts: Tensor,
    merged: Tensor,
    places: Tensor,
    out: Tensor,
    final_lse: Tensor,
) -> None:
    """Does what `mla_reduce_v1` does to `out`."""
    for (start, stop), (low, high) in zip(pairwise(starts.tolist()), merged.tolist(), strict=False):
        rows = places[start:stop, None] + torch.arange(high - low, device=places.device)
        out[low:high] = (parts[rows, 0] * lses[rows, 0].softmax(0)).sum(0)
